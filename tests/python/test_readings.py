"""A call that can be read two ways is refused, and each way out gives its reading."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_map_only

import cattn
import cattn.ops

pytestmark = pytest.mark.usefixtures("fresh_compiler")

TOKENS, HEADS = 16, 2
LENGTHS, FULL = [16, 10], [16, 16]
INDEX = torch.arange(TOKENS)
TREE = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]]).bool()


def draw(*leading):
    torch.manual_seed(0)
    return torch.randn(3, *leading, HEADS, 8).unbind()


def by_pytorch(q, k, v, mask):
    """Of one sequence."""
    return scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), mask).transpose(
        0, 1
    )


def expect_refusal(message, q, k, v, *offsets, **options):
    """By each public call that takes such a problem, with each kind of array."""
    attend = cattn.packed_attention if offsets else cattn.attention
    out, lse = attend(q, k, v, *offsets, return_lse=True, _literal=True, **options)
    arrays = tree_map_only(torch.Tensor, torch.Tensor.numpy, ((q, k, v), options))
    for call in [
        lambda: attend(q, k, v, *offsets, **options),
        lambda: attend(*arrays[0], *offsets, **arrays[1]),
        lambda: attend(*cattn.quantize(q, k, v), *offsets, **options),
        lambda: torch.compile(attend, backend="eager")(q, k, v, *offsets, **options),
        lambda: cattn.plan(q, k, v, *offsets, **options),
        lambda: cattn.attention_backward(out, q, k, v, out, lse, *offsets, **options),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


RULES = [{"causal": True}, {"window": (3, None)}, {"chunk": 4}, {"alibi": torch.ones(HEADS)}]


@pytest.mark.parametrize("rule", RULES, ids=lambda x: next(iter(x)))
@pytest.mark.parametrize("side", ["q_lengths", "k_lengths"])
def test_lengths_of_one_side_are_refused(side, rule):
    message = f"^{side} is given without .* two ways. If .* query_position=0. If .* full length$"
    expect_refusal(message, *draw(2, TOKENS), **{side: LENGTHS}, **rule)


def test_the_readings_of_lengths():
    q, k, v = draw(2, TOKENS)
    expect_refusal("two ways", *draw(2 * TOKENS), [0, 16, 32], k_lengths=LENGTHS, causal=True)

    def second(**options):
        return cattn.attention(q, k, v, causal=True, q_lengths=LENGTHS, **options)[1, :10]

    for shift, readings in [
        (0, [{"k_lengths": LENGTHS}, {"query_position": 0}]),
        (6, [{"k_lengths": FULL}, {"_literal": True}]),
    ]:
        wanted = by_pytorch(q[1, :10], k[1], v[1], INDEX[:10, None] + shift >= INDEX)
        for options in readings:
            torch.testing.assert_close(second(**options), wanted)
    kept = cattn.ops.attention(q, k, v, q_lengths=torch.tensor(LENGTHS), causal=True)[0]
    torch.testing.assert_close(kept[1, :10], wanted)


@pytest.mark.parametrize("side", ["q_starts", "k_starts"])
def test_starts_of_one_side_beside_a_position_are_refused(side):
    message = f"^{side} is given without .* two ways. If .* both .* If .* with zeros$"
    expect_refusal(message, *draw(2, TOKENS), **{side: [0, 3]}, causal=True, query_position=0)


def test_the_readings_of_one_sides_starts():
    (q, k, v), given = draw(1, TOKENS), {"k_starts": [3], "causal": True}
    for shift, options in [
        (0, {}),
        (0, {"q_starts": [3], "query_position": 0}),
        (3, {"q_starts": [0], "query_position": 0}),
    ]:
        wanted = by_pytorch(q[0, 3:], k[0, 3:], v[0, 3:], INDEX[3:, None] + shift >= INDEX[3:])
        torch.testing.assert_close(cattn.attention(q, k, v, **given, **options)[0, 3:], wanted)


def test_lengths_with_one_reading_are_taken():
    q, k, v = draw(2, TOKENS)
    plain = by_pytorch(q[1], k[1, :10], v[1, :10], None)
    for options in ({}, {"causal": False}, {"window": (None, None)}):
        torch.testing.assert_close(cattn.attention(q, k, v, k_lengths=LENGTHS, **options)[1], plain)
    decoded = cattn.attention(q[:, :1], k, v, k_lengths=LENGTHS, causal=True)
    torch.testing.assert_close(decoded[1], plain[:1])


@pytest.mark.parametrize("name", ["mask", "bias", "block_mask"])
@pytest.mark.parametrize(("starts", "shape"), [("q_starts", (TOKENS, 1)), ("k_starts", (TOKENS,))])
def test_starts_beside_a_mask_that_varies_along_them(starts, shape, name):
    def given(x):
        return {name: {"mask": x > 0, "bias": x, "block_mask": cattn.BlockMask(x > 0, 1)}[name]}

    inputs, message = draw(2, TOKENS), f"^{starts} is given, and {name} .* in the mask. .* pack"
    expect_refusal(message, *inputs, **{starts: [0, 3]}, **given(torch.ones(shape)))
    other_side = "k_starts" if starts == "q_starts" else "q_starts"
    got = cattn.attention(*inputs, **{other_side: [0, 3]}, **given(torch.ones(shape)))
    torch.testing.assert_close(got, cattn.attention(*inputs, **{other_side: [0, 3]}))


def test_the_readings_of_starts():
    (q, k, v), bias = draw(1, TOKENS), torch.randn(TOKENS, TOKENS)
    as_the_tensor = cattn.attention(q, k, v, bias=bias, mask=INDEX >= 3)
    torch.testing.assert_close(as_the_tensor[0], by_pytorch(q[0], k[0, 3:], v[0, 3:], bias[:, 3:]))
    wanted = by_pytorch(q[0], k[0, 3:], v[0, 3:], bias[:, :-3])
    packed = cattn.packed_attention(q[0], k[0, 3:], v[0, 3:], [0, 16], [0, 13], bias=bias)
    literal = cattn.attention(q, k, v, bias=bias, k_starts=[3], _literal=True)[0]
    torch.testing.assert_close([packed, literal], [wanted] * 2)
    expanded = bias[:, :1].expand(-1, TOKENS)  # which does not vary
    torch.testing.assert_close(
        cattn.attention(q, k, v, bias=expanded, k_starts=[3])[0],
        by_pytorch(q[0], k[0, 3:], v[0, 3:], None),
    )


@pytest.mark.parametrize(
    "options",
    [
        {"block_mask": cattn.BlockMask(torch.eye(4).bool(), 4)},
        {"block_mask": cattn.BlockMask(torch.eye(3).bool(), 6)},
        {"mask": torch.ones(20, 20).bool()},
        {"bias": torch.ones(HEADS, 1, 32)},
    ],
    ids=["blocks", "cut blocks", "oversized mask", "oversized bias"],
)
def test_a_mask_over_a_whole_packed_batch_is_refused(options):
    message = "spans all the packed tokens, .* two ways. If .* batch of 1. If .* expand it"
    expect_refusal(message, *draw(TOKENS), [0, 6, 16], **options)


def test_so_is_one_over_all_but_the_unused_tokens():
    inputs, mask = draw(TOKENS), torch.ones(12, 12).bool()
    expect_refusal(r"spans all the packed tokens, \[12, 12\]", *inputs, [0, 5, 12], mask=mask)
    alone = cattn.packed_attention(*inputs, [0, 12, 12], mask=mask)
    torch.testing.assert_close(alone, cattn.packed_attention(*inputs, [0, 12]))


def test_the_operator_refuses_only_a_mask_of_just_all_the_tokens():
    inputs, mask = draw(TOKENS), torch.rand(20, 20) < 0.8
    offsets = torch.tensor([0, 6, 16])
    with pytest.raises(ValueError, match="spans all the packed tokens"):
        cattn.ops.attention(*inputs, q_offsets=offsets, mask=mask[:16, :16])
    out, _ = cattn.ops.attention(*inputs, q_offsets=offsets, mask=mask)
    assert torch.equal(out, cattn.packed_attention(*inputs, offsets, mask=mask[:10, :10]))


def test_a_corner_that_all_sequences_share():
    (q, k, v), blocks = draw(TOKENS), torch.eye(4).bool()
    wanted = by_pytorch(q[6:], k[6:], v[6:], INDEX[:10, None] // 4 == INDEX[:10] // 4)
    for shared in (blocks[:3, :3], blocks.expand(2, 1, 4, 4)):
        got = cattn.packed_attention(q, k, v, [0, 6, 16], block_mask=cattn.BlockMask(shared, 4))
        torch.testing.assert_close(got[6:], wanted)


def test_one_tree_for_a_mixed_batch():
    """The first sequence has three drafts, and the second is a prompt of two tokens."""
    q, k_cache, v_cache = draw(2, TOKENS)
    two_roots, q = torch.eye(3).bool(), q[0, :5]

    def attend(offsets, tree):
        return cattn.cache_attention(q, k_cache, v_cache, [9, 2], q_offsets=offsets, tree_mask=tree)

    for offsets in ([0, 3, 5], torch.tensor([0, 3, 5])):
        for tree in (two_roots, two_roots[None]):
            with pytest.raises(ValueError, match=r"two ways. If .* expand .* lower-triangular"):
                attend(offsets, tree)
    lower = torch.ones(3, 3).bool().tril()
    for trees in (torch.stack([two_roots, lower]), two_roots.expand(2, 3, 3)):
        wanted = by_pytorch(q[3:], k_cache[1, :2], v_cache[1, :2], trees[1, :2, :2])
        torch.testing.assert_close(attend([0, 3, 5], trees)[3:], wanted)
    even = attend([0, 2, 4], two_roots)
    torch.testing.assert_close(even, attend([0, 2, 4], two_roots.expand(2, 3, 3)))


def test_a_tree_that_no_sequence_would_get():
    q, k_cache, v_cache = draw(2, TOKENS)
    with pytest.raises(ValueError, match=r"3 drafts, .* 4 queries, .* leave it out. .* \[4, 4\]"):
        cattn.cache_attention(q[:, :4], k_cache, v_cache, 9, tree_mask=TREE)
    with pytest.raises(ValueError, match=r"3 drafts, .* 4 queries"):
        cattn.cache_attention(q[0, :8], k_cache, v_cache, 9, q_offsets=[0, 4, 8], tree_mask=TREE)


def test_the_readings_of_a_window_over_drafts():
    """Five keys come before the drafts."""
    q, k, v = draw(1, 8)
    window = {"window": (3, 0)}

    def attend(**options):
        return cattn.cache_attention(q[:, 5:], k, v, 8, **options)

    depths, path = torch.tensor([0, 1, 2, 3, 4, 5, 6, 6]), [0, 1, 2, 3, 4, 5, 7]
    decoded = cattn.cache_attention(q[:, 7:], k[:, path], v[:, path], 7, **window)
    by_depth = attend(tree_mask=TREE, mask=depths[5:, None] - depths <= 3)
    torch.testing.assert_close(by_depth[:, 2:], decoded)
    by_index = attend(mask=torch.nn.functional.pad(TREE, (5, 0), value=True), **window)
    torch.testing.assert_close(by_index, attend(tree_mask=TREE, **window))


def test_a_draft_is_turned_by_the_position_that_is_stated():
    """The root's second child stands where it would have been decoded."""
    q, k, v = draw(1, 3)
    angles = torch.outer(torch.arange(20.0), torch.rand(4))
    rotary, past = cattn.Rotary(angles.cos(), angles.sin()), draw(1, TOKENS)[1:]

    def step(tokens, **options):
        new = {"k": k[:, tokens], "v": v[:, tokens], "rotary": rotary}
        caches = [x.clone() for x in past]
        return cattn.cache_attention(q[:, tokens], *caches, 5 + len(tokens), **new, **options)

    with pytest.raises(ValueError, match=r"without positions, .* depth .* index among the keys"):
        step([0, 1, 2], tree_mask=TREE)
    drafted = step([0, 1, 2], tree_mask=TREE, positions=[[5, 6, 6]])
    torch.testing.assert_close(drafted[:, 2], step([0, 2])[:, 1])
