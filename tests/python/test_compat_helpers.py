"""The stand-ins for `bert_padding` and the rotary embeddings."""

from importlib.util import find_spec

import pytest
import torch

from harness.stand_ins import (
    apply_rotary,
    bert_padding,
    expect_near,
    int32,
    rotary,
    rotary_tables,
    turned,
)


def normal(device, dtype, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).to(device, dtype)


def test_unpad_and_pad(device):
    x = normal(device, torch.float32, 3, 4, 2, 5).requires_grad_()
    mask = torch.tensor([[0, 1, 1, 0], [0, 0, 0, 0], [1, 1, 0, 1]], device=device)
    tokens, indices, cu_seqlens, longest, used = bert_padding.unpad_input(x, mask)
    assert torch.equal(tokens, x[mask.bool()]) and indices.tolist() == [1, 2, 8, 9, 11]
    assert (cu_seqlens.tolist(), used.tolist(), longest) == ([0, 2, 2, 5], [2, 0, 3], 3)
    assert (cu_seqlens.dtype, used.dtype, type(longest)) == (torch.int32, torch.int32, int)
    padded = bert_padding.pad_input(tokens, indices, 3, 4)
    assert torch.equal(padded, x * mask[..., None, None])
    assert torch.equal(torch.autograd.grad(padded, x, x.detach())[0], padded)

    unused = torch.tensor([[0, 0, 0, 1], [0, 0, 0, 0], [0, 0, 1, 0]], device=device)
    _, _, cu_seqlens, longest, used = bert_padding.unpad_input(x, mask.bool(), unused.bool())
    assert (cu_seqlens.tolist(), used.tolist(), longest) == ([0, 3, 3, 7], [2, 0, 3], 4)


def test_concatenated_sequences(device):
    x = torch.arange(12.0, device=device).view(2, 6, 1)
    lengths = torch.tensor([[2, 3, 0, 0, 0, 0], [4, 0, 0, 0, 0, 0]], device=device)
    tokens, indices, cu_seqlens, longest = bert_padding.unpad_input_for_concatenated_sequences(
        x, lengths
    )
    assert tokens.flatten().tolist() == indices.tolist() == [0, 1, 2, 3, 4, 6, 7, 8, 9]
    assert (cu_seqlens.tolist(), cu_seqlens.dtype, longest) == ([0, 2, 5, 9], torch.int32, 4)


def test_residual(device):
    x = torch.arange(3.0, device=device)[:, None].requires_grad_()
    chosen, residual = bert_padding.index_first_axis_residual(x, torch.tensor([2], device=device))
    assert chosen.tolist() == [[2]] and torch.equal(residual, x)
    assert torch.autograd.grad(chosen.sum() + residual.sum(), x)[0].tolist() == [[1], [1], [2]]


def test_rearrange(need):
    assert not hasattr(bert_padding, "repeat")
    need(find_spec("einops"), "einops")
    assert bert_padding.rearrange(torch.ones(2, 3, 4), "b s ... -> (b s) ...").shape == (6, 4)


def check_turning(x, call, exact, in_place):
    """Both take x. The first may write to it, even though it is a leaf."""
    leaf, wide = x.clone().requires_grad_(), x.double().requires_grad_()
    got, wanted, upstream = call(leaf), exact(wide), x.flip(0)
    assert got.dtype == x.dtype
    expect_near(got, wanted)
    assert torch.equal(leaf, got if in_place else x)
    expect_near(
        *torch.autograd.grad(got, leaf, upstream),
        *torch.autograd.grad(wanted, wide, upstream.double()),
    )
    plain = x.clone()
    assert (call(plain) is plain) == in_place and torch.equal(plain, leaf)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("first", [4, [0, 13]])
