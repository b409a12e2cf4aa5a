import pytest
import torch
from reductions import assert_near, draw_index, reduced

from pyg_knn import gather_reduce

REDUCTIONS = pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])


def draw_edges(edges, sources, targets, *kind):
    return torch.stack([torch.randint(sources, (edges,)), draw_index(edges, targets, *kind)])


@REDUCTIONS
@pytest.mark.parametrize("width", [1, 3, 17, 64, 200])
def test_values_and_gradients(kernel_device, width, reduce):
    for order, has_weights in ("sorted", True), ("random", False), ("random", True):
        # Without repeated edges there are no ties, which torch would share out.
        edges = draw_edges(5000, 4000, 300, "skewed").unique(dim=1)
        edges = edges[:, edges[1].argsort()] if order == "sorted" else edges
        x, weight = torch.randn(4000, width), torch.randn(edges.size(1))
        leaves = [t.to(kernel_device).requires_grad_() for t in (x, weight)][: 1 + has_weights]
        wide = [t.detach().cpu().double().requires_grad_() for t in leaves]
        found = gather_reduce(leaves[0], edges.to(kernel_device), reduce, *leaves[1:], dim_size=301)
        messages = wide[0][edges[0]] * (wide[1][:, None] if has_weights else 1)
        expected, upstream = reduced(messages, edges[1], 0, 301, reduce), torch.randn(301, width)
        assert_near(found.detach(), expected.detach())
        with torch.no_grad():
            assert_near(
                gather_reduce(leaves[0], edges, reduce, *leaves[1:], dim_size=301), expected
            )
        gradients = torch.autograd.grad(found, leaves, upstream.to(kernel_device))
        for pair in zip(gradients, torch.autograd.grad(expected, wide, upstream), strict=True):
            assert_near(*pair)


@REDUCTIONS
@pytest.mark.parametrize("shape", [(6,), (6, 3), (6, 2, 2)])
def test_derivatives(device, shape, reduce):
    x, weight = (torch.randn(s, dtype=torch.float64, device=device) for s in (shape, 12))
    edges, inputs = draw_edges(12, 6, 4, "even", "random").int(), (x, weight)

    def function(x, weight):
        return gather_reduce(x, edges, reduce, weight)

    inputs = [tensor.requires_grad_() for tensor in inputs]
    assert function(*inputs).shape == shape
    assert torch.autograd.gradcheck(function, inputs, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(function, inputs, nondet_tol=1e-12)
    assert torch.autograd.gradcheck(lambda w: function(x.detach(), w), weight, nondet_tol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int32, torch.uint8])
def test_types(kernel_device, dtype):
    x, weight = (torch.randint(9, shape).to(dtype) for shape in [(50, 12), (400,)])
    edges = draw_edges(400, 50, 50)
    expected = reduced(x[edges[0]].double() * weight[:, None], edges[1], 0, 50, "max")
    assert_near(gather_reduce(x.to(kernel_device), edges, "max", weight), expected, dtype)
    assert gather_reduce(x.to(kernel_device), edges, "max", weight.float()).dtype == torch.float32
    if dtype.is_floating_point:
        weight = weight.to(kernel_device).requires_grad_()
        gather_reduce(x.to(kernel_device), edges, "sum", weight).sum().backward()
        assert_near(weight.grad, x[edges[0]].double().sum(1), dtype)


@REDUCTIONS
@pytest.mark.parametrize("nodes", [0, 3])
def test_no_edges(device, nodes, reduce):
    x, weight = (torch.ones(s, device=device, requires_grad=True) for s in [(nodes, 2), 0])
    result = gather_reduce(x, torch.zeros(2, 0, dtype=torch.long), reduce, weight, 4)
    result.sum().backward()
    assert result.tolist() == [[0, 0]] * 4 and not x.grad.any() and weight.grad.shape == (0,)


@REDUCTIONS
def test_no_messages_are_stored(device, reduce, largest_tensor):
    x, weight = (torch.rand(s, device=device, requires_grad=True) for s in [(50, 16), 5000])
    edges = draw_edges(5000, 50, 50).to(device)
    with largest_tensor:
        gather_reduce(x, edges, reduce, weight).sum().backward()
    assert 5000 <= largest_tensor.size <= edges.numel()


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"edge_index": torch.tensor([[3], [0]])}, IndexError, r"'edge_index'.*\[0, 3\).*got 3"),
        ({"edge_index": torch.tensor([[0], [-1]])}, IndexError, "'edge_index'.*got -1"),
        ({"x": torch.zeros(0, 2), "dim_size": 3}, IndexError, "'edge_index'.*got 0"),
        ({"dim_size": 1}, IndexError, "'edge_index'.*got 1"),
        ({"edge_index": torch.zeros(3, 1).long()}, ValueError, r"'edge_index'.*\[3, 1\]"),
        ({"edge_index": torch.zeros(2, 1)}, TypeError, "'edge_index'.*float32"),
        ({"edge_weight": torch.ones(2)}, ValueError, r"'edge_weight'.*\[2\]"),
        ({"reduce": "mul"}, ValueError, "'reduce'.*'mul'"),
        ({"x": torch.tensor(1.0)}, ValueError, "'x'"),
    ],
)
def test_bad_input(arguments, error, text):
    with pytest.raises(error, match=text):
        gather_reduce(**{"x": torch.ones(3, 2), "edge_index": torch.tensor([[0], [1]])} | arguments)
