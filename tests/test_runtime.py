"""Threads, processes, streams, memory, and devices that the kernels do not serve."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from oracles import batch_of, brute_graph, brute_radius_graph
from processes import python
from torch_geometric.data import Batch, Data

import pyg_knn
from pyg_knn import backends, batch_to_ptr, knn_graph, knn_table, radius_graph, radius_table
from pyg_knn.transforms import KNNGraph


def every_kernel(x, batch=None):
    """For points in the unit cube."""
    cell = torch.eye(3, device=x.device)
    return [
        knn_graph(x, 9, batch),
        radius_graph(x, 0.05, batch),
        radius_graph(x, 0.2, batch, max_num_neighbors=5),
        *pyg_knn.periodic_radius_graph(x, 0.05, cell, batch=batch),
        pyg_knn.fps(x, batch, 0.1, random_start=False),
        *pyg_knn.scatter_max(x.repeat(1, 3), (x[:, 0] * 999).long(), 0, dim_size=1000),
    ]


@pytest.mark.parametrize("sizes", [[30_000], [50] * 300, [3, 20_000, 0, 700, 9000]])
def test_thread_count_changes_nothing(sizes):
    x, batch = torch.randint(30, (sum(sizes), 3)) / 30, batch_of(sizes)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            results.append(every_kernel(x, batch))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)


def test_several_python_threads(device):
    clouds = [torch.rand(size, 3, device=device) for size in [100, 20_000, 700, 9000] * 4]
    expected = [every_kernel(x) for x in clouds]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(every_kernel, clouds)), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_a_forked_child_does_not_wait_for_lost_threads():
    code = """
        import os, torch, pyg_knn
        torch.set_num_threads(2)
        x = torch.rand(20_000, 3)
        expected = pyg_knn.knn_graph(x, 4).numpy()
        if os.fork() == 0:
            os._exit(0 if (pyg_knn.knn_graph(x, 4).numpy() == expected).all() else 1)
        raise SystemExit(os.wait()[1] != 0)
    """
    assert python("-c", code).returncode == 0


def test_a_result_too_large_is_refused_with_its_size(device):
    x = torch.rand(3_000_000, 1, device=device)
    with pytest.raises(torch.OutOfMemoryError, match="9,000,000,000,000 edges"):
        knn_graph(x, len(x), loop=True)
    with pytest.raises(torch.OutOfMemoryError, match="edges"):
        knn_table(x, x, 2**61)
    assert knn_graph(x[:2], 1).tolist() == [[1, 0], [0, 1]]


@pytest.mark.slow
@pytest.mark.parametrize("dim", [3, 20])
def test_an_endless_radius_is_refused_with_a_bound(device, dim):
    with pytest.raises(torch.OutOfMemoryError, match=r"[\d,]{9,} or more edges"):
        radius_graph(torch.rand(1_000_000, dim, device=device), torch.inf)


@pytest.mark.slow
@pytest.mark.parametrize("size", [20_000, 1_000_000])
def test_a_memory_cap_gives_the_same_refusal(size):
    code = f"""
        import resource, torch, pyg_knn
        x = torch.rand({size}, 3)
        pyg_knn.radius_graph(x, 0.001)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, used + 2**30))
        pyg_knn.radius_graph(x, torch.inf)
    """
    assert re.search(r"OutOfMemoryError: [\d,]{9,} (or more )?edges", python("-c", code).stderr)


def test_too_many_points_are_refused(device):
    with pytest.raises(ValueError, match="'x' has 2,147,483,648 rows"):
        knn_graph(torch.zeros(1, 3, device=device).expand(2**31, 3), 1)


@pytest.mark.slow
def test_report_and_instruction_set_override():
    report = python("-m", "pyg_knn", PYG_KNN_ISA="baseline")
    assert report.returncode == 0
    assert "baseline" in report.stdout and "CUDA build" in report.stdout
    assert "PYG_KNN_ISA must be one of" in python("-m", "pyg_knn", PYG_KNN_ISA="mmx").stderr


@pytest.mark.cuda
def test_the_gpu_is_served():
    assert backends.cuda_problem(0) is None


@pytest.mark.cuda
def test_an_unserved_gpu_gets_the_cpu_kernels_and_one_warning(monkeypatch):
    monkeypatch.setattr(backends, "cuda_kernels", lambda: None)
    monkeypatch.setattr(backends, "cuda", backends.cache(backends.cuda.__wrapped__))
    x = torch.rand(50, 3, device="cuda")
    with pytest.warns(UserWarning, match="reinstall") as caught:
        edges, (index, _) = knn_graph(x, 3, loop=True), knn_table(x, x, 3)
    assert len(caught) == 1 and edges.is_cuda and index.flatten().equal(edges[0])
    assert edges.cpu().equal(brute_graph(x, 3, loop=True))


@pytest.mark.cuda
def test_mixed_devices():
    x, batch = torch.rand(9, 2), batch_of([4, 5])
    assert knn_graph(x.cuda(), 2, batch).cpu().equal(knn_graph(x, 2, batch.cuda()))
    with pytest.raises(ValueError, match="'y' is on cuda"):
        knn_table(x, x.cuda(), 1)


@pytest.mark.cuda
def test_the_current_stream_is_used():
    source, x = torch.rand(50_000, 3, device="cuda"), torch.zeros(50_000, 3, device="cuda")
    expected, others = knn_table(source, source, 5)[0], every_kernel(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x.copy_(source)
        assert knn_table(x, x, 5)[0].equal(expected)
        assert all(map(torch.equal, every_kernel(x), others))


@pytest.mark.cuda
@pytest.mark.parametrize("size", [300, 60_000])
@pytest.mark.parametrize("ragged", [False, True])
def test_tables_replay_in_a_cuda_graph(size, ragged):
    x, batch = torch.rand(size, 3, device="cuda"), batch_of([5, size - 5]).cuda()

    def search():
        ptr = batch_to_ptr(batch, 2) if ragged else None
        return [
            *knn_table(x, x + 0.01, 8, ptr_x=ptr, ptr_y=ptr),
            *radius_table(x, x + 0.01, 0.5, 8, ptr_x=ptr, ptr_y=ptr),
            *radius_table(x, x, x[:, 0].abs(), 8, ptr_x=ptr, ptr_y=ptr, keep="nearest"),
        ]

    search()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = search()
    x.normal_()
    batch[:100] = 0
    graph.replay()
    assert all(map(torch.equal, captured, search()))


@contextmanager
def torch_may_not_wait():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.cuda
@pytest.mark.parametrize("sizes", [[40, 40], [3, 40, 0]])
def test_the_survey_is_the_only_read_back(sizes):
    batch = Batch.from_data_list([Data(pos=torch.rand(size, 3)) for size in sizes]).cuda()
    transform = KNNGraph(8, distance="length")
    with torch_may_not_wait():
        result = transform(batch)
    assert result.edge_index.cpu().equal(brute_graph(batch.pos, 8, batch.batch))


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("knn_table(x, x, 1, ptr_x=bad, ptr_y=bad)", "a ptr must rise"),
        ("batch_to_ptr(bad, 10)", "must be sorted"),
    ],
)
def test_bad_contents_assert_where_nothing_is_read_back(call, message):
    code = f"""
        import torch, pyg_knn
        x, bad = torch.rand(4, 3).cuda(), torch.tensor([0, 9, 4]).cuda()
        pyg_knn.{call}
        torch.cuda.synchronize()
    """
    result = python("-c", code)
    assert result.returncode != 0 and message in result.stdout + result.stderr


@pytest.mark.cuda
def test_scratch_is_linear():
    x = torch.rand(500_000, 3, device="cuda")
    for search in (
        lambda: knn_graph(x, 16),
        lambda: radius_graph(x, 0.03),
        lambda: pyg_knn.periodic_radius_graph(x, 0.03, torch.eye(3)),
        lambda: pyg_knn.fps(x, ratio=0.01),
    ):
        torch.cuda.reset_peak_memory_stats()
        result = search()
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 100 * len(x)
        del result


@pytest.mark.cuda
@pytest.mark.slow
def test_more_slots_than_an_int32_counts():
    if torch.cuda.mem_get_info()[0] < 40e9:
        pytest.skip("needs 40 GB of GPU memory")
    size = 2**25 + 1000
    ptr = torch.arange(0, size + 1, 72, device="cuda")
    ptr[-1] = size
    x = torch.rand(size, 2, device="cuda")
    start = int(ptr[-2])
    tail = knn_graph(x, 64, ptr=ptr)[:, start * 64 :] - start
    assert start * 64 > 2**31 and tail.cpu().equal(brute_graph(x[start:], 64))
    tail = radius_graph(x, 2, max_num_neighbors=64, ptr=ptr)[:, start * 64 :] - start
    assert tail.cpu().equal(brute_radius_graph(x[start:], 2, cap=64))
