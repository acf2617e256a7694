"""What modifiers need and may touch, and masks past 32 bits."""

import pytest
import torch

from harness.accuracy import check, check_gradients, expect_none, is_stray_nan, naming
from harness.c_call import BackwardCall, Call, Refused
from harness.cases import MANY, Case, packing
from harness.huge import FAR, far_strides, normal_on_gpu, reserve
from harness.layouts import lay_out
from harness.modifiers import TOGETHER, Pattern
from harness.passes import check_passes, expect_same_passes, run_passes


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("axes", ["k", "bk", "hq"], ids="along_{}".format)
@pytest.mark.parametrize("expanded", [False, True], ids=["size_1", "stride_0"])
def test_workspace_is_linear(one_target, expanded, axes, backward):
    """A byte for each tile of the scores would be 2^33 here."""

    def workspace(tokens):
        case = Case(*one_target, queries=tokens, keys=tokens, heads=2, kv_heads=2, dim=8)
        shape = [
            size if axis in axes else 1
            for axis, size in zip("bhqk", case.scores_shape, strict=True)
        ]
        options = {"dtype": case.dtype, "device": case.device}
        mask = torch.empty(shape, dtype=torch.bool, device=case.device)
        mask = mask.expand(case.scores_shape) if expanded else mask
        case = case.but(mask=mask, bias=torch.empty(shape, **options), sinks=Pattern(), dropout=0.1)
        x = torch.empty(case.out_shape, **options)
        return case.plan(x, x, x, backward).workspace_bytes

    tokens = 2**22
    assert workspace(tokens) <= 16 * workspace(tokens // 16) + 2**20
    assert workspace(tokens) <= 8 * (4 * tokens * 64 * 4) + 2**26  # eight fp32 tensors, 64 wide


@pytest.mark.parametrize("axes", ["qk", "hqk", "bqk"], ids="along_{}".format)
def test_dbias_is_summed_without_storing_the_scores(one_target, axes):
    case = Case(*one_target, batch=16, queries=2048, keys=2048, heads=16, kv_heads=16, dim=8)
    shape = [
        size if axis in axes else 1 for axis, size in zip("bhqk", case.scores_shape, strict=True)
    ]
    bias, x = (
        torch.empty(size, dtype=case.dtype, device=case.device) for size in (shape, case.out_shape)
    )
    plans = [case.but(bias=bias, with_dbias=wanted).plan(x, x, x, True) for wanted in (False, True)]
    assert plans[1].workspace_bytes - plans[0].workspace_bytes <= 4 * bias.numel() + 2**20


def too_short(device, name, axis):
    """A case whose longest sequence has 200 tokens, and the same with a tensor that holds 128."""
    case = Case(device, torch.bfloat16, **packing([100, 200, 30], tail=9))
    case = case.but(**{name: Pattern("normal" if name == "bias" else "random")})
    tensor = case.modifiers[name].narrow(axis, 0, 2 if name == "block_mask" else 128)
    return case, case.but(**{name: lay_out(tensor)})


@pytest.mark.parametrize("axis", [2, 3], ids=["queries", "keys"])
@pytest.mark.parametrize("name", ["mask", "bias", "block_mask"])
def test_a_sequence_longer_than_the_mask_is_refused(device, name, axis, monkeypatch):
    monkeypatch.setenv("CATTN_VALIDATE", "1")
    sound, case = too_short(device, name, axis)
    inputs = case.inputs()
    tensors = [*inputs, *Call(sound, inputs).results(), *case.upstream()]
    for call in (Call(case, inputs), BackwardCall(case, tensors)):
        with pytest.raises(Refused, match=f"invalid: {'qk'[axis - 2]}_offsets .* 200; .* most 128"):
            call.run()
        call.expect_nothing_written()
    check_passes(case.but(q_lengths=[100, 128, 30], k_lengths=[100, 128, 30]))


@pytest.mark.gpu
@pytest.mark.parametrize("axis", [2, 3], ids=["queries", "keys"])
@pytest.mark.parametrize("name", ["mask", "bias", "block_mask"])
def test_an_unchecked_sequence_longer_than_the_mask_stays_inside_it(name, axis, monkeypatch):
    monkeypatch.delenv("CATTN_VALIDATE", raising=False)
    sound, case = too_short("cuda", name, axis)
    inputs = case.inputs()
    tensors = [*inputs, *Call(sound, inputs).results(), *case.upstream()]
    for call in (Call(case, inputs), BackwardCall(case, tensors)):
        for view in (call.workspace, *call.outputs.values()):
            view.zero_()
        with naming(case):
            for label, got in zip(call.outputs, call.results(), strict=True):
                expect_none(is_stray_nan(got), f"the NaN around the {name} reached {label}", got)
            assert next(iter(call.results())).isnan().any()


@pytest.mark.parametrize(
    ("output", "other"), [("dbias", "bias"), ("dq", "mask"), ("dk", "dbias"), ("dsinks", "sinks")]
)
def test_overlap_is_refused(device, output, other):
    case = Case(device, torch.bfloat16, **TOGETHER)
    inputs = case.inputs()
    call = BackwardCall(case, [*inputs, *Call(case, inputs).results(), *case.upstream()])
    holder = call.gradients if other.startswith("d") else call.problem
    getattr(call.gradients, output).data = getattr(holder, other).data
    with pytest.raises(Refused, match=f"invalid: ({output}|{other}) overlaps"):
        call.run()
    call.expect_nothing_written()


@pytest.mark.parametrize("what", MANY)
def test_counts_above_65535(device, what):
    case = Case(device, torch.bfloat16, queries=2, keys=3, dim=8, **TOGETHER).but(**MANY[what])
    masks = {name: Pattern("random", "bhqk") for name in ("mask", "block_mask")}
    check_passes(case.but(**masks, block=(1, 2), bias=Pattern(axes="bhqk"), alibi=Pattern()))


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.alone
@pytest.mark.parametrize("name", ["mask", "bias", "block_mask"])
def test_strides_that_reach_past_32_bits(device, name, axis):
    case = Case(device, torch.bfloat16, 2, 40, 40, 2, 2, dim=16, block=(4, 4), deterministic=True)
    case = case.but(**{name: Pattern("normal" if name == "bias" else "random")})
    near = case.modifiers[name]
    memory = reserve(FAR, device).view(near.dtype)
    far = memory.as_strided(near.shape, far_strides(near, axis)).copy_(near)
    expect_same_passes(case, run_passes(case.but(**{name: far})), check_passes(case))


def check_part(case, tensors, gradients, rows, keys, **modifiers):
    """Of a batch of 1, for queries that see only those keys, which no other query sees."""
    part = case.but(queries=rows.stop - rows.start, keys=keys.stop - keys.start, **modifiers)
    q, k, v, out, lse, dout, _ = tensors
    tensors = [
        q[:, rows],
        k[:, keys],
        v[:, keys],
        out[:, rows],
        lse[..., rows],
        dout[:, rows],
        None,
    ]
    with naming(f"queries {rows} and keys {keys}"):
        check(part, tensors[:3], tensors[3:5])
        dq, dk, dv, *dbias = gradients
        mine = [dq[:, rows], dk[:, keys], dv[:, keys], *(x[..., rows, keys] for x in dbias)]
        check_gradients(part, tensors, mine)


def run_on_normal_numbers(case):
    q, k, v, dout = (normal_on_gpu(torch.Size(case.out_shape), seed) for seed in range(4))
    with naming(case):
        tensors = [q, k, v, *case.run(q, k, v), dout, None]
        return tensors, case.backward(*tensors)


@pytest.mark.gpu
def test_a_block_mask_over_a_million_tokens():
    """Groups of four blocks of queries see some blocks of a group of keys, from last to first."""
    tokens, group = 2**20, torch.arange(2**13, device="cuda") // 4
    blocks = (group[:, None] == group.flip(0)) & (normal_on_gpu(torch.Size([2**13] * 2), 9) < 0.5)
    case = Case("cuda", torch.bfloat16, 1, tokens, tokens, 1, 1, block=(128, 128))
    case = case.but(block_mask=blocks[None, None])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tensors, gradients = run_on_normal_numbers(case)
    assert torch.cuda.max_memory_allocated() - before < 12 * tensors[0].nbytes
    for first in (0, 1367 * 512, tokens - 512):
        rows, keys = slice(first, first + 512), slice(tokens - first - 512, tokens - first)
        own = blocks[None, None, first // 128 :, keys.start // 128 :][..., :4, :4]
        check_part(case, tensors, gradients, rows, keys, block_mask=own)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mask", "bias"])
@pytest.mark.alone
def test_more_than_2_to_the_31_elements(name):
    """Documents of 256 tokens, each with a pattern of its own."""
    documents = 260
    tokens = 256 * documents
    assert tokens**2 > 2**32
    case = Case("cuda", torch.bfloat16, 1, tokens, tokens, 1, 1)
    patterns = Case("cuda", torch.bfloat16, documents, 256, 256, 1, 1, **{name: Pattern("tiles")})
    patterns = patterns.modifiers[name]
    whole = patterns.new_full((1, 1, tokens, tokens), False if name == "mask" else -torch.inf)
    diagonal = whole.view(documents, 256, documents, 256).diagonal(dim1=0, dim2=2)
    diagonal.copy_(patterns[:, 0].permute(1, 2, 0))
    tensors, gradients = run_on_normal_numbers(case.but(**{name: whole}))
    for document in (0, 2**31 // tokens // 256, 2**32 // tokens // 256, documents - 1):
        rows = slice(256 * document, 256 * document + 256)
        check_part(case, tensors, gradients, rows, rows, **{name: patterns[document, None]})
    for dbias in gradients[3:]:
        dbias.view(documents, 256, documents, 256).diagonal(dim1=0, dim2=2).zero_()
        assert not dbias.any(), "dbias is not 0 between documents"
