"""The switch that sends PyTorch's attention to cattn. Only using it imports PyTorch."""

import threading
from contextlib import ExitStack

_lock = threading.Lock()
_open: tuple["Routing", ...] = ()  # replaced whole, so that any thread may go through it
_patches = ExitStack()


class Routing:
    """What `route_sdpa` returns. Calls are routed for as long as any of these is open.

    It counts the calls of all threads meanwhile. Compiled code counts only while it is traced.
    """

    def __init__(self) -> None:
        self.calls = 0
        """How many went to cattn."""
        self.left_to_pytorch = 0
        """How many stayed with PyTorch."""

    def __repr__(self) -> str:
        return f"Routing(calls={self.calls}, left_to_pytorch={self.left_to_pytorch})"

    def close(self) -> None:
        """Ends it. Closing it again does nothing."""
        global _open
        with _lock:
            _open = tuple(routing for routing in _open if routing is not self)
            if not _open:
                _patches.close()

    def __enter__(self) -> "Routing":
        if self not in _open:
            raise RuntimeError("this Routing is closed; call cattn.route_sdpa() for a new one")
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def count_call(is_taken: bool) -> None:
    for routing in _open:
        if is_taken:
            routing.calls += 1
        else:
            routing.left_to_pytorch += 1


def route_sdpa() -> Routing:
    """Sends `torch.nn.functional.scaled_dot_product_attention` to cattn, from now on and in every
    thread, until the result is closed or its `with` block ends.

    `nn.MultiheadAttention` with `need_weights=False` and the `nn.Transformer` layers follow. A call
    that cattn does not take stays with PyTorch, and one warning for each reason says why.
    """
    from cattn.torch.routing import patch

    global _open
    routing = Routing()
    with _lock:
        if not _open:
            _patches.enter_context(patch())
        _open += (routing,)
    return routing
