"""Farthest point sampling on every path, against a plain serial loop."""

import random
from functools import cache

import pytest
import torch
from oracles import CLOUDS, batch_of, serial_fps, serial_fps_batch
from torch.utils.data import DataLoader

from pyg_knn import fps


@cache
def hard_case(shape):
    torch.manual_seed(0)
    x = CLOUDS[shape](1500, 3)
    return x, serial_fps(x, len(x))


@pytest.mark.parametrize("shape", CLOUDS)
def test_hard_clouds(path_device, shape):
    x, expected = hard_case(shape)
    assert fps(x.to(path_device), ratio=1, random_start=False).cpu().equal(expected)


@pytest.mark.parametrize("shape", CLOUDS)
@pytest.mark.parametrize("dim", [1, 3, 20])
def test_few_picks(kernel_device, shape, dim):
    for size, count in [(1, 1), (7, 7), (256, 2), (777, 8)]:
        x = CLOUDS[shape](size, dim)
        for is_random in (False, True):
            picks = fps(x.to(kernel_device), num_samples=count, random_start=is_random).cpu()
            start = {"start": picks[0]} if is_random else {}
            assert picks.equal(serial_fps(x, count, **start))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dim", [1, 2, 3, 4, 5, 8, 9, 40])
def test_every_dimension(path_device, dim, dtype):
    x = torch.randn(1100, dim, dtype=dtype)
    picks = fps(x.to(path_device), num_samples=60).cpu()
    assert picks.equal(serial_fps(x, 60, start=picks[0]))


