import numpy as np
import pytest
import torch
from collation import assert_commutes_with_collation
from oracles import serial_fps
from torch_geometric.data import Batch, Data, HeteroData

from pyg_knn.transforms import FarthestPointSampling, GridSampling

HALF = FarthestPointSampling(0.5, random_start=False)
BOTH = pytest.mark.parametrize("transform", [HALF, GridSampling(0.4)], ids=["fps", "grid"])


def scan(size):
    return Data(
        pos=torch.rand(size, 3) + torch.randn(3),
        x=torch.rand(size, 2, 2),
        y=torch.randint(3, (size,)),
        train_mask=torch.rand(size) < 0.5,
        rgb=torch.randint(256, (size, 3), dtype=torch.uint8),
        intensity=np.arange(size, dtype=np.float32),
        category=torch.tensor([4]),
        cell=torch.rand(3, 3),
        name="scan",
        num_nodes=size,
    )


@BOTH
@pytest.mark.parametrize("sizes", [[40, 40], [3, 0, 90, 1, 0], [1, 1]])
def test_batches(device, transform, sizes):
    examples = [scan(size) for size in sizes]
    results = assert_commutes_with_collation(transform, examples, device, follow_batch=["x"])
    for result, example in zip(results, examples, strict=True):
        for key in ("pos", "x", "y", "train_mask", "rgb", "intensity"):
            assert len(result[key]) == result.num_nodes and result[key].dtype == example[key].dtype
        assert result.cell.equal(example.cell) and result.category.tolist() == [4]


def test_fps_carries_every_node_attribute():
    data = scan(30)
    data.words, data.deep_colour = [f"w{i}" for i in range(30)], data.rgb.to(torch.uint16)
    data.pos.requires_grad_()
    result, picks = HALF(data), serial_fps(data.pos.detach(), 15)
    for key in ("pos", "x", "y", "train_mask", "rgb", "intensity"):
        assert result[key].tolist() == data[key][picks].tolist()
    assert result.words == [f"w{i}" for i in picks.tolist()]
    assert result.deep_colour.tolist() == result.rgb.tolist() and result.pos.requires_grad


def mesh(size):
    pos, face = torch.rand(size, 3), torch.randint(size, (3, 6 * size))
    edge_index = torch.randint(size, (2, 4 * size))
    lengths = pos[edge_index].diff(dim=0)[0].norm(dim=1)
    centres = pos[face].mean(0)
    return Data(pos=pos, edge_index=edge_index, edge_attr=lengths, face=face, face_centre=centres)


def test_fps_keeps_the_edges_and_faces_among_its_picks(device):
    examples = [mesh(size) for size in (20, 1, 7)]
    result = assert_commutes_with_collation(HALF, examples, device)[0]
    kept = torch.isin(examples[0].edge_index, serial_fps(examples[0].pos, 10)).all(0)
    assert result.edge_attr.equal(examples[0].edge_attr[kept]) and result.face.size(1) > 0
    assert result.edge_attr.equal(result.pos[result.edge_index].diff(dim=0)[0].norm(dim=1))
    assert result.face_centre.equal(result.pos[result.face].mean(0))


def test_fps_of_node_types(device):
    examples = [HeteroData() for _ in range(3)]
    for size, data in zip((9, 4, 6), examples, strict=True):
        data["atom"].pos, data["site"].pos = torch.rand(size, 3), torch.rand(4, 3)
        data["word"].x = torch.rand(4, 2)
        for kind in [("atom", "in", "site"), ("word", "names", "atom"), ("word", "is", "word")]:
            data[kind].edge_index = torch.randint(4, (2, 30))
            ends = [data[end].get("pos", data["word"].x)[:, 0] for end in kind[::2]]
            data[kind].edge_attr = (
                ends[0][data[kind].edge_index[0]] - ends[1][data[kind].edge_index[1]]
            )
    result = assert_commutes_with_collation(HALF, examples, device)[1]
    assert [store.num_nodes for store in result.node_stores] == [2, 2, 4]
    for kind, edges in result.edge_items():
        ends = [result[end].get("pos", result["word"].x)[:, 0] for end in kind[::2]]
        assert edges.edge_attr.equal(ends[0][edges.edge_index[0]] - ends[1][edges.edge_index[1]])
        assert edges.num_edges > 0


