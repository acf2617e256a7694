"""Score and mask functions in every pass, beside the other options, by the accuracy rule."""

import math

import pytest
import torch

import cattn
from harness.accuracy import expect_within
from harness.functions import (
    DIM,
    HEADS,
    KV_HEADS,
    check_forward,
    check_gradients,
    check_passes,
    draw,
    new_documents,
    new_table,
    normal,
    relative,
    same_document,
    table_and_documents,
    tile_of,
)
from oracle.rule import bounded_ratios, ratios
from oracle.statistics import Statistics
from oracle.tangents import Tangents


@pytest.fixture
def usual(device):
    """Each device with the dtype that it is mostly used in."""
    return device, torch.float32 if device == "cpu" else torch.bfloat16


def test_a_learned_table_and_documents(target):
    check_passes(draw(*target, queries=300), *table_and_documents(target[0]))


@pytest.mark.parametrize("dim", [24, 128, 256])
def test_other_head_dimensions(usual, dim):
    check_passes(draw(*usual, dim=dim), *table_and_documents(usual[0]))


@pytest.mark.parametrize(("queries", "keys"), [(1, 333), (40, 40), (200, 70)])
def test_other_lengths(usual, queries, keys):
    check_passes(draw(*usual, queries=queries, keys=keys), *table_and_documents(usual[0]))


def further_options(device):
    def learned(*shape):
        return normal(device, torch.float32, *shape).requires_grad_()

    return {
        "window": {"causal": True, "window": (50, None)},
        "position": {"causal": True, "query_position": 30, "chunk": 90},
        "lengths": {"q_lengths": [150, 17], "k_lengths": [99, 150]},
        "starts": {"q_starts": [0, 17], "k_starts": [31, 17]},
        "masks": {
            "mask": normal(device, torch.float32, 150, 150) > -1,
            "block_mask": cattn.BlockMask(normal(device, torch.float32, 3, 3) > -1, 64),
        },
        "addends": {"softcap": 3.0, "alibi": learned(HEADS).detach().abs() / 50},
        "learned": {"bias": learned(HEADS, 150, 150), "sinks": learned(HEADS)},
        "dropout": {"dropout": 0.3, "seed": (5, 6)},
    }


@pytest.mark.parametrize("name", further_options("cpu"))
def test_beside_other_options(usual, name):
    options, captured = table_and_documents(usual[0])
    check_passes(draw(*usual), options | further_options(usual[0])[name], captured)


def test_packed_sequences_count_from_their_own_starts(usual):
    options, captured = table_and_documents(usual[0])
    options |= {"q_offsets": [0, 170, 170, 260], "k_offsets": [0, 100, 130, 300]}
    check_passes(draw(*usual, (), 260, 300), options, captured)


@pytest.mark.parametrize("queries", [1, 5, 130])
@pytest.mark.parametrize("paged", [False, True], ids=["dense", "paged"])
@torch.no_grad()
def test_over_a_cache_the_query_is_its_position(usual, queries, paged):
    q, k, v = draw(*usual, queries=queries, keys=320)
    options = table_and_documents(usual[0])[0] | {"causal": True}
    if paged:
        k, v = (x.view(20, 32, KV_HEADS, DIM) for x in (k, v))
        options["page_table"] = (torch.arange(20, device=q.device) * 7 % 20).view(2, 10)
    out, lse = cattn.cache_attention(q, k, v, [200, 311], return_lse=True, **options)
    stated = options | {"k_lengths": [200, 311], "has_cache": True}
    check_forward(tile_of(q, k, v, stated), out, lse)


@torch.no_grad()
def test_in_fp8_and_in_the_invariant_mode(device):
    inputs, (options, _) = draw(device, torch.bfloat16), table_and_documents(device)
    for given, more in ((cattn.quantize(*inputs), {}), (inputs, {"invariant": True})):
        out, lse = cattn.attention(*given, return_lse=True, **options, **more)
        check_forward(tile_of(*given, options), out, lse)


def test_a_plan_takes_functions(usual):
    inputs, (options, _) = draw(*usual), table_and_documents(usual[0])
    for backward in (False, True):
        kernel = cattn.plan(*inputs, backward=backward, **options).kernel
        assert (
            kernel.endswith("_programmed") if usual[0] == "cuda" else kernel in cattn.kernels("cpu")
        )


