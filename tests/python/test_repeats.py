"""A call that resembles the one before takes short cuts, which must miss no difference."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import cattn
from cattn import _native
from cattn.torch import direct
from harness.accuracy import expect_same_bits
from harness.cases import Case


def is_familiar(q, k, v):
    """Whether a guard accepts them."""
    library = direct.LIBRARY._replace(admit=lambda *_: None)
    return _native.forward_if_plain(library, {"q": q, "k": k, "v": v}) is not None


@pytest.fixture
def familiar(device):
    direct.LIBRARY.guards.clear()
    inputs = list(Case(device, torch.float32, queries=5, keys=9).inputs())
    cattn.attention(*inputs)
    assert is_familiar(*inputs)
    return inputs


class Subclass(torch.Tensor):
    pass


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        return operator(*arguments, **(options or {}))


def test_other_shapes_and_strides_are_familiar(familiar):
    assert is_familiar(*(x[:, 1::2] for x in familiar))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors", "ignore:Sparse CSR")
@pytest.mark.parametrize(
    "change",
    [
        torch._neg_view,
        torch.Tensor.to_sparse,
        lambda x: torch.ones_like(x).to_sparse_csr(),
        lambda x: torch.nested.nested_tensor([x[0], x[0, 1:]]),
        lambda x: torch._efficientzerotensor(x.shape, device=x.device),
        lambda x: x.clone().requires_grad_(),
        lambda x: x.as_subclass(Subclass),
        lambda x: x.to("meta"),
    ],
)
def test_a_tensor_of_another_kind_is_not_familiar(familiar, change):
    for i, x in enumerate(familiar):
        assert not is_familiar(*familiar[:i], change(x), *familiar[i + 1 :])


@pytest.mark.filterwarnings("ignore:`torch.jit.trace` is deprecated")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
def test_nothing_is_familiar_while_something_watches(device, familiar):
    seen = []

    def look(x):
        seen.append(is_familiar(*familiar))
        return x + 1

    for watcher in (torch.autocast(device), Watching(), contextlib.nullcontext()):
        with watcher:
            look(familiar[0])
    torch.jit.trace(look, torch.ones(1), check_trace=False)
    assert seen == [False, False, True, False]


def moved(x, elements):
    return x.new_empty(x.numel() + elements)[elements:].view(x.shape).copy_(x)


@pytest.mark.parametrize("elements", [0, 1, 2, 8])
def test_a_repeated_call_uses_its_own_tensors(device, elements):
    first = Case(device, torch.bfloat16, queries=70, keys=90).inputs()
    for i in range(3):
        second = [*first[:i], moved(first[i].flip(1), elements), *first[i + 1 :]]
        earlier = cattn.attention(*first, return_lse=True)
        repeated = cattn.attention(*second, return_lse=True)
        cattn.plan(*first)  # which makes the thread forget its last call
        expect_same_bits(repeated, cattn.attention(*second, return_lse=True))
        assert not torch.equal(earlier[0], repeated[0])
