"""Clouds whose squared distances overflow or vanish."""

import pytest
import torch
from oracles import batch_of, brute_graph
from processes import python

import pyg_knn

CALLS = {
    "knn": lambda x, r, batch: pyg_knn.knn(
        x, x[:5], 3, batch, None if batch is None else batch[-5:]
    ),
    "knn_graph": lambda x, r, batch: pyg_knn.knn_graph(x, 3, batch),
    "nearest": lambda x, r, batch: pyg_knn.nearest(x, x.clone(), batch, batch),
    "radius_graph": lambda x, r, batch: pyg_knn.radius_graph(x, r, batch),
    "fps": lambda x, r, batch: pyg_knn.fps(x, batch, random_start=False),
    "periodic_radius_graph": lambda x, r, batch: pyg_knn.periodic_radius_graph(
        x, r, torch.eye(3).to(x) * 4 * r, False, batch
    )[0],
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("power", [-83, 83])
def test_float32_is_refused_and_the_cure_works(device, name, power):
    x, scale, call = torch.rand(200, 3, device=device), 2.0**power, CALLS[name]
    with pytest.raises(ValueError, match=r"overflow or vanish in torch.float32.*float64"):
        call(x * scale, 0.25 * scale, None)
    assert call(x.double() * scale, 0.25 * scale, None).equal(call(x.double(), 0.25, None))
    with pytest.raises(ValueError, match=r"overflow or vanish in torch.float64: rescale them$"):
        call(x.double() * scale**8, 0.25 * scale**8, None)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_one_such_example_in_a_batch(device, name, scale):
    x = torch.rand(200, 3, device=device)
    x[150:] *= scale
    with pytest.raises(ValueError, match="from row 150 on"):
        CALLS[name](x, 0.25, batch_of([100, 50, 50]).to(device))


@pytest.mark.parametrize("power", [-50, 50])
def test_scales_within_range_change_nothing(device, power):
    x = torch.rand(500, 3, device=device)
    assert pyg_knn.knn_graph(x * 2.0**power, 8).equal(pyg_knn.knn_graph(x, 8))


def test_far_padding_and_outliers_are_not_refused(device):
    x = torch.rand(200, 3)
    outliers, padded = x.clone(), x.clone()
    outliers[0], outliers[100], padded[10:] = 1e30, -3e38, 1e30
    for cloud in (outliers, padded, padded[10:]):
        assert pyg_knn.knn_graph(cloud.to(device), 3).cpu().equal(brute_graph(cloud, 3))


@pytest.mark.slow
def test_a_table_names_the_cause(device):
    code = f"""
        import torch, pyg_knn
        x = torch.rand(100, 3, device="{device}") * 1e25
        print(pyg_knn.knn_table(x, x, 3)[0].sum())
    """
    result = python("-c", code)
    assert result.returncode != 0 and "overflow or vanish" in result.stdout + result.stderr
