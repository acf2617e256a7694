"""Problems in FP8. torch does the rounding here, not cattn."""

import torch

import cattn
from harness.accuracy import check, naming, relative_l2
from harness.busy import PROBLEMS, busy_case
from harness.caches import BATCHES, FP8, Served, Step, guarded_allocations, left_padding
from harness.cases import KINDS, Case, packing
from harness.kernels import with_problems
from harness.reference import Reference, tile_of

# What has a scale of its own: a number is a block of so many tokens.
SCALES = (1, 32, 128, "head", "sequence", "tensor")


def sequence_of_tokens(x, offsets):
    """[batch, tokens]. A token that no sequence owns gets a neighbour's."""
    batch, tokens = x.shape[:2]
    if offsets is None:
        return torch.arange(batch)[:, None].expand(batch, tokens)
    return torch.bucketize(torch.arange(tokens), torch.tensor(offsets[1:-1]), right=True)[None]


def narrowed(x, scales, offsets=None, seed=0):
    """A Quantized with four axes, and what it stands for in fp64. Its scales differ widely, so that
    one from the wrong place shows."""
    batch, tokens, heads, _ = x.shape
    sequences = batch if offsets is None else len(offsets) - 1
    shapes = {"tensor": (), "head": (heads,), "sequence": (sequences, heads)}
    shape = shapes[scales] if scales in shapes else (batch, heads, -(-tokens // scales))
    largest = x.nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 1
    spread = 8 ** torch.rand(shape, generator=torch.Generator().manual_seed(seed))
    scale = (spread * max(largest, 1) / 448).to(x.device)
    if scales not in shapes:
        each = scale.repeat_interleave(scales, -1)[..., :tokens].mT
    elif scales == "sequence" and sequences:
        each = scale[sequence_of_tokens(x, offsets)]
    else:
        each = scale if scale.numel() else scale.new_ones(())
    data = (x.float() / each[..., None]).to(FP8)
    block = None if scales in shapes else scales
    return cattn.Quantized(data, scale, block, dtype=x.dtype), data.double() * each[..., None]


def narrow_inputs(case, scales, inputs=None):
    """q, k and v as Quantized, and then in fp64. `scales` is one of SCALES, or three."""
    scales = scales if isinstance(scales, tuple) else (scales,) * 3
    offsets = (case.q_offsets, case.k_offsets, case.k_offsets)
    return zip(*map(narrowed, inputs or case.inputs(), scales, offsets, range(3)), strict=True)


def without_batch(x):
    return x._replace(data=x.data[0], scale=x.scale if x.block is None else x.scale[0])


def run(case, quantized, allocations=None):
    options = case.options() | {"out_dtype": case.out_dtype, "return_lse": True}
    with naming(case), allocations or guarded_allocations(case.device):
        if not case.packed:
            return cattn.attention(*quantized, **options)
        out, lse = cattn.packed_attention(*map(without_batch, quantized), **options)
        return out[None], lse[None]


def judge(case, exact_inputs, results):
    return check(case, exact_inputs, results, dequantized=True)


def check_fp8(case, scales=1, inputs=None):
    quantized, exact = narrow_inputs(case, scales, inputs)
    return judge(case, exact, run(case, quantized))


class ServedInFp8(Served):
    """With FP8 queries too, whose unused tokens and their scales are NaN."""

    def __init__(self, step, scales=1):
        super().__init__(step.but(cache_dtype=FP8, scales=step.scales or "sequence", poison=True))
        q, offsets = self.arguments["q"], self.arguments.get("q_offsets")
        if offsets is None:
            quantized, exact = narrowed(q, scales)
        else:
            quantized, exact = narrowed(q[None], scales, offsets.tolist())
            quantized, exact = without_batch(quantized), exact[0]
        if scales == 1:
            quantized.scale.mT[q[..., 0].isnan()] = torch.nan
        self.arguments["q"], self.q = quantized, exact[self.q_places]


MIXED = BATCHES["mixed"]
STEPS = {
    "pages of 16": MIXED,
    "pages of 64": MIXED | {"page": 64, "layout": "heads_first", "form": "padded"},
    "pages of 8": BATCHES["prefill"] | {"page": 8, "causal": False, "sinks": True},
    "contiguous": MIXED | {"page": None, "k_starts": left_padding(MIXED["keys"])},
    "freed pages": MIXED | {"window": (70, 0), "scales": "head"},
    "many tiles": {"queries": (1, 40) * 20, "keys": (33, 50) * 20, "form": "left padded"},
    "scales by token": MIXED | {"scales": 1, "window": (70, 0)},
    "scales by page": BATCHES["prefill"] | {"scales": "page", "page": 8},
    "scales in blocks": MIXED | {"scales": 32, "page": None, "k_starts": left_padding(range(7))},
    "long rows": {"queries": (130,), "keys": (1500,), "out_dtype": torch.float32},
}
WIDENED_STEPS = {
    "decode": BATCHES["decode"],
    "pages of 3": MIXED | {"page": 3},
    "scales in blocks of odd pages": MIXED | {"page": 3, "scales": 2},
    "tree": BATCHES["drafts"] | {"tree": 8},
    "modifiers": MIXED | {"softcap": 5.0, "alibi": "head"},
}


def step_of(name, device, dtype, **fields):
    return Step(device, dtype, **(STEPS | WIDENED_STEPS)[name] | fields)


def with_their_problems(kernels):
    dense, paged = ([x for x in kernels if x.takes_only_caches == which] for which in (False, True))
    return with_problems(dense, PROBLEMS) + with_problems(paged, [*STEPS])


def check_kernel(kernel, problem, device):
    """Of one that is being forced."""
    case = kernel.case.but(device=device)
    if kernel.takes_only_caches:
        ServedInFp8(step_of(problem, device, case.dtype, dim=case.dim)).check()
    else:
        case = busy_case(problem, case, *kernel.tile)
        scales = SCALES[PROBLEMS.index(problem) % len(SCALES)]
        check_fp8(case.but(dim=case.dim // 16 * 16), scales)


def check_padding_has_no_effect(device, dtype):
    """Both the data and the scales of unused tokens are NaN."""
    for fields in (KINDS["padded"], packing([70, 0, 200], lead=5, tail=40)):
        case = Case(device, dtype, **fields)
        quantized, exact = narrow_inputs(case, 1)
        wanted = judge(case, exact, run(case, quantized))
        tile = tile_of(case, *exact)
        for x, side in zip(quantized, (tile.queries, tile.keys, tile.keys), strict=True):
            is_unused = torch.ones(x.shape[:2], dtype=torch.bool, device=device)
            is_unused[side.places] = False
            x.data.view(torch.uint8)[is_unused] = 0x7F
            x.scale.mT[is_unused] = torch.nan
        assert all(map(torch.equal, run(case, quantized), wanted))


def check_unused_scales_of_one_block(device):
    """A tensor that fits in one block has a scale for each sequence. Sequence 1 has no keys."""
    case = Case(device, torch.bfloat16, 3, 20, 30, q_lengths=(0, 20, 9), k_lengths=(30, 0, 30))
    (q, k, v), exact = narrow_inputs(case, 32)
    q.scale[0] = k.scale[1] = v.scale[1] = torch.nan
    q.scale[2, 0] = exact[0][2, :, 0] = k.scale[2, 1] = exact[1][2, :, 1] = 0
    judge(case, exact, run(case, (q, k, v)))


def check_long_row(device, kind, keys=2**17, queries=4):
    """A needle has half of a row's weight. A sink has as much, at key 0, with a value of 0, so the
    output is all in what the other keys add. Those share an offset, which a coarse sum would lose.
    """
    case = Case(device, torch.bfloat16, 1, queries, keys, 1, 1, dim=128, values=kind)
    q, k, v = case.but(dtype=torch.float32, values="normal").inputs()
    q[..., 0], k[..., 0] = case.dim**0.5, 0
    place = 0 if kind == "sink" else keys // 3
    k[:, place], v[:, place] = 0, -1 if kind == "sink" else 4 * v[:, place]
    k[:, place, :, 0] = torch.tensor(keys).log() + 0.5
    inputs = [x.bfloat16() for x in (q, k, v + 1)]
    check_fp8(case, 1, inputs)
    out, _ = run(case, cattn.quantize(*inputs, rotate=True))
    assert relative_l2(out, Reference(case, *inputs).out) < 2**-4  # the most that FP8 rounds by
