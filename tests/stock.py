"""PyG's own classes as oracles: a brute-force stand-in for pyg-lib, and the comparison."""

import torch
from oracles import batch_of


def brute_knn(x, y, ptr_x, ptr_y, k, *_):
    distance = torch.cdist(
        y.detach().double(), x.detach().double(), compute_mode="donot_use_mm_for_euclid_dist"
    )
    if ptr_x is not None:
        batch_x, batch_y = (batch_of(ptr.diff().tolist()).to(x.device) for ptr in (ptr_x, ptr_y))
        distance[batch_y[:, None] != batch_x] = torch.inf
    distance, index = (part[:, :k] for part in distance.sort(stable=True))
    return torch.stack([distance.isfinite().nonzero()[:, 0], index[distance.isfinite()]])


def assert_same(ours, theirs, *inputs, steps=1, tolerance=1e-9):
    """Outputs, all gradients, and the state after each of some steps of gradient descent."""
    ours.load_state_dict(theirs.state_dict())
    tensors = [t for t in torch.utils._pytree.tree_leaves(inputs) if torch.is_tensor(t)]
    leaves = [t.requires_grad_() for t in tensors if t.is_floating_point()]
    for step in range(steps):
        found = []
        for module in ours, theirs:
            torch.manual_seed(step)
            output, parameters = module(*inputs), list(module.parameters())
            gradients = torch.autograd.grad(
                output, parameters + leaves, torch.randn_like(output), materialize_grads=True
            )
            for parameter, gradient in zip(parameters, gradients, strict=False):
                parameter.data -= 1e-3 * gradient
            found.append((output, gradients, module.state_dict()))
        torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance)
