"""The stand-ins for PyTorch's flex_attention and create_block_mask."""

import inspect

import pytest
import torch

import cattn
from harness.functions import (
    check_forward,
    check_passes,
    draw,
    new_documents,
    same_document,
    table_and_documents,
    tile_of,
)

theirs = pytest.importorskip("torch.nn.attention.flex_attention")
from cattn import flex  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def through_flex(block_mask):
    """In cattn's layout."""

    def attend(q, k, v, return_lse, score_mod=None, **_):
        swapped = (x.transpose(1, 2) for x in (q, k, v))
        out, lse = cattn.flex_attention(*swapped, score_mod, block_mask, None, True, return_lse)
        return out.transpose(1, 2), lse

    return attend


def test_the_signatures_begin_like_pytorchs():
    for name in ("flex_attention", "create_block_mask"):
        ours, wanted = (inspect.signature(getattr(x, name)).parameters for x in (flex, theirs))
        pairs = zip(ours.values(), wanted.values(), strict=False)
        assert all((x.name, x.default) == (y.name, y.default) for x, y in pairs if x.kind == y.kind)
    assert len(inspect.signature(flex.flex_attention).parameters) == 10
    assert flex.and_masks is theirs.and_masks and {*flex.__all__} == {*theirs.__all__}


@pytest.mark.parametrize("module", [flex, theirs], ids=["ours", "theirs"])
def test_both_passes_under_either_block_mask(device, module):
    options, captured = table_and_documents(device)
    block_mask = module.create_block_mask(options["mask_mod"], 2, None, 300, 300, device)
    inputs = draw(device, torch.bfloat16, queries=300)
    check_passes(inputs, options, captured, through_flex(block_mask))


@pytest.mark.parametrize("is_contiguous", [False, True])
@torch.no_grad()
def test_a_program_gives_what_it_gives_on_pytorch(is_contiguous):
    q, k, v = (x.detach().transpose(1, 2) for x in draw("cpu", torch.float32, queries=70, keys=90))
    q, slopes = q.contiguous() if is_contiguous else q, torch.rand(4)

    def program(module):
        causal = module.or_masks(lambda b, h, q, k: q >= k, lambda b, h, q, k: k < 5)
        mask_mod = module.and_masks(causal, lambda b, h, q, k: q - k < 30, module.noop_mask)
        block_mask = module.create_block_mask(mask_mod, None, None, 70, 90, "cpu", BLOCK_SIZE=32)
        return module.flex_attention(
            q,
            k,
            v,
            lambda score, b, h, q, k: score + slopes[h] * (k - q),
            block_mask,
            scale=0.2,
            enable_gqa=True,
            kernel_options={"BLOCK_M": 64},
            return_aux=module.AuxRequest(lse=True),
        )

    (out, aux), (wanted, their_aux) = program(flex), program(theirs)
    torch.testing.assert_close((out, aux.lse), (wanted, their_aux.lse))
    assert out.stride() == wanted.stride() and aux.max_scores is None


def test_lists_of_blocks_count_as_in_pytorchs_kernels():
    """The function would allow some of the hidden block, and hide some of the full ones."""
    counts, partial, full = torch.tensor([[[1, 1]]]), [[0, 1, 2], [2, 0, 1]], [[1, 0, 0], [0, 2, 2]]
    partial, full = (torch.tensor([[x]]) for x in (partial, full))
    q, k, v = draw("cpu", torch.float32, queries=80, keys=60)
    kinds = torch.tensor([[1, 2, 0], [2, 0, 1]])[
        torch.arange(80)[:, None] // 40, torch.arange(60) // 20
    ]
    is_even = torch.arange(60) % 2 == 0
    for mask_mod, mask in [
        (lambda b, h, q, k: k % 2 == 0, (kinds == 2) | (kinds == 1) & is_even),
        (None, kinds > 0),
    ]:
        block_mask = theirs.BlockMask.from_kv_blocks(
            counts, partial, counts, full, (40, 20), mask_mod
        )
        check_forward(tile_of(q, k, v, {"mask": mask}), *through_flex(block_mask)(q, k, v, True))


