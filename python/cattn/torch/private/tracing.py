"""Traces a score or mask function while Dynamo compiles its caller, through Dynamo's private API.

Dynamo runs the function on tensors without axes, and so guards on its closure and finds its
captured tensors, as for any other code. The nodes that depend on those arguments are then replayed
on cattn's tracer, and leave the graph.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, Proxy
from torch.fx.node import map_arg
from torch.overrides import TorchFunctionMode

from cattn._functions import tracing
from cattn._functions.program import Unsupported
from cattn._functions.tracing import Function, Trace

DTYPES = (torch.bool, torch.int32, torch.float32)


class _IndexByZero(TorchFunctionMode):
    """To find a result's shape, PyTorch would want the value of an index that has no axes."""

    def __torch_function__(
        self, function: Function, _types: object, arguments: Any = (), named: Any = None
    ) -> object:
        if function is not Tensor.__getitem__:
            return function(*arguments, **named or {})
        x, given = arguments
        indices = given if isinstance(given, tuple) else (given,)
        chosen = tuple(0 if isinstance(i, Tensor) and i.ndim == 0 else i for i in indices)
        return x[chosen].clone()


class _Replay:
    """The part of a graph between some nodes and one other, as a function."""

    def __init__(self, inputs: list[Node], result: object) -> None:
        self.inputs, self.result = inputs, result
        self.values: dict[Node, object] = {}
        self.captured: dict[int, Node] = {}  # by the id of its fake value

    def _value_of(self, node: Node) -> object:
        if node in self.values:
            return self.values[node]
        self.captured[id(node.meta["example_value"])] = node
        return node.meta["example_value"]

    def __call__(self, *traced: object) -> object:
        self.values = dict(zip(self.inputs, traced, strict=True))
        node: Any = self.inputs[-1].next
        while node.op != "root":
            if any(x in self.values for x in node.all_input_nodes):
                self.values[node] = self._run(node)
            node = node.next
        return self._value_of(self.result) if isinstance(self.result, Node) else self.result

    def _run(self, node: Any) -> object:
        arguments, named = map_arg((node.args, node.kwargs), self._value_of)
        try:
            if node.op == "call_method":
                return getattr(arguments[0], node.target)(*arguments[1:], **named)
            return node.target(*arguments, **named)
        except Unsupported as error:
            line = (node.stack_trace or "").rpartition("  File")
            raise Unsupported(f"{error}\n{line[1]}{line[2]}") from None


def _add_alias(output: Any, x: Proxy) -> Any:
    """A new node for a tensor or a size. In a subgraph, its operand becomes one of that graph's."""
    is_tensor = isinstance(x.node.meta["example_value"], Tensor)
    return output.create_proxy(
        "call_function", torch.ops.aten.alias if is_tensor else operator.pos, (x,), {}
    )


def _trace_locals(context: Any) -> None:
    """It runs as Dynamo reaches it, and sets the caller's `words` and `captured`."""
    from torch._dynamo.variables import ConstantVariable, ListVariable
    from torch._dynamo.variables.builder import wrap_fx_proxy

    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    variables, output = tracer.symbolic_locals, tracer.output
    arguments = variables["arguments"].items
    with _IndexByZero():
        returned = variables["function"].call_function(tracer, arguments, {}).realize()
    if returned.is_python_constant():
        result = returned.as_python_constant()
    else:
        alias = _add_alias(output, returned.as_proxy()).node
        result = alias.args[0]
        output.remove_node(alias)

    inputs = [x.as_proxy().node for x in arguments]
    replay, device = _Replay(inputs, result), inputs[0].meta["example_value"].device
    words, fakes = tracing.trace(variables["name"].as_python_constant(), replay, DTYPES, device)
    for node in reversed(replay.values):
        output.remove_node(node)
    proxies = [Proxy(replay.captured[id(x)], output.current_tracer) for x in fakes]
    variables["words"] = ConstantVariable.create(words)
    variables["captured"] = ListVariable(
        [wrap_fx_proxy(tracer, _add_alias(output, x)) for x in proxies]
    )


def trace_in_dynamo(name: str, function: Function, device: torch.device) -> Trace | None:
    """None if the graph broke here, so that this runs uncompiled."""
    from torch._dynamo.comptime import comptime

    dtypes = [torch.float32] * (name == "score_mod") + [torch.int32] * 4
    arguments = [torch.empty((), dtype=dtype, device=device) for dtype in dtypes]
    words, captured = (), ()
    comptime(_trace_locals)
    del name, function, arguments  # Dynamo may drop a variable after its last use
    return Trace(words, captured) if words else None
