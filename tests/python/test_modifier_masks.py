"""Tensors over the scores: their tiles, broadcast axes, layouts, summaries and sizes."""

import pytest
import torch

import cattn
from harness.accuracy import expect_same_bits
from harness.c_call import BackwardCall, Call, reverse
from harness.cases import KINDS, Case, packing
from harness.generated import BROADCASTS
from harness.layouts import LAYOUTS
from harness.modifiers import MASKS, Pattern
from harness.passes import check_passes, expect_same_passes, run_passes

HOLDERS = {
    "mask": lambda pattern: {"mask": pattern},
    "bias": lambda pattern: {"bias": pattern},
    "fp32_bias": lambda pattern: {"bias": pattern.but(fp32=True)},
    "block_mask": lambda pattern: {"block_mask": pattern.but(kind="random"), "block": (32, 64)},
}
SEVERAL_TILES = {"batch": 1, "heads": 2, "kv_heads": 1, "queries": 400, "keys": 648, "dim": 32}


def small(device, **fields):
    """In bf16, where a bias can have either of two dtypes."""
    case = Case(device, torch.bfloat16, queries=140, keys=200, dim=32, deterministic=True)
    return case.but(with_dlse=True, **fields)


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize("holder", ["mask", "bias"])
def test_kinds_of_masks(one_target, holder, kind):
    check_passes(Case(*one_target, **SEVERAL_TILES, **{holder: Pattern(kind)}))


@pytest.mark.parametrize("cell", [pytest.param(64, marks=pytest.mark.quick), 100, 192])
@pytest.mark.parametrize("kind", ["tiles", "pinholes"])
@pytest.mark.parametrize("holder", ["mask", "bias"])
def test_hidden_full_and_partial_tiles(one_target, holder, kind, cell):
    check_passes(Case(*one_target, **SEVERAL_TILES, **{holder: Pattern(kind, cell=cell)}))


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("holder", ["mask", "bias", "fp32_bias"])
def test_one_element_makes_a_tile_partial(device, holder, background):
    """Each head has one exception, at another edge of a cell, a vector or the tensor."""
    rows, columns = [0, 63, 64, 129, 139], [0, 7, 15, 31, 63, 64, 127, 191, 192, 199]
    mask = torch.full((len(rows), len(columns), 140, 200), background, device=device)
    for batch, row in enumerate(rows):
        mask[batch, range(len(columns)), row, columns] = not background
    bias = torch.where(mask, 0, -torch.inf).to(
        torch.bfloat16 if holder == "bias" else torch.float32
    )
    fields = {"mask": mask} if holder == "mask" else {"bias": bias, "with_dbias": False}
    check_passes(small(device, batch=len(rows), heads=len(columns), kv_heads=5, **fields))


@pytest.mark.parametrize("axes", BROADCASTS, ids=lambda axes: f"along_{axes or 'nothing'}")
@pytest.mark.parametrize("holder", HOLDERS)
def test_every_broadcast(device, holder, axes):
    """dbias is summed over the other axes."""
    pattern = Pattern("tiles" if holder == "mask" else "normal", axes, cell=64)
    check_passes(small(device, causal=holder == "fp32_bias", **HOLDERS[holder](pattern)))


@pytest.mark.parametrize("axes", ["qk", "hqk", "bqk", "bk", "hq", ""], ids="along_{}".format)
@pytest.mark.parametrize("kind", ["padded", "packed"])
def test_broadcasts_over_sequences_of_different_lengths(one_target, kind, axes):
    fields = {"mask": Pattern("random", axes, spare=3), "bias": Pattern("normal", axes, spare=56)}
    check_passes(Case(*one_target, dim=32, with_dlse=True, **KINDS[kind], **fields))


@pytest.mark.parametrize("axes", ["qk", "bk", "hq", ""], ids="along_{}".format)
@pytest.mark.parametrize("holder", HOLDERS)
def test_strides_of_zero(device, holder, axes):
    """An expanded bias has its whole shape, and so its gradient is not summed."""
    check_passes(small(device, **HOLDERS[holder](Pattern("tiles", axes, expanded=True, cell=64))))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("holder", HOLDERS)
def test_any_layout_gives_the_bits_of_a_contiguous_copy(device, holder, layout):
    """dbias has that layout too."""
    pattern = Pattern("tiles", cell=64)
    case = small(device, **HOLDERS[holder](pattern.but(layout=layout)))
    wanted = run_passes(case.but(**HOLDERS[holder](pattern)))
    expect_same_passes(case, run_passes(case, layout=LAYOUTS[layout]), wanted)


# A mask or a bias over so many queries and keys, for which a GPU packs heads or splits keys.
AWKWARD = {
    "unaligned fp32": (128, 256, lambda x: torch.cat([x, x[:, :1]], 1)[:, :-1]),
    "transposed": (256, 1024, lambda x: x.bfloat16().T.contiguous().T),
    "an expanded bias": (17, 2048, lambda x: x.bfloat16().expand(1, 8, -1, -1)),
    "an expanded mask": (17, 2048, lambda x: (x < 9).triu(700).expand(1, 8, -1, -1)),
}


