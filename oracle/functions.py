"""Score and mask functions, run by PyTorch on whole tensors of indices."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Read(NamedTuple):
    """Of a learned tensor, by every pair."""

    tensor: Tensor
    indices: tuple[Tensor, ...]
    values: Tensor  # a leaf, whose gradient is each pair's derivative


class _Part:
    """A captured tensor that still lacks the indices which are None."""

    def __init__(self, run: "Run", tensor: Tensor, indices: Sequence[Any]) -> None:
        self.run, self.tensor, self.indices = run, tensor, indices

    def __getitem__(self, given: Any) -> Any:
        rest = list(given) if isinstance(given, tuple) else [given]
        if rest and rest[0] is ...:
            rest[:1] = [slice(None)] * (sum(x is None for x in self.indices) + 1 - len(rest))
        indices = [rest.pop(0) if x is None and rest else x for x in self.indices]
        indices = [None if isinstance(x, slice) else x for x in indices]
        if any(x is None for x in indices):
            return _Part(self.run, self.tensor, indices)
        return self.run.read(self.tensor, indices)


class Run(TorchFunctionMode):
    """One evaluation, with every float in `dtype`. It clamps indices, and notes what is read."""

    def __init__(self, dtype: torch.dtype, learned: Sequence[Tensor] = ()) -> None:
        self.dtype, self.learned = dtype, learned
        self.reads: list[Read] = []

    def __call__(self, function: Callable[..., Any], *arguments: Tensor) -> Tensor:
        self.shape = torch.broadcast_shapes(*(x.shape for x in arguments))  # type: ignore[no-untyped-call]
        before = torch.get_default_dtype()
        torch.set_default_dtype(self.dtype)
        try:
            with self:
                result = function(*arguments)
        finally:
            torch.set_default_dtype(before)
        return torch.as_tensor(result, device=arguments[0].device)

    def read(self, tensor: Tensor, given: Sequence[Any]) -> Tensor:
        with torch._C.DisableTorchFunction():
            raw = (torch.as_tensor(x, device=tensor.device).long() for x in given)
            indices = tuple(
                x.where(x >= 0, x + size).clamp(0, size - 1)
                for x, size in zip(raw, tensor.shape, strict=True)
            )
            values = tensor.detach()[indices]
            if not values.is_floating_point():
                return values if values.dtype == torch.bool else values.long()
            values = values.to(self.dtype)
            if any(tensor is x for x in self.learned):
                values = values.expand(self.shape).clone().requires_grad_()
                self.reads.append(Read(tensor, indices, values))
            return values

    def __torch_function__(
        self, function: Any, _types: object, arguments: Any = (), named: Any = None
    ) -> Any:
        if function is torch.nn.functional.embedding:
            function, arguments = Tensor.__getitem__, arguments[1::-1]
        if function is Tensor.__getitem__:
            x, given = arguments
            if any(isinstance(i, Tensor) for i in (given if isinstance(given, tuple) else [given])):
                return _Part(self, x, [None] * x.dim())[given]
        arguments = [
            self.read(x, ()) if any(x is y and y.dim() == 0 for y in self.learned) else x
            for x in arguments
        ]
        return function(*arguments, **named or {})


class ModifiedScores:
    """A score function and its derivatives, on the visible pairs alone. Elsewhere all are 0."""

    def __init__(
        self,
        function: Callable[..., Any],
        scores: Tensor,
        indices: Sequence[Tensor],
        visible: Tensor,
        learned: Sequence[Tensor],
    ) -> None:
        self.pairs = visible.expand(scores.shape).nonzero(as_tuple=True)
        run, given = Run(scores.dtype, learned), scores[self.pairs].requires_grad_()
        with torch.enable_grad():
            found = run(function, given, *(x.expand(scores.shape)[self.pairs] for x in indices))
            found = found.to(scores.dtype) + 0 * given  # so that it has a shape and a gradient
            leaves = [given, *(x.values for x in run.reads)]
            slope, *terms = torch.autograd.grad(found.sum(), leaves, materialize_grads=True)
        self.reads = list(zip(run.reads, terms, strict=True))
        self.scores = torch.zeros_like(scores).index_put_(self.pairs, found.detach())
        self.slope = torch.zeros_like(scores).index_put_(self.pairs, slope)

    def sum_into(
        self, tensor: Tensor, per_score: Tensor, size: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """For each element of a learned tensor, the sum over the pairs that read it of per_score
        times the `size` of their derivative."""
        sums, factors = per_score.new_zeros(1, *tensor.shape), per_score[self.pairs]
        for read, terms in self.reads:
            if read.tensor is tensor:
                indices = (torch.zeros_like(self.pairs[0]), *read.indices)
                sums.index_put_(indices, factors * size(terms).to(sums.dtype), accumulate=True)
        return sums[0]
