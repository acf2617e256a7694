"""Score and mask functions under torch.compile, torch.export, checkpointing and torch.func."""

import io

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import cattn
from harness.functions import (
    HEADS,
    REACH,
    draw,
    new_documents,
    new_table,
    normal,
    relative,
    same_document,
    table_and_documents,
)

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def both_passes(attend, inputs, learned):
    out = attend(*inputs)
    return out, *torch.autograd.grad(out, [*inputs, *learned], out.detach())


def expect_same_passes(attend, other, inputs, learned=()):
    got, wanted = (both_passes(x, inputs, learned) for x in (attend, other))
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def test_compiled_passes_have_the_bits_of_eager_ones(device):
    options, learned = table_and_documents(device)

    def attend(q, k, v):
        return cattn.attention(q, k, v, deterministic=True, **options)

    backend = "aot_eager" if device == "cpu" else "inductor"
    expect_same_passes(compiled(attend, backend), attend, draw(device, torch.bfloat16), learned)


class Layer(torch.nn.Module):
    """Its functions are made inside the graph, and use each kind of thing that they can capture."""

    def __init__(self):
        super().__init__()
        self.buckets = torch.nn.Embedding(2 * REACH, HEADS)
        self.slopes = torch.nn.Parameter(normal("cpu", torch.float32, 2, HEADS))
        self.register_buffer("document", new_documents("cpu"))
        self.cap = 5.0

    def forward(self, q, k, v):
        gate, last = q[..., 0].sigmoid(), k.shape[1] - 1

        def score_mod(score, b, h, i, j):
            score = self.cap * torch.tanh(score / self.cap) * gate[b, i][h]
            score += self.buckets((i - j).clamp(-REACH, REACH - 1) + REACH)[h]
            return score - self.slopes.exp()[1, h] * abs(i - j) / last + self.slopes[:, h][0]

        def mask_mod(b, h, i, j):
            return ~(self.document[b][i] != self.document[b, j]) | (j > 3) & (j == last)

        return cattn.attention(q, k, v, score_mod=score_mod, mask_mod=mask_mod)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.sweep)])
def test_a_compiled_module(backend):
    layer, inputs = Layer(), draw("cpu", torch.float32, queries=50)
    got, wanted = (
        both_passes(x, inputs, layer.parameters()) for x in (compiled(layer, backend), layer)
    )
    torch.testing.assert_close(got, wanted)


