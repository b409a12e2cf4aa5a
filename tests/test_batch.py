import pytest
import torch
from oracles import batch_of

from pyg_knn import batch_to_ptr, ptr_to_batch


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    "sizes",
    [[], [3], [0, 0, 2, 0, 1], [1] * 3000, [5000, 0, 70_000], [0] * 99 + [40] + [0] * 70 + [1]],
)
def test_round_trip(device, sizes, dtype):
    batch, ptr = batch_of(sizes).to(device), torch.tensor([0, *sizes], device=device).cumsum(0)
    assert batch_to_ptr(batch.to(dtype)).equal(ptr)
    assert batch_to_ptr(batch.to(dtype), len(sizes)).equal(ptr)
    assert ptr_to_batch(ptr.to(dtype)).equal(batch)
    assert batch_to_ptr(batch.to(dtype)).dtype == ptr_to_batch(ptr.to(dtype)).dtype == torch.int64


@pytest.mark.parametrize("longest", [1, 3, 9, 40, 90_000])
def test_random_sizes(kernel_device, longest):
    for examples in [1, 2, 3, 7, 200_000 // longest]:
        sizes = torch.randint(longest + 1, (examples,), device=kernel_device)
        batch, ptr = torch.repeat_interleave(sizes), torch.cat([sizes[:1] * 0, sizes.cumsum(0)])
        assert batch_to_ptr(batch, examples).equal(ptr) and ptr_to_batch(ptr).equal(batch)


def test_trailing_empty_examples_and_strides(device):
    batch = torch.tensor([0, 9, 1, 9, 1], device=device)[::2]
    assert batch_to_ptr(batch, 4).tolist() == [0, 1, 3, 3, 3]
    assert ptr_to_batch([0, 1, 3, 3]).tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("function", "values", "error", "message"),
    [
        (batch_to_ptr, [0, 1, 0], ValueError, "'batch' must not decrease.*1, then 0"),
        (batch_to_ptr, [-1, 0], ValueError, "'batch'.*-1"),
        (batch_to_ptr, [-3, -2], ValueError, "'batch'.*-3"),
        (batch_to_ptr, [0.0], TypeError, "'batch'.*float32"),
        (batch_to_ptr, [0, 10**15], ValueError, "limit"),
        (ptr_to_batch, [0, 2, 1], ValueError, "'ptr' must not decrease"),
        (ptr_to_batch, [0, -1], ValueError, "'ptr' must not decrease"),
        (ptr_to_batch, [1, 2], ValueError, "'ptr' must start with 0"),
        (ptr_to_batch, [[0, 2]], ValueError, r"'ptr'.*\[1, 2\]"),
        (ptr_to_batch, [0, 10**15], ValueError, "limit"),
    ],
)
def test_bad_input(device, function, values, error, message):
    with pytest.raises(error, match=message):
        function(torch.tensor(values, device=device))


def test_batch_size_too_small():
    with pytest.raises(ValueError, match="'batch_size' is 2, but 'batch' holds 2"):
        batch_to_ptr(torch.tensor([0, 2]), 2)