def test_fps_starts_at_random_by_default():
    data = Data(pos=torch.rand(50, 3), y=torch.arange(50))
    assert len({int(FarthestPointSampling(num_samples=1)(data).y) for _ in range(20)}) > 5


def test_grid_sampling_against_a_dictionary(device):
    data = scan(400)
    result = GridSampling([0.5, 0.25, 2])(data.clone().to(device)).cpu()
    voxels = {}
    for i, point in enumerate((data.pos - data.pos.amin(0)) / torch.tensor([0.5, 0.25, 2])):
        voxels.setdefault(tuple(point.floor().tolist()[::-1]), []).append(i)
    assert result.num_nodes == len(voxels)
    for row, (_, members) in enumerate(sorted(voxels.items())):
        for key in ("pos", "x"):
            torch.testing.assert_close(result[key][row], data[key][members].mean(0))
        assert result.y[row] == data.y[members].bincount().argmax()
        assert result.rgb[row].tolist() == data.rgb[members].double().mean(0).round().tolist()


def test_grid_sampling_keeps_survey_coordinates_and_ignored_labels(device):
    pos = torch.tensor([[4e6], [4e6 + 0.5]]).repeat(5000, 1)
    y = torch.tensor([-100, -100, 2**40, 3]).repeat(2500)
    result = GridSampling(1)(Data(pos=pos, y=y).to(device))
    assert result.pos.tolist() == [[4e6 + 0.25]] and result.y.tolist() == [-100]


def test_grid_sampling_drops_collapsed_faces(device):
    pos = torch.tensor([[0.0, 0], [0.1, 0], [2, 0], [0, 2]])
    data = Data(pos=pos, face=torch.tensor([[0, 1], [1, 2], [2, 3]]))
    result = assert_commutes_with_collation(GridSampling(1), [data, data], device)[0]
    assert result.face.tolist() == [[0], [1], [2]]


@BOTH
def test_an_unsorted_batch_vector(transform):
    pos, batch = torch.rand(60, 2), torch.arange(60) % 2
    result = transform(Data(pos=pos, batch=batch))
    parts = Batch.from_data_list([transform(Data(pos=pos[batch == i])) for i in range(2)])
    assert result.pos.equal(parts.pos) and result.batch.equal(parts.batch)


def test_bad_input():
    for arguments in ({}, {"ratio": 0.5, "num_samples": 1}, {"ratio": 1.5}):
        with pytest.raises(ValueError, match="'ratio'"):
            FarthestPointSampling(**arguments)
    with pytest.raises(ValueError, match="'size'"):
        GridSampling(0)
    with pytest.raises(ValueError, match="'edge_index'"):
        GridSampling(1)(mesh(4))
    with pytest.raises(ValueError, match="'edge_label_index'"):
        HALF(Data(pos=torch.rand(4, 3), edge_label_index=torch.zeros(2, 3).long()))
    for options in ({"start": 1}, {"end": 2}):
        with pytest.raises(ValueError, match=f"'{next(iter(options))}'"):
            GridSampling(1, **options)(Data(pos=torch.tensor([[0.0], [5.0]])))
    with pytest.raises(ValueError, match="'pos' must be finite"):
        GridSampling(1)(Data(pos=torch.tensor([[0.0], [torch.nan]])))


def test_voxels_average_complex_and_nested_attributes(device):
    pos, phase = torch.tensor([[0.0], [5.0], [0.5]]), torch.tensor([1 + 2j, 7j, 3 - 4j])
    frames = torch.randn(3, 2, 2)
    data = Data(pos=pos, phase=phase.conj(), frames=frames).to(device)
    result = GridSampling(1)(data).cpu()
    assert result.phase.tolist() == [2 + 1j, -7j]
    torch.testing.assert_close(result.frames, torch.stack([frames[::2].mean(0), frames[1]]))
