"""What every transform must do for a batch."""

import copy

import numpy as np
import torch
from torch_geometric.data import Batch


def assert_same(actual, expected):
    def compare(ours, theirs):
        if isinstance(ours, dict):
            assert ours.keys() == theirs.keys()
            for key in ours:
                compare(ours[key], theirs[key])
        elif isinstance(ours, torch.Tensor):
            torch.testing.assert_close(ours, theirs, equal_nan=True)
        else:
            np.testing.assert_equal(ours, theirs)

    compare(actual.to_dict(), expected.to_dict())


def assert_commutes_with_collation(transform, examples, device, **collation):
    """Returns the transformed examples."""
    before = copy.deepcopy(examples)
    expected = [transform(example) for example in examples]
    batch = Batch.from_data_list(examples, **collation).to(device)
    result = transform(batch).cpu()
    assert_same(result, Batch.from_data_list(expected, **collation))
    for ours, theirs in zip(result.to_data_list(), expected, strict=True):
        assert_same(ours, theirs)
    for *inputs, original in zip(examples, batch.cpu().to_data_list(), before, strict=True):
        for given in inputs:
            assert_same(given, original)
    return expected
