"""Masks, biases, slopes and sinks, made from descriptions that fit in a failure message."""

import dataclasses

import torch

from harness.layouts import LAYOUTS, lay_out

TENSORS = ("mask", "bias", "block_mask", "alibi", "sinks")
AXES = "bhqk"


def brief(description):
    """The repr of a dataclass, without its defaults and without the contents of tensors."""

    def show(value):
        if isinstance(value, torch.Tensor):
            return f"<{value.dtype} {list(value.shape)}, strides {list(value.stride())}>"
        return f"{value!r:.400}"

    given = [
        f"{field.name}={show(value)}"
        for field in dataclasses.fields(description)
        if isinstance(value := getattr(description, field.name), torch.Tensor)
        or value != field.default
    ]
    return f"{type(description).__name__}({', '.join(given)})"


@dataclasses.dataclass(frozen=True, repr=False)
class Pattern:
    """One of TENSORS. As a bias, a kind of mask is 0 and -inf, and "tiles" also has numbers."""

    kind: str = "normal"
    axes: str = AXES  # those that are not broadcast
    expanded: bool = False  # the others have a stride of 0, not a size of 1
    fp32: bool = False
    dtype: torch.dtype | None = None  # of its numbers otherwise; by default q's
    layout: str = "dense"
    cell: int = 128  # of the kinds "tiles" and "pinholes"
    spare: int = 0  # queries and keys beyond the longest of packed sequences
    summarized: bool = False

    __repr__ = brief

    def but(self, **changes):
        return dataclasses.replace(self, **changes)


class Canvas:
    """Random numbers and indices for one tensor over the scores."""

    def __init__(self, shape, device, seed):
        # Small tensors get the same numbers on every device.
        self.shape, self.device = shape, device if torch.Size(shape).numel() > 2**20 else "cpu"
        self.options = {"device": self.device}
        self.options["generator"] = torch.Generator(self.device).manual_seed(seed)
        self.i = torch.arange(shape[2], device=self.device)[:, None]
        self.j = torch.arange(shape[3], device=self.device)

    def uniform(self, *last_axes):
        return torch.rand((*self.shape[:2], *(last_axes or self.shape[2:])), **self.options)

    def normal(self):
        return torch.randn(self.shape, **self.options)

    def uniform_by_cell(self, cell):
        coarse = self.uniform(*(size // cell + 1 for size in self.shape[2:]))
        return coarse[:, :, self.i[:, 0] // cell][..., self.j // cell]

    def pinholes(self, cell):
        """Hidden and full cells, of which some are spoilt by as little as one element."""
        spoilt = self.uniform() < 0.5 / (min(cell, self.shape[2]) * min(cell, self.shape[3]) or 1)
        return (self.uniform_by_cell(cell) < 0.5) ^ spoilt

    def documents(self):
        starts = (self.uniform(1, max(self.shape[2:]) + 1) < 1 / 150).cumsum(-1)
        return starts.mT[:, :, : self.shape[2]] == starts[..., : self.shape[3]]


MASKS = {
    "random": lambda canvas: canvas.uniform() < 0.6,
    "documents": Canvas.documents,
    "band": lambda canvas: (canvas.i + 30 - canvas.j).abs() < 90,
    "padding": lambda canvas: canvas.j < canvas.shape[3] * canvas.uniform(1, 1),
    "first_tiles_hidden": lambda canvas: canvas.j >= canvas.shape[3] - 1 - canvas.i % 7,
    "last_tiles_hidden": lambda canvas: canvas.j <= canvas.i % 7,
    "empty_rows": lambda canvas: (canvas.uniform(canvas.shape[2], 1) < 0.7) & (canvas.i > 200),
    "everything": lambda canvas: canvas.j >= 0,
    "nothing": lambda canvas: canvas.j < 0,
}


def draw(pattern, canvas):
    """Which pairs are visible, and where a bias has other numbers than 0."""
    if pattern.kind == "tiles":
        lot = canvas.uniform_by_cell(pattern.cell)
        on_diagonal = canvas.i // pattern.cell == canvas.j // pattern.cell
        partial = (lot > 0.75) | on_diagonal  # so that even a small mask shows something
        return torch.where(partial, canvas.uniform() < 0.6, lot > 0.375), partial
    if pattern.kind == "pinholes":
        return canvas.pinholes(pattern.cell), False
    if pattern.kind == "normal":
        return canvas.j >= 0, True
    return MASKS[pattern.kind](canvas), False


def contents(name, pattern, canvas):
    if name == "alibi":
        return 2 ** (-2 - 6 * canvas.uniform())
    if name == "sinks":  # about as heavy as all the keys of a row together
        return 4 + 2 * canvas.normal()
    visible, has_numbers = draw(pattern, canvas)
    visible = visible.expand(canvas.shape)
    if name != "bias":
        return visible
    numbers = torch.where(visible & has_numbers, canvas.normal(), 0)
    return numbers.masked_fill_(~visible, -torch.inf)


def realize(name, pattern, case):
    """With four axes, in poisoned memory. A tensor in place of a pattern is taken as it is."""
    if isinstance(pattern, torch.Tensor):
        return pattern
    sequences, heads, *lengths = case.scores_shape
    blocks = case.block if name == "block_mask" else (1, 1)
    lengths = [
        -((size + pattern.spare * case.packed) // -by)
        for size, by in zip(lengths, blocks, strict=True)
    ]
    if name in ("mask", "bias") and case.packed and sequences > 1 and "b" not in pattern.axes:
        # Python refuses a shared tensor that spans exactly the packed tokens.
        tokens = (case.queries, case.keys)
        lengths = [size + (1 < size == span) for size, span in zip(lengths, tokens, strict=True)]
    whole = {"alibi": (sequences, heads, 1, 1), "sinks": (1, heads, 1, 1)}
    whole = whole.get(name, (sequences, heads, *lengths))
    shape = [size if axis in pattern.axes else 1 for axis, size in zip(AXES, whole, strict=True)]
    canvas = Canvas(shape, case.device, 10 * case.seed + 2000 + TENSORS.index(name))
    tensor = contents(name, pattern, canvas).to(case.device)
    if tensor.is_floating_point() and not pattern.fp32:
        tensor = tensor.to(pattern.dtype or case.dtype)
    tensor = lay_out(tensor, LAYOUTS[pattern.layout])
    return tensor.expand(whole) if pattern.expanded else tensor


# Each modifier by itself, as fields of a Case.
SINGLES = {
    "mask": {"mask": Pattern("tiles")},
    "bias": {"bias": Pattern()},
    "fp32_bias": {"bias": Pattern(fp32=True)},
    "additive_mask": {"bias": Pattern("tiles")},
    "block_mask": {"block_mask": Pattern("random")},
    "softcap": {"softcap": 2.5},
    "alibi": {"alibi": Pattern(fp32=True)},
    "sinks": {"sinks": Pattern()},
    "dropout": {"dropout": 0.25},
}
TOGETHER = {
    "mask": Pattern("tiles", "bqk"),
    "bias": Pattern("normal", "hqk"),
    "block_mask": Pattern("random"),
    "softcap": 5.0,
    "alibi": Pattern(axes="h"),
    "sinks": Pattern(fp32=True),
    "dropout": 0.1,
}
OPTIONS = SINGLES | {"together": TOGETHER}