def test_our_block_mask_has_pytorchs_lists_when_asked(monkeypatch):
    monkeypatch.setattr(flex, "_PAIRS_AT_ONCE", 50_000)
    arguments = same_document(new_documents("cpu")), 2, None, 300, 400, "cpu", 64
    ours, wanted = flex.create_block_mask(*arguments), theirs.create_block_mask(*arguments)
    assert ours.shape == wanted.shape and ours.to("cpu") is ours and "kv_indices" not in vars(ours)
    torch.testing.assert_close(ours.as_tuple()[:-1], wanted.as_tuple()[:-1])
    assert torch.equal(ours._adjust(70, 90).to_dense(), wanted._adjust(70, 90).to_dense())
    assert ours.sparsity() == wanted.sparsity() and str(ours) == str(wanted)


def test_a_slice_with_another_function_decodes_from_shared_keys():
    q, k, v = draw("cpu", torch.float32, queries=1, keys=256)
    whole = flex.create_block_mask(lambda b, h, q, k: k <= q, None, None, 256, 256, "cpu")
    row, position = whole[:, :, 1], torch.tensor(200)
    row.mask_mod, row.seq_lengths = lambda b, h, q, k: k <= q + position, (1, 256)
    results = through_flex(row)(q, k[:1], v[:1], True)
    shared = (x[:1].expand(2, -1, -1, -1) for x in (k, v))
    check_forward(tile_of(q, *shared, {"causal": True, "query_position": 200}), *results)


@pytest.mark.parametrize(
    "maker", ["ours", *(pytest.param(x, marks=pytest.mark.sweep) for x in ("theirs", "compiled"))]
)
@pytest.mark.usefixtures("fresh_compiler")
def test_a_program_that_compiles_them_still_runs(maker):
    def compiled(function):
        return torch.compile(function, fullgraph=True, backend="aot_eager")

    create = (theirs if maker == "theirs" else flex).create_block_mask
    create = compiled(create) if maker == "compiled" else create
    options, captured = table_and_documents("cpu")
    attend = through_flex(create(options["mask_mod"], 2, None, 150, 150, "cpu"))
    check_passes(draw("cpu", torch.float32), options, captured, compiled(attend))


@pytest.mark.parametrize("dynamic", [None, pytest.param(True, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("where", ["outside", pytest.param("inside", marks=pytest.mark.sweep)])
@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_calls_take_new_lengths_and_new_masks(dynamic, where):
    def create(tokens, reach):
        return flex.create_block_mask(
            lambda b, h, i, j: i - j < reach, None, None, tokens, tokens, "cpu"
        )

    def attend(q, block_mask, reach):
        return cattn.flex_attention(q, q, q, block_mask=block_mask or create(q.shape[2], reach))

    fast = torch.compile(attend, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for tokens, reach in ((40, 5), (50, 5), (150, 9)):
        q = draw("cpu", torch.float32, queries=tokens)[0].detach().transpose(1, 2)
        given = q, create(tokens, reach) if where == "outside" else None, reach
        assert torch.equal(fast(*given), attend(*given))


def test_wrong_arguments():
    q, k, _ = (x.transpose(1, 2) for x in draw("cpu", torch.float32, queries=20))
    short = flex.create_block_mask(flex.noop_mask, None, None, 10, 20, "cpu")
    for arguments, options, error, message in [
        ((q, k, k), {}, ValueError, "needs enable_gqa"),
        ((q[0], q, q), {}, ValueError, r"it must be \[batch, heads, tokens, dim\]"),
        ((q, q, q), {"block_mask": short}, ValueError, r"made for the lengths \[10, 20\]"),
        ((q, q, q), {"block_mask": q}, TypeError, "it must be PyTorch's BlockMask"),
        ((q, q, q), {"return_lse": True, "return_aux": flex.AuxRequest()}, ValueError, "both"),
    ]:
        with pytest.raises(error, match=message):
            cattn.flex_attention(*arguments, **options)
