"""cattn.jax.dot_product_attention gives what jax.nn's does, and cattn trains a Flax model."""

import functools
import inspect

import numpy as np
import pytest

import cattn
from harness.in_jax import (
    calls_in,
    expect_close,
    jax,
    jnp,
    normal,
    on_the_cpu,  # noqa: F401
    qkv,
)

BOTH = (cattn.jax.dot_product_attention, jax.nn.dot_product_attention)


def test_the_signature():
    ours, theirs = (
        [(x.name, x.kind, x.default) for x in inspect.signature(f).parameters.values()]
        for f in BOTH
    )
    assert ours == theirs


def mask_with_empty_rows():
    return (np.asarray(normal(2, 1, 20, 33)) > 0) & (np.arange(20) % 5 > 0)[:, None]


@pytest.mark.parametrize(
    ("batch", "queries", "options"),
    [
        ((), 20, {"is_causal": True, "scale": np.float32(0.3), "implementation": "xla"}),
        ((2,), 50, {"local_window_size": 3}),
        ((2,), 20, {"local_window_size": (5, -2), "is_causal": True}),
        ((2,), 20, {"local_window_size": (-20, 25)}),
        ((2,), 20, {"local_window_size": (-1, 4), "is_causal": True}),
        ((2,), 20, {"mask": mask_with_empty_rows, "query_seq_lengths": [99, 7]}),
        ((2,), 33, {"key_value_seq_lengths": [-1, 12], "is_causal": True}),
    ],
)
def test_results_and_gradients(batch, queries, options):
    options = {name: x() if callable(x) else x for name, x in options.items()}

    def run(attend, *inputs):
        attend = functools.partial(attend, return_residual=True, **options)
        (out, lse), backward = jax.vjp(attend, *inputs)
        return out, lse, backward((normal(*out.shape), normal(*lse.shape)))

    inputs = *qkv(*batch, queries=queries), normal(4, queries, 33)
    expect_close(*jax.jit(lambda *x: [run(attend, *x) for attend in BOTH])(*inputs))


def test_a_traced_scale_and_16_bits():
    def run(scale, *inputs):
        return [attend(*inputs, scale=scale, return_residual=True) for attend in BOTH]

    expect_close(*jax.jit(run)(0.3, *qkv(2, dtype=jnp.bfloat16), np.arange(33) % 3), 0.03)


def test_errors():
    inputs = qkv(2)
    with pytest.raises(ValueError, match="implementation is 'flash'"):
        BOTH[0](*inputs, implementation="flash")
    with pytest.raises(ValueError, match=r"query_seq_lengths has shape \[3\]"):
        BOTH[0](*inputs, query_seq_lengths=[1, 2, 3])


def test_a_flax_model_trains_as_with_its_own_attention():
    nn = pytest.importorskip("flax.linen")

    class Model(nn.Module):
        attend: object

        @nn.compact
        def __call__(self, tokens):
            x, mask = nn.Embed(11, 32)(tokens), nn.make_causal_mask(tokens, dtype=bool)
            for _ in range(2):
                layer = nn.MultiHeadAttention(4, attention_fn=self.attend)
                x += layer(nn.LayerNorm()(x), mask=mask)
            return nn.Dense(11)(x)

    def step(attend, weights):
        def loss(weights):
            logits = jax.nn.log_softmax(Model(attend).apply(weights, tokens[:, :-1]))
            return -(logits * jax.nn.one_hot(tokens[:, 1:], 11)).sum(-1).mean()

        value, gradients = jax.value_and_grad(loss)(weights)
        return value, jax.tree.map(lambda x, dx: x - 0.2 * dx, weights, gradients)

    tokens = np.arange(2 * 25).reshape(2, 25) * 3 % 11
    shapes = jax.eval_shape(Model(BOTH[0]).init, jax.random.key(0), tokens)
    start, histories = jax.tree.map(lambda x: 0.2 * np.asarray(normal(*x.shape)), shapes), []
    for attend in (BOTH[0], nn.dot_product_attention):
        compiled, weights, losses = jax.jit(functools.partial(step, attend)), start, []
        assert len(calls_in(compiled, start)) == (4 if attend is BOTH[0] else 0)
        for _ in range(20):
            loss, weights = compiled(weights)
            losses.append(loss)
        histories.append((losses, weights))
    expect_close(*histories, 1e-4)
    assert losses[-1] < losses[0] / 2
