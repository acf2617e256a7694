"""The switch that sends PyTorch's attention to cattn. Only using it imports PyTorch."""

import threading
from contextlib import ExitStack

_lock = threading.Lock()
_open: set["Routing"] = set()
_patches = ExitStack()


class Routing:
    """What `route_sdpa` returns. Calls are routed for as long as any of these is open."""

    def close(self) -> None:
        """Ends it. Closing it again does nothing."""
        with _lock:
            _open.discard(self)
            if not _open:
                _patches.close()

    def __enter__(self) -> "Routing":
        if self not in _open:
            raise RuntimeError("this Routing is closed; call cattn.route_sdpa() for a new one")
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def route_sdpa() -> Routing:
    """Sends `torch.nn.functional.scaled_dot_product_attention` to cattn, from now on and in every
    thread, until the result is closed or its `with` block ends.

    `nn.MultiheadAttention` with `need_weights=False` and the `nn.Transformer` layers follow. A call
    that cattn does not take stays with PyTorch, and one warning for each reason says why.
    """
    from cattn.torch.routing import patch

    routing = Routing()
    with _lock:
        if not _open:
            _patches.enter_context(patch())
        _open.add(routing)
    return routing
