"""What collation noted about a batch, which must stay right for it to be taken apart again."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor
from torch_geometric.data.storage import BaseStorage

SLICES = "_slice_dict"
INCREMENTS = "_inc_dict"


def length(data: Any, store: BaseStorage, key: str) -> int | None:
    """Along the dimension that collation joins."""
    value = store[key]
    if isinstance(value, (list, tuple)):
        return len(value)
    if not isinstance(value, (Tensor, np.ndarray)) or value.ndim == 0:
        return None
    dim = data.__cat_dim__(key, value, store)
    return value.shape[dim] if isinstance(dim, int) else None


def read(data: Any, name: str, store: BaseStorage) -> dict[str, Any]:
    """The notes on a store's attributes; nothing if `data` is not a batch."""
    records = vars(data.stores[0]).get(name, {})  # HeteroData reads `data.*_dict` as a query
    return records if store._key is None else records.get(store._key, {})


def rewrite(
    data: Any, name: str, store: BaseStorage, dropped: Iterable[str], added: dict[str, Tensor]
) -> None:
    # The caller's batch shares these dictionaries, so they are replaced and not edited.
    kept = {key: value for key, value in read(data, name, store).items() if key not in dropped}
    own = kept | added
    setattr(data, name, own if store._key is None else getattr(data, name) | {store._key: own})
