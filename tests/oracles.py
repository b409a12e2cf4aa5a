"""Brute-force answers that share no code with the package, and clouds that are hard on it."""

import functools
import itertools
import math

import numpy as np
import torch


def fused_square(difference, total):
    """float32 fma(difference, difference, total), from float64 rounded to odd."""
    product, total = difference.astype(np.float64) ** 2, total.astype(np.float64)
    near = product + total
    lost = np.minimum(product, total) - (near - np.maximum(product, total))
    inexact = np.isfinite(near) & (lost != 0) & (near.view(np.int64) % 2 == 0)
    odd = np.nextafter(near, np.where(lost > 0, np.inf, -np.inf))
    return np.where(inexact, odd, near).astype(np.float32)


def squared_distances(x, y):
    """`[len(y), len(x)]`: the documented formula for float32, and plain float64 otherwise."""
    single = x.dtype == np.float32
    total = np.zeros((len(y), len(x)), np.float32 if single else np.float64)
    for c in range(x.shape[1]):
        difference = x[None, :, c].astype(total.dtype) - y[:, None, c]
        total = fused_square(difference, total) if single else total + difference**2
    return total


def minkowski_sums(x, y, p):
    """`[len(y), len(x)]`, for the orders whose rounding is defined."""
    if p == 2:
        return squared_distances(x, y)
    sizes = (np.abs(x[None, :, c] - y[:, None, c]) for c in range(x.shape[1]))
    if p == 0:
        return sum((size > 0).astype(x.dtype) for size in sizes)
    return functools.reduce({1: np.add, math.inf: np.maximum}[p], sizes)


def brute_knn(x, y, k, batch_x=None, batch_y=None, loop=None, p=2):
    """`[query, point]` edges. Unless `loop` is None, `y` is `x` and these are a graph's."""
    x, y = (points.cpu().numpy() for points in (x, y))
    with np.errstate(all="ignore"):
        distance = minkowski_sums(x, y, p)
    allowed = np.isfinite(y).all(1)[:, None] & np.isfinite(x).all(1)
    if batch_x is not None:
        allowed &= batch_y.cpu().numpy()[:, None] == batch_x.cpu().numpy()
    if loop:
        np.fill_diagonal(distance, -1)
    elif loop is not None:
        np.fill_diagonal(allowed, False)
    index = np.argsort(np.where(allowed, distance, np.nan), axis=1, kind="stable")[:, :k]
    kept = np.take_along_axis(allowed, index, 1)
    return torch.from_numpy(np.stack([kept.nonzero()[0], index[kept]]))


def brute_graph(x, k, batch=None, loop=False, p=2):
    return brute_knn(x, x, k, batch, batch, loop, p).flip(0)


def brute_radius(x, y, r, batch_x=None, batch_y=None, cap=None, keep="first", skip_self=False):
    """`[query, point]` edges. `r` is a number, or a tensor with one for each query."""
    x, y = (points.cpu().numpy() for points in (x, y))
    r = np.reshape(r.cpu().double().numpy() if isinstance(r, torch.Tensor) else float(r), (-1, 1))
    with np.errstate(all="ignore"):
        distance = squared_distances(x, y)
        inside = (
            (distance < (r * r).astype(distance.dtype)) | np.isinf(r) | ((distance == 0) & (r > 0))
        )
    inside &= np.isfinite(y).all(1)[:, None] & np.isfinite(x).all(1)
    if batch_x is not None:
        inside &= batch_y.cpu().numpy()[:, None] == batch_x.cpu().numpy()
    if skip_self:
        np.fill_diagonal(inside, False)
    if cap is not None:
        priority = np.where(inside, distance if keep == "nearest" else 0, np.nan)
        np.put_along_axis(inside, priority.argsort(axis=1, kind="stable")[:, cap:], False, 1)
    return torch.from_numpy(np.stack(inside.nonzero()))


def brute_radius_graph(x, r, batch=None, loop=False, cap=None, keep="first"):
    return brute_radius(x, x, r, batch, batch, cap, keep, not loop).flip(0)