@pytest.mark.parametrize("kind", AWKWARD)
def test_strides_change_no_choice_of_kernel(device, kind):
    queries, keys, lay_out = AWKWARD[kind]
    case = Case(device, torch.bfloat16, batch=1, queries=queries, keys=keys, heads=8, kv_heads=2)
    inputs = case.inputs()
    tensor = lay_out(torch.randn(queries, keys, generator=torch.manual_seed(0)).to(device))
    name = "mask" if tensor.dtype == torch.bool else "bias"
    found, wanted = (cattn.attention(*inputs, **{name: x}) for x in (tensor, tensor.contiguous()))
    expect_same_bits([found], [wanted])


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("name", ["mask", "bias", "block_mask"])
def test_negative_strides(device, name, axis):
    case = small(device, **HOLDERS[name](Pattern("tiles", cell=64)))
    wanted, inputs = run_passes(case), case.inputs()
    tensor = case.modifiers[name].flip(axis)
    flipped = case.but(**{name: tensor})
    calls = Call(flipped, inputs), BackwardCall(flipped, [*inputs, *wanted[0], *case.upstream()])
    if name == "bias":
        reverse(calls[1].gradients.dbias, axis, tensor.itemsize)
    for call in calls:
        reverse(getattr(call.problem, name), axis, tensor.itemsize)
        call.provide_workspace()
    results, gradients = (call.results() for call in calls)
    gradients[3:] = [x.flip(axis) for x in gradients[3:]]
    expect_same_passes(case, (results, gradients), wanted)


@pytest.mark.parametrize(
    ("queries", "keys"),
    [(1, 1), (1, 200), (200, 1), (7, 8), (63, 65), (64, 64), (65, 136), (128, 256), (129, 271)],
)
@pytest.mark.parametrize("holder", HOLDERS)
def test_lengths_around_multiples(device, holder, queries, keys):
    pattern = Pattern("random" if holder == "mask" else "normal")
    check_passes(small(device, queries=queries, keys=keys, **HOLDERS[holder](pattern)))


@pytest.mark.parametrize("name", ["mask", "block_mask"])
def test_any_byte_but_zero_is_true(device, name):
    case = small(device, **HOLDERS[name](Pattern("tiles", cell=64)))
    wanted, mask = run_passes(case), case.modifiers[name]
    mixed = torch.arange(mask.numel(), device=device).view(mask.shape) % 255 + 1
    for true in (2, 128, 255, mixed):
        other = case.but(**{name: (mask * true).to(torch.uint8).view(torch.bool)})
        expect_same_passes(other, run_passes(other), wanted)


@pytest.mark.parametrize(
    "block", [(1, 1), (16, 16), (48, 48), (64, 64), (128, 128), (32, 256), (10**9, 100)], ids=str
)
@pytest.mark.parametrize("kind", ["dense", pytest.param("packed", marks=pytest.mark.quick)])
def test_sizes_of_blocks(one_target, kind, block):
    fields = SEVERAL_TILES if kind == "dense" else packing([300, 0, 70], [270, 9, 400], lead=3)
    case = Case(*one_target, **fields, causal=kind == "packed")
    check_passes(case.but(block_mask=Pattern("random"), block=block))


@pytest.mark.parametrize("holder", ["mask", "block_mask"])
def test_a_group_of_more_heads_than_a_tile_has_rows(device, holder):
    """Runs of heads see other keys, so tiles within one query differ, and some end in the next."""
    case = Case(device, torch.bfloat16, 1, 3, 300, 602, 2, dim=16, block=(1, 1), deterministic=True)
    run = (torch.arange(602, device=device)[:, None, None] + 1) // 96
    visible = (torch.arange(300, device=device) // 64 + run) % 3 == 0
    case = case.but(**{holder: visible.expand(case.scores_shape)}, bias=Pattern())
    results, threads = check_passes(case), torch.get_num_threads()
    try:
        for count in (1, 3, 7):
            torch.set_num_threads(count)
            tensors = case.tensors()
            expect_same_passes(case, (tensors[3:5], case.backward(*tensors)), results)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("axes", ["bhqk", "qk", "bk", "hq"], ids="along_{}".format)
@pytest.mark.parametrize("kind", ["causal", "packed"])
@pytest.mark.parametrize("summarized", ["mask", "bias", "mask+bias"])
def test_a_summary_changes_no_bit(device, summarized, kind, axes):
    patterns = {"mask": Pattern("pinholes", axes, spare=70), "bias": Pattern("tiles", axes)}
    case = small(device, **KINDS[kind], **patterns)
    ready = case.but(**{x: patterns[x].but(summarized=True) for x in summarized.split("+")})
    expect_same_passes(ready, run_passes(ready), run_passes(case))


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("holder", ["mask", "bias", "block_mask"])
def test_hidden_tiles_are_not_read(one_target, holder, dim):
    """A weight of 0 would not stop a NaN. No tile is wide enough to hold one and a visible key."""
    keys = torch.arange(1280, device=one_target[0])
    visible = ((keys < 256) | (keys >= 1024)).expand(1, 1, 140, -1).contiguous()
    tensors = {
        "mask": visible,
        "bias": torch.where(visible, 0.5, -torch.inf).to(one_target[1]),
        "block_mask": visible[..., ::64, ::64],
    }
    case = Case(*one_target, batch=1, queries=140, keys=1280, heads=2, kv_heads=1, dim=dim)
    case = case.but(deterministic=True, **{holder: tensors[holder]})
    q, k, v = case.inputs()
    wanted = check_passes(case, [q, k, v])
    k[:, 512:768] = v[:, 512:768] = torch.nan
    expect_same_passes(case, run_passes(case, [q, k, v]), wanted)
