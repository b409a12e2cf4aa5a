"""Interrupts, exhausted memory, streams and many calls: the library is whole after each."""

import gc
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from processes import python

import pyg_knn

LONG_CALLS = {
    "knn": "pyg_knn.knn_graph(torch.rand(500_000, 24), 4, p=1)",
    "screen": "pyg_knn.knn_graph(torch.rand(2_000_000, 24), 4)",
    "batch": "pyg_knn.knn_graph(torch.rand(2_000_000, 24), 4, ptr=[*range(0, 2_000_001, 400_000)])",
    "radius": "pyg_knn.radius_graph(torch.rand(1_000_000, 24), 0.5)",
    "fps": "pyg_knn.fps(torch.rand(1_000_000, 24), ptr=[0, 500_000, 1_000_000])",
    "cdist": "pyg_knn.pdist(torch.rand(12_000, 3000), 2.5)",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LONG_CALLS)
def test_ctrl_c_ends_a_call_that_would_take_minutes(name):
    """A call that ignored it would meet the alarm, which kills the process."""
    code = f"""
        import os, signal, threading, torch, pyg_knn
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for threads in (1, 3):
            torch.set_num_threads(threads)
            threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
            signal.alarm(30)
            try:
                {LONG_CALLS[name]}
            except KeyboardInterrupt:
                print(pyg_knn.knn_graph(torch.arange(5000.0), 2).size(1))
    """
    assert python("-c", code).stdout.split() == ["10000"] * 2


def small_calls(x):
    batch = torch.arange(len(x), device=x.device) // 16
    src = x.clone().requires_grad_()
    total = pyg_knn.scatter_max(src, batch, 0)[0].sum() + pyg_knn.pdist(src[:50]).sum()
    with pytest.raises(ValueError):
        pyg_knn.knn_graph(x, 2, batch - 1)
    return [
        pyg_knn.knn_graph(x, 4, batch),
        pyg_knn.knn_table(x, x, 4)[1],
        pyg_knn.radius_graph(x, 0.1, max_num_neighbors=3, keep="nearest"),
        pyg_knn.periodic_radius_graph(x, 0.1, torch.eye(3))[1],
        pyg_knn.fps(x, batch, random_start=False),
        pyg_knn.voxel_grid(x, 0.1, batch),
        pyg_knn.topk(x, 3, 0)[1],
        torch.autograd.grad(total, src)[0],
    ]


@pytest.mark.slow
def test_ten_thousand_calls_leak_nothing(device):
    x = torch.rand(64, 3, device=device)

    def use_after(rounds):
        for _ in range(rounds):
            small_calls(x)
        gc.collect()
        held = torch.cuda.memory_allocated() if x.is_cuda else 0
        return held, len(gc.get_objects()), psutil.Process().memory_info().rss

    # An allocator grows now and then, but a leak does so in every stretch.
    uses = torch.tensor([use_after(rounds) for rounds in (100, 400, 400, 400)])
    assert (uses.diff(dim=0).amin(0) <= torch.tensor([0, 20, 2**14])).all(), uses


@pytest.mark.cuda
def test_threads_with_streams_of_their_own():
    clouds = [torch.rand(size, 3, device="cuda") for size in [100, 20_000, 700, 9000] * 4]
    expected = [small_calls(x) for x in clouds]

    def on_a_stream(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [result.cpu() for result in small_calls(x)]

    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(
            list(pool.map(on_a_stream, clouds)), expected, check_device=False
        )


@pytest.mark.cuda
@pytest.mark.slow
def test_the_next_call_works_wherever_the_gpu_ran_out_of_memory():
    x, failures = torch.rand(200_000, 3, device="cuda"), 0
    index = (x[:, 0] * 1000).long()
    calls = [
        lambda: pyg_knn.knn_graph(x, 8),
        lambda: pyg_knn.radius_graph(x, 0.02),
        lambda: pyg_knn.periodic_radius_graph(x, 0.02, torch.eye(3))[0],
        lambda: pyg_knn.fps(x, ratio=0.001, random_start=False),
        lambda: pyg_knn.scatter_max(x, index, 0)[1],
        lambda: pyg_knn.topk(x.view(-1), 100_000)[1],
    ]
    expected, total = [call().cpu() for call in calls], torch.cuda.mem_get_info()[1]
    for call, result in zip(calls, expected, strict=True):
        for megabytes in (0, 2, 22, 44, 66):
            torch.cuda.empty_cache()
            held = torch.cuda.memory_allocated()
            torch.cuda.set_per_process_memory_fraction((held + megabytes * 2**20) / total)
            try:
                call()
            except torch.OutOfMemoryError:
                failures += 1
            finally:
                torch.cuda.set_per_process_memory_fraction(1.0)
            assert torch.cuda.memory_allocated() == held and call().cpu().equal(result)
    assert failures >= len(calls)