def brute_periodic(pos, cell, pbc, r, k=None, loop=False):
    """Rows of (neighbour, centre, shift...) for one system, in order of centre, neighbour and
    shift. With `k`, only the k nearest within `r`, in order of distance."""
    dtype, pbc = pos.numpy().dtype, np.array(pbc)
    pos, cell = pos.double().numpy(), cell.double().numpy() * pbc[:, None]
    duals = np.linalg.pinv(cell)
    widths = np.ceil(r * np.linalg.norm(duals, axis=0) + 0.5).astype(int) * pbc
    steps = np.array(list(itertools.product(*(range(-w, w + 1) for w in widths))))
    finite, rows = np.isfinite(pos).all(1).nonzero()[0], [np.zeros((0, 2 + len(pbc)))]
    for centre in finite:
        apart = pos[finite] - pos[centre]
        shifts = (steps - np.round(apart @ duals)[:, None] * pbc).reshape(-1, len(pbc))
        atoms = finite.repeat(len(steps))
        vectors = apart.repeat(len(steps), 0) + sum(
            shifts[:, [a]] * cell[a] for a in range(len(pbc))
        )
        sums = squared_distances(vectors.astype(dtype), np.zeros((1, len(pbc)), dtype))[0]
        sums[(atoms == centre) & ~shifts.any(1)] = -1 if loop else np.inf
        chosen = (sums < dtype.type(r * r)).nonzero()[0]
        if k is not None:
            chosen = chosen[sums[chosen].argsort(kind="stable")[:k]]
        rows.append(np.column_stack([atoms[chosen], np.full(len(chosen), centre), shifts[chosen]]))
    return torch.from_numpy(np.concatenate(rows)).long()


def serial_fps(x, count, start=None):
    x = x.cpu().numpy()
    finite = np.isfinite(x).all(1)
    sums, picks = np.where(finite, np.inf, -1), []
    for _ in range(min(count, len(x))):
        pick = sums.argmax() if picks or start is None else start
        with np.errstate(all="ignore"):
            sums = np.fmin(sums, squared_distances(x, x[[pick]])[0])
        sums[pick] = -2
        picks.append(int(pick))
    return torch.tensor(picks, dtype=torch.int64)


def serial_fps_batch(x, batch, ratio):
    parts = [torch.zeros(0, dtype=torch.int64)]
    for example in batch.unique():
        members = (batch == example).nonzero()[:, 0]
        count = math.ceil(np.float32(len(members)) * np.float32(ratio))
        parts.append(members[serial_fps(x[members], count)])
    return torch.cat(parts)


def cosine_distances(x, y):
    x, y = (torch.nn.functional.normalize(v.cpu().double(), eps=1e-300) for v in (x, y))
    return 1 - y @ x.T


def lattice(n, dim):
    side = int(np.ceil(n ** (1 / dim)))
    cells = torch.randperm(n)[:, None] // side ** torch.arange(min(dim, 12)) % side
    return torch.nn.functional.pad(cells * 0.1, (0, max(dim - 12, 0)))


def with_rows(points, share, value):
    chosen = torch.rand(len(points)) < share
    points[chosen, torch.randint(points.size(1), (int(chosen.sum()),))] = value
    return points


def outlier(n, dim, far):
    points = torch.rand(n, dim)
    points[:1] = far
    return points


def in_range(points):
    """The first coordinates get a usual size, so that the others may overflow or vanish."""
    points[:, 0] = points[:, 0].abs().clamp(2.0**-55, 2.0**55)
    return points


CLOUDS = {
    "gauss": torch.randn,
    "equal": torch.ones,
    "lattice": lattice,
    "duplicates": lambda n, dim: torch.randint(3, (n, dim)).float(),
    "line": lambda n, dim: torch.rand(n, 1).repeat(1, dim),
    "outlier": lambda n, dim: outlier(n, dim, 1e9),
    "overflow": lambda n, dim: outlier(n, dim, 3e38),
    "far_clusters": lambda n, dim: torch.randn(n, dim) + 1e5 * torch.randint(3, (n, 1)),
    "exponents": lambda n, dim: in_range(2.0 ** torch.randint(-120, 60, (n, dim))),
    "non_finite": lambda n, dim: with_rows(
        with_rows(with_rows(torch.randn(n, dim), 0.1, torch.nan), 0.1, torch.inf), 0.1, -torch.inf
    ),
    "mostly_nan": lambda n, dim: with_rows(torch.randn(n, dim), 0.98, torch.nan),
}


def batch_of(sizes):
    return torch.repeat_interleave(torch.tensor(sizes, dtype=torch.int64))
