"""Indices of every kind, and what torch's own operators make of them in 64 bits."""

import torch

REDUCTIONS = ["sum", "mean", "mul", "min", "max"]
TORCH_NAMES = {"mul": "prod", "min": "amin", "max": "amax"}


def draw_index(rows, groups, spread="even", order="sorted"):
    uniform = torch.rand(rows, dtype=torch.float64)
    index = {
        "even": uniform * groups,
        "skewed": uniform**8 * groups,
        "one": uniform * 0 + groups // 2,
        "gaps": ((uniform * 7).floor() + 0.5) / 7 * groups,
    }[spread].long()
    if order == "random":
        return index
    index = index.sort().values
    return index if order == "sorted" else index.roll(-3)  # as after adding self-loops


def ptr_of(index, groups):
    return torch.searchsorted(index, torch.arange(groups + 1, device=index.device))


def widened(src):
    return src.cpu().double() if src.is_floating_point() else src.cpu().long()


def expanded(index, src, dim):
    dim %= src.dim()
    shape = [1] * dim + [len(index)] if index.dim() == 1 else list(index.shape)
    return index.cpu().long().reshape(shape + [1] * (src.dim() - len(shape))).expand(src.shape)


def reduced(src, index, dim, groups, reduce):
    src, shape = widened(src), list(src.shape)
    shape[dim] = groups
    start = src.new_full(shape, int(reduce == "mul"))
    name = TORCH_NAMES.get(reduce, reduce)
    return start.scatter_reduce(dim, expanded(index, src, dim), src, name, include_self=False)


def first_places(src, index, dim, extremes):
    src, index, rows = widened(src), expanded(index, src, dim), src.size(dim)
    wins = (src == extremes.gather(dim, index)) | src.isnan()
    places = expanded(torch.arange(rows), src, dim).masked_fill(~wins, rows)
    return torch.full(extremes.shape, rows).scatter_reduce(dim, index, places, "amin")


def per_group(function, src, index, groups):
    """`function(rows)` for each group of the rows of `src`."""
    return [function(widened(src)[index.cpu() == group]) for group in range(groups)]


def assert_near(found, expected, dtype=None, slack=1):
    """To the rounding of `dtype`, on the scale of the largest value."""
    dtype = dtype or found.dtype
    assert found.dtype == dtype
    if not dtype.is_floating_point:
        return torch.testing.assert_close(found.cpu(), expected.to(dtype))
    scale = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    noise = slack * (1e-12 if dtype == torch.float64 else 2e-5)
    torch.testing.assert_close(
        found.cpu().double(),
        expected.double(),
        rtol=torch.finfo(dtype).eps,
        atol=noise * scale + torch.finfo(dtype).tiny * torch.finfo(dtype).eps,
        equal_nan=True,
    )