def test_tangents(usual):
    inputs, (options, _) = draw(*usual), table_and_documents(usual[0])
    tangents = {f"t{x}": y.detach().flip(0) for x, y in zip("qkv", inputs, strict=True)}
    out, lse, tout, _ = cattn.attention_jvp(*inputs, return_lse=True, **tangents, **options)
    tile = tile_of(*inputs, options)
    check_forward(tile, out, lse)
    estimate = Tangents(tile, tangents).estimates["tout"]
    got = tile.queries.gather(tout.detach(), tile.heads)
    expect_within(
        ratios(tile.problem, "tout", estimate, got, out.dtype),
        "the error of tout",
        got,
        estimate.exact,
    )


def test_statistics(usual):
    inputs, (options, _) = draw(*usual), table_and_documents(usual[0])
    out, lse, row_max, weights = cattn.attention(
        *inputs, return_lse=True, return_row_max=True, return_weights=range(150), **options
    )
    exact = Statistics(check_forward(tile_of(*inputs, options), out, lse))
    found = bounded_ratios(exact.weights, exact.weights_bound, weights)
    expect_within(found, "the weights' error", weights, exact.weights)
    torch.testing.assert_close(row_max.double(), exact.row_max[..., 0], rtol=0, atol=1e-4)


def test_several_learned_tensors_in_a_function_that_is_not_linear(usual):
    device = usual[0]
    slopes, gates = (normal(device, torch.float32, HEADS, n).requires_grad_() for n in (15, 10))
    of_keys = normal(device, torch.bfloat16, 150, 2, HEADS).permute(1, 2, 0).requires_grad_()

    def score_mod(score, b, h, q, k):
        bent = 3 * torch.tanh(score * gates[h, q // 15])
        bent += of_keys[b][h][k] * of_keys[b, h, q].sigmoid()
        return bent - slopes[h, k // 10].exp() * (q - k).abs() / 64

    check_passes(draw(*usual), {"score_mod": score_mod}, [slopes, gates, of_keys])


def test_a_learned_scalar_and_learned_slopes(device):
    """In fp32. The 16-bit rule goes by plain's error, which in a single sum may be tiny by luck."""
    slopes, gate = (normal(device, torch.float32, *x).requires_grad_() for x in [(HEADS,), ()])

    def score_mod(score, b, h, q, k):
        return score * gate - slopes[h].exp() * (q - k).abs() / 64

    check_passes(draw(device, torch.float32), {"score_mod": score_mod}, [slopes, gate])


def test_minus_infinity_hides_and_hidden_pairs_may_be_nan(usual):
    slopes = normal(usual[0], torch.float32, HEADS).requires_grad_()

    def score_mod(score, b, h, q, k):
        decayed = score - slopes[h] * torch.log(q - k + 1) * (1 + score / 16)
        return torch.where((k % 3 == 0) | (q == 7), -math.inf, decayed)

    out, *_ = check_passes(draw(*usual), {"score_mod": score_mod, "causal": True}, [slopes])
    assert not out[:, 7].any()


def test_the_deterministic_backward_repeats_its_bits(usual):
    inputs, (options, captured) = draw(*usual, queries=400), table_and_documents(usual[0])
    first, second = (
        check_passes(inputs, options | {"deterministic": True}, captured) for _ in "12"
    )
    assert all(map(torch.equal, first, second))


def test_the_backward_pass_without_autograd(usual):
    inputs, (options, (table,)) = draw(*usual), table_and_documents(usual[0])
    out, lse = cattn.attention(*inputs, return_lse=True, out_dtype=torch.float32, **options)
    dout, dtable = torch.ones_like(inputs[0]), torch.full_like(table, math.nan)
    got = cattn.attention_backward(dout, *inputs, out, lse, dcaptured=[(table, dtable)], **options)
    tile = tile_of(*inputs, options, [table])
    check_gradients(tile, check_forward(tile, out, lse), dout, [*got, dtable])


# ---- Summaries ----


@pytest.mark.parametrize(
    "sequences",
    [{}, {"q_lengths": [300, 70], "k_lengths": [150, 300]}, {"q_offsets": [0, 40, 300]}],
    ids=["dense", "padded", "packed"],
)
def test_a_summary_gives_the_bits_of_its_function(usual, sequences):
    is_packed = "q_offsets" in sequences
    q, k, v = draw(*usual, () if is_packed else (2,), 300)
    attend = cattn.packed_attention if is_packed else cattn.attention
    options = table_and_documents(usual[0])[0] | sequences | {"deterministic": True}
    summary = cattn.summarize_mask_mod(options["mask_mod"], q, k, **sequences)
    results = []
    for mask_mod in (options["mask_mod"], summary, summary):
        out = attend(q, k, v, **options | {"mask_mod": mask_mod})
        results.append([out, *torch.autograd.grad(out, [q, k, v], out)])
    assert all(all(map(torch.equal, results[0], others)) for others in results[1:])


def test_a_summary_serves_the_axes_that_its_function_ignores(usual):
    (q, k, v), document = draw(*usual, queries=300), new_documents(usual[0])

    def mask_mod(b, h, q, k):
        return document[1, q] == document[1, k]

    summary = cattn.summarize_mask_mod(mask_mod, q[:1, :, :1], k[:1, :, :1])
    out, lse = cattn.attention(q, k, v, mask_mod=summary, return_lse=True)
    check_forward(tile_of(q, k, v, {"mask_mod": mask_mod}), out, lse)


def test_a_summary_is_refused_where_it_would_be_wrong(device):
    (q, k, v), document = draw(device, torch.bfloat16), new_documents(device)
    lengths = torch.tensor([150, 20], device=device)
    summary = cattn.summarize_mask_mod(same_document(document), q, k, k_lengths=lengths)
    for inputs, options, message in [
        ((q[:1], k[:1], v[:1]), {}, r"q has shape \[1, 150, 4, 64\]; .* for \[2, 150, 4, dim\]"),
        ((q, k[:, :99], v[:, :99]), {"k_lengths": lengths}, "the number of keys is not"),
        ((q, k, v), {"k_lengths": lengths + 0}, "k_lengths is not what mask_mod was summarised"),
        ((q, k, v), {"k_lengths": lengths, "query_position": 1}, "query_position is not"),
    ]:
        with pytest.raises(ValueError, match=message):
            cattn.attention(*inputs, mask_mod=summary, **options)
    listed = [150, 20]
    of_list = cattn.summarize_mask_mod(same_document(document), q, k, k_lengths=listed)
    listed[1] = 150
    with pytest.raises(ValueError, match="k_lengths is not"):
        cattn.attention(q, k, v, mask_mod=of_list, k_lengths=listed)
    document[0, 0] = 9
    with pytest.raises(ValueError, match="changed in place"):
        cattn.attention(q, k, v, mask_mod=summary, k_lengths=lengths)


# ---- On a GPU ----


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_contents_of_captured_tensors():
    inputs, table = draw("cuda", torch.bfloat16), new_table("cuda")
    document, dout = new_documents("cuda"), torch.ones_like(inputs[0])
    options = {"score_mod": relative(table), "mask_mod": same_document(document)}

    def step():
        out = cattn.attention(*inputs, deterministic=True, **options)
        return out.detach(), *torch.autograd.grad(out, [*inputs, table], dout)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        before = step()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    with torch.no_grad():
        table.neg_()
        document.copy_(document.flip(0))
    graph.replay()
    assert all(map(torch.equal, replayed, step())) and not torch.equal(replayed[0], before[0])


@pytest.mark.gpu
def test_a_long_sequence_takes_no_memory_for_each_pair():
    tokens, (options, (table,)) = 2**16, table_and_documents("cuda")
    q, k, v = draw("cuda", torch.bfloat16, (1,), tokens)
    options["mask_mod"] = same_document(new_documents("cuda", 1, tokens))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = cattn.attention(q, k, v, **options)
    (dtable,) = torch.autograd.grad(out, [table], out)
    assert dtable.isfinite().all() and dtable.any()
    assert torch.cuda.max_memory_allocated() - before < tokens**2 // 8