@pytest.mark.sweep
def test_new_lengths_and_new_tables_do_not_compile_again():
    def attend(q, k, v, table, document):
        def score_mod(score, b, h, i, j):
            return score + table[h, (i - j) % table.shape[1]]

        return cattn.attention(q, k, v, score_mod=score_mod, mask_mod=same_document(document))

    fast = compiled(attend, dynamic=True)
    for tokens in (50, 70):
        table = normal("cpu", torch.float32, HEADS, tokens // 3).requires_grad_()
        given = (
            *draw("cpu", torch.float32, queries=tokens),
            table,
            new_documents("cpu", 3, tokens + 1),
        )
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert torch.equal(fast(*given), attend(*given))


def test_a_compiled_call_follows_its_closure():
    inputs, factor, table = draw("cpu", torch.float32, queries=30), 1.0, new_table("cpu")

    def score_mod(score, *indices):
        return relative(table)(score * factor, *indices)

    def attend(q, k, v):
        return cattn.attention(q, k, v, score_mod=score_mod)

    fast = compiled(attend)
    for factor in (1.0, 2.0, 3.0):
        table = new_table("cpu", seed=int(factor))
        expect_same_passes(fast, attend, inputs, [table])


def test_a_compiler_names_what_cannot_be_traced():
    q = torch.ones(1, 3, 1, 8)

    def attend(function):
        return cattn.attention(q, q, q, score_mod=function)

    with pytest.raises(Exception, match=r"(?s)score_mod uses erf.*torch\.erf\(s\)"):
        compiled(attend)(lambda s, *_: torch.erf(s))
    with pytest.raises(NotImplementedError, match="score_mod has Python control flow"):
        torch.compile(attend, backend="eager")(lambda s, *_: s if s > 0 else -s)


def test_a_function_that_breaks_the_graph_is_traced_eagerly(capsys):
    inputs, table = draw("cpu", torch.float32, queries=30), new_table("cpu")

    def score_mod(score, *indices):
        print("traced")
        return relative(table)(score - table[0, 0], *indices)

    def attend(q, k, v):
        return cattn.attention(q, k, v, score_mod=score_mod)

    expect_same_passes(torch.compile(attend, backend="eager"), attend, inputs, [table])
    assert capsys.readouterr().out.split() == ["traced"] * 2


def test_an_operator_refuses_integers_beyond_32_bits():
    q, late = torch.ones(1, 3, 1, 8), torch.full((3,), 2**40)
    with pytest.raises(ValueError, match="mask_mod's tensor 0 holds 1099511627776"):
        compiled(cattn.attention, "eager")(q, q, q, mask_mod=lambda b, h, i, j: i < late[j])


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_checkpointing(is_compiled):
    layer, inputs = Layer(), draw("cpu", torch.float32, queries=30)

    def attend(q, k, v):
        return checkpoint(layer, q, k, v, use_reentrant=False)

    expect_same_passes(compiled(attend) if is_compiled else attend, layer, inputs, [layer.slopes])


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_an_exported_program_is_saved_and_trains_at_other_lengths(strict):
    layer, file, tokens = Layer(), io.BytesIO(), {1: torch.export.Dim("tokens", min=2, max=400)}
    inputs = tuple(x.detach() for x in draw("cpu", torch.float32, queries=50))
    program = torch.export.export(layer, inputs, dynamic_shapes=[tokens] * 3, strict=strict)
    torch.export.save(program, file)
    loaded, inputs = torch.export.load(file).module(), draw("cpu", torch.float32, queries=31)
    got, wanted = (both_passes(x, inputs, [x.slopes]) for x in (loaded, layer))
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


@pytest.mark.sweep
def test_a_summary_is_made_inside_or_outside_a_compiled_graph():
    inputs, mask_mod = draw("cpu", torch.float32), same_document(new_documents("cpu"))
    outside = cattn.summarize_mask_mod(mask_mod, *inputs[:2])

    def twice(q, k, v, first, second):
        return cattn.attention(cattn.attention(q, k, v, mask_mod=first), k, v, mask_mod=second)

    def summarized(q, k, v):
        return twice(q, k, v, cattn.summarize_mask_mod(mask_mod, q, k), outside)

    expect_same_passes(compiled(summarized), lambda *x: twice(*x, mask_mod, mask_mod), inputs)


@pytest.mark.sweep
def test_summaries_of_packed_batches_of_new_sizes():
    mask_mod = same_document(new_documents("cpu"))

    def attend(q, k, v, offsets, summary):
        return cattn.packed_attention(q, k, v, offsets, mask_mod=summary)

    fast = compiled(attend)
    for offsets in map(torch.tensor, ([0, 9, 50], [0, 70, 80, 150], [0, 5, 99])):
        q, k, v = draw("cpu", torch.float32, (), int(offsets[-1]))
        summary = cattn.summarize_mask_mod(mask_mod, q, k, offsets)
        assert torch.equal(fast(q, k, v, offsets, summary), attend(q, k, v, offsets, mask_mod))


@pytest.mark.sweep
@torch.no_grad()
def test_compiled_calls_over_a_cache_and_into_an_output():
    (q, k, v), (options, _) = (
        draw("cpu", torch.float32, queries=2, keys=40),
        table_and_documents("cpu"),
    )
    lengths = torch.tensor([30, 40])

    def calls(k, v, outs):
        new = {"k": k[:, :2] + 1, "v": v[:, :2] + 1}
        cattn.attention(q, k, v, out=outs[0], **options)
        first = cattn.cache_attention(q, k, v, lengths, **options)
        second = cattn.cache_attention(q, k, v, lengths, **new, **options)
        cattn.cache_attention(q, k, v, lengths - 5, out=outs[1], **new, **options)
        return first, second, k, outs

    got, wanted = (
        x(k.clone(), v.clone(), [torch.empty_like(q) for _ in "12"])
        for x in (compiled(calls), calls)
    )
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


# ---- torch.func ----


def test_vmap_of_grad_gives_each_example_its_own_tables_gradient():
    (q, k, v), mask_mod = (
        draw("cpu", torch.float32, (3, 2), 30),
        same_document(new_documents("cpu")),
    )
    tables = torch.stack([new_table("cpu", seed) for seed in range(3)])

    def loss(table, q, k, v):
        return cattn.attention(q, k, v, score_mod=relative(table), mask_mod=mask_mod).square().sum()

    got = torch.func.vmap(torch.func.grad(loss, (0, 1)))(tables, q, k, v)
    total = sum(loss(*example) for example in zip(tables, q, k, v, strict=True))
    torch.testing.assert_close(got, torch.autograd.grad(total, [tables, q]))


def test_jvp_takes_tangents_of_the_inputs_but_not_of_captured_tensors():
    (q, k, v), table = (
        (x.detach() for x in draw("cpu", torch.float32, queries=30)),
        new_table("cpu"),
    )

    def attend(q, table=table):
        return cattn.attention(q, k, v, score_mod=relative(table))

    wanted = cattn.attention_jvp(q, k, v, tq=q.flip(0), score_mod=relative(table))
    torch.testing.assert_close(torch.func.jvp(attend, (q,), (q.flip(0),)), wanted)
    with pytest.raises(NotImplementedError, match="score_mod's tensor 0 has a tangent"):
        torch.func.jvp(attend, (q, table), (q, table))


def test_batched_gradients_and_those_beside_a_tangent():
    (q, k, v), table = draw("cpu", torch.float32, (1,), 3, dim=2), new_table("cpu")

    def attend(table):
        return cattn.attention(q, k, v, score_mod=relative(table))

    wanted = torch.autograd.functional.jacobian(attend, table)
    torch.testing.assert_close(torch.func.jacrev(attend)(table), wanted)
    batched = torch.autograd.functional.jacobian(attend, table, vectorize=True)
    torch.testing.assert_close(batched, wanted)
    out, _ = cattn.attention_jvp(q, k, v, tq=q.detach(), score_mod=relative(table))
    torch.testing.assert_close(torch.autograd.grad(out.sum(), table)[0], wanted.sum((0, 1, 2, 3)))


def test_vmap_over_a_masks_tensor_alone():
    (q, k, v), documents = draw("cpu", torch.float32, (1,), 50), new_documents("cpu")[:, None]

    def attend(document):
        return cattn.attention(q, k, v, mask_mod=same_document(document))

    assert torch.equal(torch.func.vmap(attend)(documents), torch.stack([*map(attend, documents)]))