class TestRotary:
    @pytest.fixture(autouse=True)
    def prepare(self, one_target, first, interleaved):
        device = one_target[0]
        self.tables = rotary_tables(20, 6, *one_target)
        self.first = int32(first, device) if isinstance(first, list) else first
        self.positions = torch.arange(7, device=device) + int32(first, device).view(-1, 1)
        self.exact = lambda x, tables=self.tables: turned(x, *tables, self.positions, interleaved)

    @pytest.mark.parametrize(("dim", "in_place"), [(12, False), (16, True)])
    def test_dense(self, one_target, interleaved, dim, in_place):
        def call(x):
            return rotary.apply_rotary_emb(x, *self.tables, interleaved, in_place, self.first)

        x, (cos, sin) = normal(*one_target, 2, 7, 3, dim), self.tables
        check_turning(x, call, self.exact, in_place)
        back = apply_rotary(x, cos, sin, self.first, interleaved=interleaved, conjugate=True)
        expect_near(back, self.exact(x, (cos, -sin)))
        rows = self.positions.squeeze(0)
        expect_near(
            rotary.apply_rotary_emb_torch(x, cos[rows], sin[rows], interleaved), self.exact(x)
        )

    def test_packed(self, one_target, interleaved):
        """The last two tokens belong to no sequence."""
        offsets = int32([0, 7, 10], one_target[0])
        positions = self.positions.expand(2, 7).flatten()[:10]

        def call(x):
            return rotary.apply_rotary_emb(
                x, *self.tables, interleaved, False, self.first, offsets, 7
            )

        def exact(x):
            return torch.cat((turned(x[:10], *self.tables, positions, interleaved), x[10:]))

        check_turning(normal(*one_target, 12, 3, 16), call, exact, False)

    def test_tensors_that_hold_several(self, one_target, interleaved):
        of_keys = [x.flip(0) for x in self.tables]

        def exact_qkv(x):
            parts = (self.exact(x[:, :, 0]), self.exact(x[:, :, 1], of_keys), x[:, :, 2])
            return torch.stack(parts, 2)

        def qkv(x):
            return rotary.apply_rotary_emb_qkv_(x, *self.tables, *of_keys, interleaved, self.first)

        def grouped(x):
            return rotary.apply_rotary_emb_qkv_(
                x, *self.tables, None, None, interleaved, self.first, num_heads_q=4
            )

        def exact_grouped(x):
            return torch.cat((self.exact(x[:, :, :6]), x[:, :, 6:]), 2)

        def kv(x):
            return rotary.apply_rotary_emb_kv_(x, *self.tables, interleaved, self.first)

        def exact_kv(x):
            return torch.stack((self.exact(x[:, :, 0]), x[:, :, 1]), 2)

        check_turning(normal(*one_target, 2, 7, 3, 2, 16), qkv, exact_qkv, True)
        check_turning(normal(*one_target, 2, 7, 8, 16), grouped, exact_grouped, True)
        check_turning(normal(*one_target, 2, 7, 2, 2, 16), kv, exact_kv, True)


class Doubling(torch.autograd.Function):
    """Its result is a view, as those of many parallel linear layers are."""

    @staticmethod
    def forward(_, x):
        return (2 * x).flatten().view(x.shape)

    @staticmethod
    def backward(_, gradient):
        return 2 * gradient


def parts_in_place(split):
    def call(qkv, cos, sin):
        q, k, v = split(qkv)
        rotary.apply_rotary_emb(q, cos, sin, inplace=True)
        apply_rotary(k, cos, sin, inplace=True)
        return torch.stack((q, k, v), 2)

    return call


def whole_in_place(call):
    return lambda qkv, cos, sin: [call(qkv, cos, sin), qkv][1]


# Each turns q and k, drops what the calls return, and goes on with what it passed.
IN_PLACE = {
    "qkv": whole_in_place(rotary.apply_rotary_emb_qkv_),
    "q and kv": whole_in_place(
        lambda x, *tables: (
            rotary.apply_rotary_emb(x[:, :, 0], *tables, inplace=True),
            rotary.apply_rotary_emb_kv_(x[:, :, 1:], *tables),
        )
    ),
    "module": whole_in_place(lambda x, *_: rotary.RotaryEmbedding(8)(x)),
    "unbind": parts_in_place(lambda x: x.unbind(2)),
    "chunk": parts_in_place(lambda x: [part.squeeze(2) for part in x.chunk(3, 2)]),
    "the whole after unbind": whole_in_place(parts_in_place(lambda x: x.unbind(2))),
}


def check_going_on(device, run):
    x = normal(device, torch.float32, 2, 7, 3, 2, 8).requires_grad_()
    places = torch.arange(7, device=device)
    angles = places[:, None] / 10000 ** (places[:4] / 4)
    tables = angles.cos(), angles.sin()
    q, k, v = (2 * x.double()).unbind(2)
    wanted = torch.stack([*(turned(part, *tables, places, False) for part in (q, k)), v], 2)
    got = run(x, *tables)
    expect_near(got, wanted)
    expect_near(*[torch.autograd.grad(y.sin().sum(), x)[0] for y in (got, wanted)])


@pytest.mark.parametrize("form", IN_PLACE)
def test_the_tensor_that_was_turned_in_place_has_the_right_gradient(device, form):
    check_going_on(device, lambda x, *tables: IN_PLACE[form](2 * x, *tables))


@pytest.mark.parametrize("form", ["qkv", "module", "unbind", "chunk"])
def test_so_has_the_result_of_a_custom_function(device, form):
    check_going_on(device, lambda x, *tables: IN_PLACE[form](Doubling.apply(x), *tables))


@pytest.mark.parametrize("form", ["qkv", "q and kv"])
def test_turning_in_place_compiles_whole(form, fresh_compiler):
    def run(x, *tables):
        return IN_PLACE[form](2 * x, *tables)

    check_going_on("cpu", torch.compile(run, fullgraph=True, backend="aot_eager"))


def test_compiled_code_turns_a_leaf_in_place(fresh_compiler):
    call = torch.compile(rotary.apply_rotary_emb_qkv_, fullgraph=True, backend="aot_eager")
    check_going_on("cpu", lambda x, *tables: 2 * call(x, *tables))


