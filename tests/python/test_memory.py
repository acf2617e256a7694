"""What a call writes and what it needs: outputs, guard bands, overlap and workspace."""

import pytest
import torch

from harness.accuracy import check, expect_none, expect_same_bits, is_stray_nan, naming
from harness.c_call import Call, Refused, reverse
from harness.cases import GARBAGE, KINDS, SOUND, Case, garbage_case, packing
from harness.layouts import LAYOUTS, lay_out


@pytest.mark.parametrize(
    "out_dtype", [pytest.param(None, marks=pytest.mark.quick), torch.float32], ids=str
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_output_is_written_and_nothing_beside_it(target, layout, out_dtype):
    for fields in [*KINDS.values(), {"keys": 0}, {"dim": 7, "queries": 1}, packing([], tail=9)]:
        case = Case(*target, out_dtype=out_dtype, **fields)
        inputs = [lay_out(x, LAYOUTS[layout]) for x in case.inputs()]
        with naming(case):
            expect_same_bits(Call(case, inputs, LAYOUTS[layout]).results(), case.run(*inputs))


@pytest.mark.parametrize("kind", KINDS)
def test_the_lse_is_optional(target, kind):
    case = Case(*target, **KINDS[kind])
    call = Call(case, case.inputs())
    call.problem.lse = type(call.problem.lse)()
    call.provide_workspace()
    out, lse = call.results()
    with naming(case):
        expect_same_bits([out], case.run(*call.inputs))
        assert lse.isnan().all()


@pytest.mark.parametrize("axis", range(4))
def test_negative_strides(target, axis):
    case = Case(*target, causal=True)
    inputs = case.inputs()
    call = Call(case, [x.flip(axis) for x in inputs])
    for view in (call.problem.q, call.problem.k, call.problem.v, call.problem.out):
        reverse(view, axis, case.dtype.itemsize)
    call.provide_workspace()
    out, lse = call.results()
    with naming(case):
        expect_same_bits((out.flip(axis), lse), case.run(*inputs))


@pytest.mark.parametrize(
    ("output", "other"), [("out", "q"), ("out", "k"), ("out", "v"), ("lse", "k"), ("out", "lse")]
)
def test_overlap_is_refused(device, output, other):
    case = Case(device, torch.bfloat16, keys=150, kv_heads=4)
    call = Call(case, case.inputs())
    getattr(call.problem, output).data = getattr(call.problem, other).data + 16
    with pytest.raises(Refused, match=f"invalid: {output} overlaps"):
        call.run()
    call.expect_nothing_written()
    assert all(map(torch.equal, call.inputs, case.inputs()))


def test_an_output_that_overlaps_itself_is_refused(device):
    case = Case(device, torch.bfloat16)
    call = Call(case, case.inputs())
    call.problem.out.stride[0] = 0
    with pytest.raises(Refused, match="invalid: out has strides that overlap"):
        call.run()
    call.expect_nothing_written()


def test_a_small_workspace_is_refused(device):
    case = Case(device, torch.bfloat16)
    call = Call(case, [lay_out(x, LAYOUTS["every_other"]) for x in case.inputs()])
    assert call.where.workspace_bytes > 0
    call.where.workspace_bytes -= 1
    with pytest.raises(Refused, match="workspace too small"):
        call.run()
    call.expect_nothing_written()


@pytest.mark.parametrize("garbage", GARBAGE)
@pytest.mark.parametrize("name", ["q_offsets", "k_offsets", "q_lengths", "k_lengths"])
def test_bad_offsets_and_lengths_are_refused(device, name, garbage, monkeypatch):
    if device == "cuda":
        monkeypatch.setenv("CATTN_VALIDATE", "1")
    case = garbage_case(device, name, garbage)
    call = Call(case, case.inputs())
    with pytest.raises(Refused, match=rf"invalid: {name}\[\d\] is"):
        call.run()
    call.expect_nothing_written()
    with pytest.raises(ValueError, match=name):
        case.run(*call.inputs)
    check(case.but(**SOUND))


@pytest.mark.gpu
@pytest.mark.parametrize("garbage", GARBAGE)
@pytest.mark.parametrize("name", ["q_offsets", "k_offsets", "q_lengths", "k_lengths"])
def test_unchecked_garbage_stays_inside_the_tensors(name, garbage, monkeypatch):
    monkeypatch.delenv("CATTN_VALIDATE", raising=False)
    case = garbage_case("cuda", name, garbage)
    call = Call(case, [lay_out(x) for x in case.inputs()])
    call.outputs["out"].zero_()
    with naming(case):
        out, _ = call.results()
        expect_none(is_stray_nan(out), "the NaN around the inputs was read", out)
    check(case.but(**SOUND))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("step", [1, 2])
def test_workspace_is_linear(target, step, packed):
    def workspace(tokens):
        case = Case(*target, **(packing([tokens // 2] * 2) if packed else {}))
        x = torch.empty(1, tokens, 1, 64 * step, dtype=case.dtype, device=case.device)[..., ::step]
        return case.plan(x, x, x).workspace_bytes

    tokens = 2**22  # so that both lengths have the fixed room that long rows take on a GPU
    assert workspace(tokens) <= 16 * workspace(tokens // 16) + 2**20
    assert workspace(tokens) <= 4 * (tokens * 64 * 4) + 2**26  # q, k, v and out in fp32


@pytest.mark.parametrize("layout", ["dense", "heads_first", "tokens_first", "sliced"])
def test_usual_layouts_are_read_in_place(gpu_dtype, layout):
    case = Case("cuda", gpu_dtype, batch=16, queries=2000, keys=2000)  # too many tiles to split
    inputs = [lay_out(x, LAYOUTS[layout]) for x in case.inputs()]
    assert case.plan(*inputs).workspace_bytes < inputs[1].nbytes / 8
