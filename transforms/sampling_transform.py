"""What both sampling transforms do with their choice of nodes: carry the per-node attributes along,
renumber the edges and faces, and keep a batch's records right."""

from __future__ import annotations

from abc import ABC, abstractmethod
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data.storage import BaseStorage

from . import records
from .point_transform import OF_THE_EXAMPLE, Points, PointTransform


class Sample(ABC):
    """Some of the rows of an attribute, or groups of them."""

    # For each new row, an old one in the same example. The examples stay together and in order.
    sources: Tensor

    @abstractmethod
    def renumbered(self, count: int) -> Tensor:
        """For each of the `count` old rows, the new one, or -1."""

    def carry(self, key: str, rows: Tensor) -> Tensor:
        return take_rows(rows, self.sources)


class Selection(Sample):
    def __init__(self, sources: Tensor) -> None:
        self.sources = sources

    def renumbered(self, count: int) -> Tensor:
        places = torch.arange(len(self.sources), device=self.sources.device)
        return self.sources.new_full([count], -1).index_copy_(0, self.sources, places)


def take_rows(rows: Tensor, index: Tensor) -> Tensor:
    # torch cannot index the wider unsigned types, in which scanners store colours.
    signed = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
    if rows.dtype in signed:
        return take_rows(rows.view(signed[rows.dtype]), index).view(rows.dtype)
    return rows.index_select(0, index.to(rows.device))


class SamplingTransform(PointTransform):
    keeps_edges = True

    @abstractmethod
    def sample(self, points: Points) -> Sample: ...

    def apply(self, points: Points) -> None:
        data, nodes, size = points.data, points.store, len(points.values)
        kind = nodes._key
        lists = [
            (edges, "edge_index", self._edge_keys(points, edges))
            for edges in data.edge_stores
            if kind is None or kind in edges._key[::2]
        ]
        if "face" in nodes:
            lists.append((nodes, "face", [key for key in nodes if _is_per_face(data, nodes, key)]))
        taken = OF_THE_EXAMPLE.union(*(keys for store, _, keys in lists if store is nodes))
        keys = [
            key
            for key in nodes
            if key not in taken and _has_rows(data, nodes, key, size, points.slices)
        ]

        sample = self.sample(points)
        slices = _carry(data, nodes, keys, sample, points.slices)
        for store, name, followers in lists:
            if name in store:
                _renumber(points, sample, slices, store, name, followers)
        if "ptr" in nodes:
            nodes["ptr"] = _new_slices(sample, nodes["ptr"])
        if "num_nodes" in nodes:
            nodes["num_nodes"] = len(sample.sources)
        if slices is not None and hasattr(nodes, "_num_nodes"):
            nodes._num_nodes = slices.diff().tolist()

    def _edge_keys(self, points: Points, edges: BaseStorage) -> list[str]:
        for key, value in edges.items():
            is_pairs = (
                key.endswith("_index")
                and isinstance(value, Tensor)
                and value.dim() == 2
                and len(value) == 2
            )
            if (is_pairs or key in ("adj", "adj_t")) and not (
                self.keeps_edges and key == "edge_index"
            ):
                raise ValueError(
                    f"{type(self).__name__} cannot renumber '{key}': "
                    "sample before setting it, or delete it"
                )
        return self.graph_keys(points, edges) if "edge_index" in edges else []


def _is_per_face(data: Any, store: BaseStorage, key: str) -> bool:
    if "face" not in key.split("_"):
        return False
    return records.length(data, store, key) == records.length(data, store, "face")


def _is_list_per_example(value: Any, slices: Tensor | None) -> bool:
    """Arrays and lists reach a batch as a list of them."""
    if slices is None or not isinstance(value, list) or len(value) != len(slices) - 1:
        return False
    lengths = [
        len(item) if isinstance(item, (list, tuple)) or np.ndim(item) else None for item in value
    ]
    return lengths == slices.diff().tolist()


def _has_rows(data: Any, store: BaseStorage, key: str, count: int, slices: Tensor | None) -> bool:
    if _is_list_per_example(store[key], slices):
        return True
    own = records.read(data, records.SLICES, store).get(key)
    if isinstance(own, Tensor) and slices is not None and not own.equal(slices):
        return False
    return records.length(data, store, key) == count