@pytest.mark.parametrize("part", [lambda x: x, lambda x: 2 * x, lambda x: (2 * x).chunk(2)[0]])
def test_turning_what_an_operator_has_saved_is_an_error(part):
    x, table = part(torch.ones(2, 4, 2, 8, requires_grad=True)), torch.ones(4, 4)
    earlier = x.sin().sum()
    apply_rotary(x, table, table, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        earlier.backward()


def earlier_view_of_the_part(x, turn):
    q = (2 * x).unbind(2)[0]
    earlier = q.flatten(2)
    return turn(q), earlier


def earlier_view_of_the_whole(x, turn):
    qkv = (2 * x).flatten(2).view(x.shape)  # as the result of a linear layer is
    return turn(qkv.unbind(2)[0]), qkv


def view_between_two_turns(x, turn):
    whole = 2 * x
    q, k, _ = whole.unbind(2)
    turn(q)
    earlier = whole[:, :, 1]
    return turn(k), earlier


def earlier_view_of_a_custom_result(x, turn):
    q = Doubling.apply(x[:, :, 0])
    earlier = q.flatten(2)
    return turn(q), earlier


def the_whole_custom_result(x, turn):
    qkv = Doubling.apply(x)
    return turn(qkv.unbind(2)[1]), qkv


@pytest.mark.parametrize("uses_both", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        earlier_view_of_the_part,
        earlier_view_of_the_whole,
        view_between_two_turns,
        earlier_view_of_a_custom_result,
        the_whole_custom_result,
    ],
)
def test_a_gradient_through_a_view_from_before_the_turn_is_an_error(make, uses_both):
    """On a CPU alone, since a GPU's failed assertion ends the process's use of it."""
    x, table = torch.randn(2, 4, 3, 2, 8, requires_grad=True), torch.rand(4, 4)
    part, earlier = make(x, lambda y: apply_rotary(y, table, table, inplace=True))
    part.sin().sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="pass inplace=False"):
        (earlier.sum() + part.sum() if uses_both else earlier.sum()).backward()


@pytest.mark.parametrize("make", [lambda x: 2 * x, Doubling.apply], ids=["plain", "custom"])
def test_a_part_may_be_turned_twice_beside_earlier_views_of_the_others(make):
    x, table = torch.randn(2, 4, 3, 2, 8, requires_grad=True), torch.rand(4, 4)

    def gradient(inplace):
        q, k, v = make(x).transpose(0, 1).unbind(2)
        earlier = v.flatten(2)
        for _ in range(2):
            q, k = (apply_rotary(y, table, table, inplace=inplace) for y in (q, k))
        return torch.autograd.grad((q * k).sum() + earlier.sin().sum(), x)

    torch.testing.assert_close(gradient(True), gradient(False))


def test_rotate_half():
    x = torch.tensor([1, 2, 3, 4])
    assert rotary.rotate_half(x).tolist() == [-3, -4, 1, 2]
    assert rotary.rotate_half(x, interleaved=True).tolist() == [-2, 1, -4, 3]


@pytest.mark.parametrize("scale_base", [None, 64])
def test_rotary_module(one_target, scale_base):
    device, dtype = one_target
    module = rotary.RotaryEmbedding(8, 500, scale_base=scale_base).half()
    assert not module.state_dict()
    positions = torch.arange(60, device=device, dtype=torch.float64)[:, None]
    shares = torch.arange(4, device=device, dtype=torch.float64) / 4
    angles = positions / 500**shares
    decay = ((shares + 0.4) / 1.4) ** ((positions - 30) / scale_base) if scale_base else 1
    if scale_base:
        expect_near(module.scale.to(device), (shares + 0.4) / 1.4)
    else:
        assert module.scale is None

    qkv, rows = normal(device, dtype, 2, 5, 3, 2, 12) / 2, torch.arange(55, 60, device=device)
    q, k = (
        turned(qkv[:, :, part], angles.cos() * size, angles.sin() * size, rows, False)
        for part, size in enumerate((decay, 1 / decay))
    )
    wanted = torch.stack((q, k, qkv[:, :, 2].double()), 2)
    with pytest.raises(ValueError, match="needs max_seqlen"):
        module(qkv.clone(), seqlen_offset=int32([55, 55], device))
    module(qkv.clone())  # tables that are too short
    with torch.inference_mode():
        expect_near(module(qkv.clone(), seqlen_offset=55), wanted)
    expect_near(module(qkv.clone().requires_grad_(), seqlen_offset=55), wanted)
    q, kv = module(qkv[:, :, 0].clone(), qkv[:, :, 1:].clone(), int32([55, 55], device))
    expect_near(torch.cat((q[:, :, None], kv), 2), wanted)


def test_rotary_refusals():
    x, table = torch.ones(1, 4, 2, 8), torch.ones(6, 4)
    with pytest.raises(ValueError, match="seqlen_offsets is 3"):
        apply_rotary(x, table, table, 3)
    with pytest.raises(ValueError, match="at most 3 columns"):
        apply_rotary(x[..., :6], table, table)
    with pytest.raises(ValueError, match="x has shape"):
        apply_rotary(x[0], table, table)