@cache
def random_case(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    examples = draw.choice([1, 2, 5, 30])
    batch = batch_of([draw.choice([0, 1, 3, 32, 33, 1300 // examples]) for _ in range(examples)])
    if draw.random() < 0.3:
        batch = batch[torch.randperm(len(batch))]
    x = CLOUDS[draw.choice(list(CLOUDS))](len(batch), draw.choice([1, 2, 3, 3, 4, 6, 11]))
    ratio = draw.choice([0.01, 0.3, 0.5, 1])
    return x, batch, ratio, serial_fps_batch(x, batch, ratio)


@pytest.mark.parametrize("seed", range(30))
def test_random_batches(path_device, seed):
    x, batch, ratio, expected = random_case(seed)
    assert fps(x.to(path_device), batch.to(path_device), ratio, False).cpu().equal(expected)


@pytest.mark.parametrize("shape", ["gauss", "lattice"])
@pytest.mark.parametrize("sizes", [[40_000], [4096, 4097, 7, 0, 9000]])
def test_large_clouds(device, shape, sizes):
    x, batch = CLOUDS[shape](sum(sizes), 3), batch_of(sizes)
    picks = fps(x.to(device), batch.to(device), 0.03, False)
    assert picks.cpu().equal(serial_fps_batch(x, batch, 0.03))


@pytest.mark.cuda
@pytest.mark.parametrize("shape", CLOUDS)
@pytest.mark.parametrize(
    ("sizes", "dim", "ratio"),
    [([70_000], 3, 0.5), ([35_000, 5, 33_000], 2, 1), ([5000, 3, 9] * 20, 3, 0.2), ([6000], 12, 1)],
)
def test_many_rounds_agree_with_the_cpu(shape, sizes, dim, ratio):
    x, batch = CLOUDS[shape](sum(sizes), dim), batch_of(sizes)
    for random_start in (False, True):
        on_host, on_gpu = (
            fps(points, batch, ratio, random_start, generator=torch.Generator().manual_seed(1))
            for points in (x, x.cuda())
        )
        assert on_gpu.cpu().equal(on_host)


@pytest.fixture
def line(path_device):
    return lambda *values: torch.tensor(values, device=path_device).float().view(-1, 1)


def fixed(x, *arguments, **options):
    return fps(x, *arguments, random_start=False, **options).tolist()


def test_known_answers(line):
    assert fixed(line(0, 0, 1, 1), ratio=1) == [0, 2, 1, 3]
    assert fixed(line(0, 300, 1000), ratio=0.5) == fixed(line(0, 300, 1000).half()) == [0, 2]
    assert fixed(line(0, 1, 5, 6), torch.tensor([0, 0, 2, 2])) == [0, 2]
    assert fixed(line(0, 1, 5, 6), torch.tensor([10**15, 0, 10**15, 0])) == [1, 0]
    assert fixed(line(torch.nan, 1, torch.inf, 1, 4), ratio=1) == [1, 4, 3, 0, 2]
    assert fixed(line(0, 1, 2, 3, 4, 5, 6, 7).view(2, 2, 2), ratio=1) == [0, 1]
    assert fixed(line()) == fixed(line(1), ratio=0) == fixed(line(1), num_samples=0) == []


def test_counts(line):
    x, ptr = line(*range(50)), [0, 10, 10, 50]
    assert len(fixed(x, ratio=0.3)) == 16
    assert len(fixed(x, num_samples=2**70)) == 50
    assert (
        fixed(x, ptr=ptr, num_samples=2)
        == fixed(x, ptr=ptr, num_samples=torch.tensor(2))
        == [0, 9, 10, 49]
    )
    assert fixed(x, ptr=ptr, num_samples=[1, 5, 3]) == [0, 10, 49, 29]
    assert fixed(x, batch_of([10, 0, 40]), [0.2, 1, 0]) == [0, 9]
    assert len(fixed(x, ptr=ptr, ratio=torch.tensor([1, 1, 0.25]))) == 20


def test_the_start_follows_the_seed_and_is_finite_and_even(device):
    x = torch.tensor([torch.nan, 0, 1, torch.inf, torch.nan, 2], device=device).repeat(900)
    batch = batch_of([6] * 900).to(device)
    torch.manual_seed(5)
    first, second = fps(x, batch, num_samples=1), fps(x, batch, num_samples=1)
    torch.manual_seed(5)
    assert fps(x, batch, num_samples=1).equal(first) and not first.equal(second)
    counts = (first % 6).bincount()
    assert counts[[1, 2, 5]].min() > 240 and counts[[1, 2, 5]].sum() == 900


def test_a_generator_leaves_the_global_one_alone(device):
    x, state = torch.rand(500, 3), torch.get_rng_state()
    on_host, on_device = (
        fps(points, generator=torch.Generator().manual_seed(1)) for points in (x, x.to(device))
    )
    assert on_host.equal(on_device.cpu()) and torch.get_rng_state().equal(state)


def first_pick(_):
    return int(fps(torch.arange(10_000.0), num_samples=1))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_differ_and_repeat():
    def starts():
        torch.manual_seed(0)
        return list(DataLoader(range(4), num_workers=2, collate_fn=first_pick, timeout=120))

    assert len(set(starts())) == 4 and starts() == starts()


BAD = [
    ({"ratio": 1.5}, ValueError, "'ratio'.*1.5"),
    ({"ratio": -0.1}, ValueError, "'ratio'"),
    ({"ratio": torch.nan}, ValueError, "'ratio'"),
    ({"ratio": "all"}, TypeError, "'ratio'"),
    ({"ratio": [0.5, 2], "ptr": [0, 1, 2]}, ValueError, "'ratio'.*2"),
    ({"ratio": [0.5, 0.5]}, ValueError, "'ratio' is for 2"),
    ({"ratio": [0.5, 0.5], "batch": torch.tensor([0, 2])}, ValueError, "'ratio' is for 2"),
    ({"num_samples": -1}, ValueError, "'num_samples'.*-1"),
    ({"num_samples": torch.tensor([1, -3]), "ptr": [0, 1, 2]}, ValueError, "'num_samples'.*-3"),
    ({"num_samples": 0.5}, TypeError, "'num_samples'"),
    ({"num_samples": torch.tensor([0.5])}, TypeError, "'num_samples'"),
    ({"batch": torch.tensor([0])}, ValueError, "'batch'"),
    ({"batch": torch.tensor([0, 1]), "batch_size": 1}, ValueError, "'batch_size'"),
    ({"ptr": [0, 3, 2]}, ValueError, "'ptr'"),
    ({"generator": 3}, TypeError, "'generator'"),
]


@pytest.mark.parametrize(("arguments", "error", "message"), BAD)
def test_bad_input(line, arguments, error, message):
    with pytest.raises(error, match=message):
        fps(line(0, 1), **arguments)
