"""What a program that was exported is held to."""

import torch
from torch.utils._pytree import tree_leaves, tree_map


def results_of(program, inputs, device="cpu"):
    """Its outputs, then its inputs as it leaves them, then the gradients of those that take one."""
    inputs = tree_map(
        lambda x: x.detach().to(device, copy=True).requires_grad_(x.requires_grad), inputs
    )
    torch.manual_seed(0)
    outputs, after = tree_leaves(program(inputs)), tree_leaves(inputs)
    learned = [x for x in after if x.requires_grad]
    gradients = torch.autograd.grad(sum(x.sin().sum() for x in outputs), learned) if learned else ()
    return [x.detach().cpu() for x in (*outputs, *after, *gradients)]


def has_narrow_tensors(inputs):
    tensors = [x for x in tree_leaves(inputs) if torch.is_tensor(x) and x.is_floating_point()]
    return any(x.element_size() < 4 for x in tensors)