def _new_slices(sample: Sample, slices: Tensor) -> Tensor:
    # The sources are sorted by example, which is all that this search needs.
    found = torch.searchsorted(sample.sources, slices.to(sample.sources.device, torch.int64))
    return found.to(slices.device, slices.dtype)


def _carry_value(data: Any, store: BaseStorage, key: str, value: Any, sample: Sample) -> Any:
    if isinstance(value, (list, tuple)):
        return [value[i] for i in sample.sources.tolist()]
    dim = data.__cat_dim__(key, value, store)
    if isinstance(value, Tensor) and dim == 0:
        return sample.carry(key, value).contiguous()
    if isinstance(value, Tensor):
        return sample.carry(key, value.movedim(dim, 0)).movedim(0, dim).contiguous()
    if value.dtype.kind not in "biuf":
        return value.take(sample.sources.cpu().numpy(), dim)
    return _carry_value(data, store, key, torch.from_numpy(value.copy()), sample).numpy()


def _carry(
    data: Any, store: BaseStorage, keys: list[str], sample: Sample, old: Tensor | None
) -> Tensor | None:
    """Takes these attributes through the sample. Returns a batch's new slices."""
    if old is None:
        for key in keys:
            store[key] = _carry_value(data, store, key, store[key], sample)
        return None

    new, changed = _new_slices(sample, old), {}
    noted, increments = (
        records.read(data, name, store) for name in (records.SLICES, records.INCREMENTS)
    )
    for key in keys:
        value = store[key]
        if _is_list_per_example(value, old):
            whole = (
                np.concatenate(value)
                if isinstance(value[0], np.ndarray)
                else [row for item in value for row in item]
            )
            whole, bounds = _carry_value(data, store, key, whole, sample), new.tolist()
            store[key] = [whole[begin:end] for begin, end in pairwise(bounds)]
            continue
        store[key] = value = _carry_value(data, store, key, value, sample)
        if f"{key}_ptr" in store:
            store[f"{key}_ptr"] = new.to(store[f"{key}_ptr"].device)
        # Collation adds an example's first node to whatever has "index" in its name.
        added = increments.get(key)
        if (
            "index" in key
            and key != "edge_index"
            and isinstance(added, Tensor)
            and added.equal(old[:-1])
        ):
            store[key] = value + (new - old)[:-1].repeat_interleave(new.diff()).to(value)
            records.rewrite(data, records.INCREMENTS, store, (), {key: new[:-1]})
        if key in noted:
            changed[key] = new
    records.rewrite(data, records.SLICES, store, (), changed)
    return new


def _renumber(
    points: Points,
    sample: Sample,
    slices: Tensor | None,
    store: BaseStorage,
    name: str,
    keys: list[str],
) -> None:
    """Keeps the edges or faces whose nodes all remain, and remain distinct if they were."""
    data, kind, old = points.data, points.store._key, store[name]
    ends = [True] * len(old) if store is points.store else [end == kind for end in store._key[::2]]
    numbers = sample.renumbered(len(points.values)).to(old)
    new = torch.stack([numbers[row] if ours else row for row, ours in zip(old, ends, strict=True)])
    kept = (new >= 0).all(0)
    if name == "face":
        kept &= ((new != new.roll(1, 0)) | (old == old.roll(1, 0))).all(0)
    store[name] = new
    own = records.read(data, records.SLICES, store).get(name)
    keys = [key for key in keys if _has_rows(data, store, key, old.size(1), own)]
    _carry(data, store, keys, Selection(kept.nonzero()[:, 0]), own)
    if "num_edges" in store:
        del store["num_edges"]
    if slices is not None and own is not None:
        offsets = slices[:-1]
        if store is not points.store:
            others = records.read(data, records.INCREMENTS, store)[name]
            offsets = offsets.view(-1, 1, 1).where(torch.tensor(ends).view(2, 1), others.cpu())
        records.rewrite(data, records.INCREMENTS, store, (), {name: offsets})
