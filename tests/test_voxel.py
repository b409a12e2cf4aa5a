import math

import pytest
import torch

from pyg_knn import grid_cluster, voxel_grid


def numbered_one_by_one(pos, size, batch, start, end):
    """PyG's numbering: the first axis runs fastest, and the example slowest."""
    size = torch.tensor(size, dtype=pos.dtype)
    origin = pos.amin(0) if start is None else torch.tensor(start, dtype=pos.dtype)
    corner = pos.amax(0) if end is None else torch.tensor(end, dtype=pos.dtype)
    counts = [int(count) + 1 for count in (corner - origin) / size]
    examples = batch - batch.min() if start is None else batch
    return [
        sum(
            int(cell) * math.prod(counts[:axis])
            for axis, cell in enumerate([*((point - origin) / size), example])
        )
        for point, example in zip(pos, examples, strict=True)
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("start", "end"), [(None, None), (-1, None), (None, 4), ([-0.3, 0, -2], [3, 5, 9])]
)
@pytest.mark.parametrize("size", [0.1, [0.3, 1, 0.7]])
def test_ids_are_pygs(device, dtype, start, end, size):
    pos, batch = (torch.randint(30, (150, 3)) * 0.1).to(dtype), torch.randint(2, 5, (150,))
    ids = voxel_grid(pos.to(device), size, batch.to(device), start, end)
    assert ids.tolist() == numbered_one_by_one(pos, size, batch, start, end)


@pytest.mark.parametrize(("size", "dim"), [(100, 4), (100, 5), (100, 9), (300_000, 2)])
def test_many_axes_and_many_points(device, size, dim):
    pos, batch = torch.rand(size, dim) * 5, torch.randint(2, 5, (size,))
    ids = voxel_grid(pos.to(device), 0.7, batch.to(device))
    some = torch.cat([pos.argmin(0), pos.argmax(0), batch.argmin()[None], torch.arange(size)[-50:]])
    assert ids[some].tolist() == numbered_one_by_one(pos[some], 0.7, batch[some], None, None)


def test_known_answers(device):
    pos = torch.tensor([[0, 0], [11, 9], [2, 8], [2, 2], [8, 3]], device=device)
    assert grid_cluster(pos.float(), torch.tensor([5, 5])).tolist() == [0, 5, 3, 0, 1]
    assert voxel_grid(torch.tensor([0, 3], device=device), 1.5).tolist() == [0, 2]
    same = torch.ones(2, 3, dtype=torch.bfloat16, device=device)
    assert voxel_grid(same, 1, torch.tensor([256, 257])).tolist() == [0, 1]
    assert voxel_grid(same, 1, torch.tensor([2**40, 2**40 + 1])).tolist() == [0, 1]
    assert voxel_grid(torch.tensor([0, 1e9], device=device), 1).tolist() == [0, 10**9]
    assert voxel_grid(torch.zeros(0, 3, device=device), 1).shape == (0,)


BAD = [
    ([0, 1], {"size": 0}, "'size'"),
    ([0, 1], {"size": -1}, "'size'"),
    ([0, 1], {"size": torch.nan}, "'size'"),
    ([0, 1], {"size": [1, 1]}, "'size'"),
    ([0, torch.nan], {}, "'pos'.*row 1"),
    ([-torch.inf, 0], {}, "'pos'.*row 0"),
    ([-0.5, 0.5], {"start": 0}, "'start'"),
    ([[0, 1], [2, 0]], {"end": 1}, "'end'"),
    ([0, 1], {"batch": torch.tensor([0, -1])}, "'batch'"),
    ([0, 1], {"batch": torch.tensor([0])}, "'batch'"),
    ([[0, 0, 0], [1e7, 1e7, 1e7]], {}, "'size'.*int64"),
    ([-3e38, 3e38], {}, "'size'.*int64"),
    ([0, 1e6], {"batch": torch.tensor([0, 2**50])}, "'size'.*int64"),
    ([-1e9, 0, 5], {}, "'size'.*share an id"),
]


@pytest.mark.parametrize(("pos", "arguments", "message"), BAD)
def test_bad_input(device, pos, arguments, message):
    with pytest.raises(ValueError, match=message):
        voxel_grid(torch.tensor(pos, device=device).float(), **{"size": 1} | arguments)
