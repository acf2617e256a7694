"""Seeded random cases."""

import itertools

import hypothesis
import torch
from hypothesis import strategies as st

from harness import SWEEP
from harness.caches import FP8, Step, left_padding
from harness.cases import Case, packing
from harness.layouts import LAYOUTS
from harness.modifiers import AXES, MASKS, Pattern

EDGES = [size + step for size in (16, 64, 96, 128, 192, 256, 384) for step in (-1, 0, 1)]
SIZES = st.one_of(st.integers(1, 420), st.sampled_from([1, 2, *EDGES]))


@st.composite
def batches(draw):
    kind = draw(st.sampled_from(["dense", "padded", "packed", "packed with lengths"]))
    count = draw(st.integers(1, 4))
    if kind.startswith("packed"):
        sizes = st.lists(st.one_of(SIZES, st.integers(0, 3)), min_size=count, max_size=count)
        q_sizes = draw(sizes)
        k_sizes = draw(st.one_of(st.just(q_sizes), sizes))
        fields = packing(q_sizes, k_sizes, lead=draw(st.integers(0, 3)), tail=draw(SIZES) - 1)
    else:
        fields = {"batch": count, "queries": draw(SIZES), "keys": draw(SIZES)}
        q_sizes, k_sizes = [fields["queries"]] * count, [fields["keys"]] * count
    for name, owned in [("q_lengths", q_sizes), ("k_lengths", k_sizes)]:
        if kind in ("padded", "packed with lengths") and draw(st.integers(0, 3)) < 3:
            fields[name] = [size - draw(st.integers(0, size)) for size in owned]
    return fields


@st.composite
def cases(draw, device, dtype):
    def maybe(strategy):
        return draw(strategy) if draw(st.integers(0, 2)) == 2 else None

    dims = st.one_of(st.sampled_from([64, 128, 96, 192, 256, 40, 80]), st.integers(1, 256))
    heads, kv_heads = draw(st.sampled_from([(4, 4), (4, 2), (5, 1), (6, 2), (16, 1)]))
    bound = st.one_of(SIZES, st.sampled_from([0, None, 2**40]))
    # The rules compare errors, which says nothing of a handful of outputs: so 4 heads or more,
    # and narrow values are left to the test of head dimensions.
    dim = draw(dims)
    value_dim = max(16, maybe(dims) or dim)
    return Case(
        device,
        dtype,
        **draw(batches()),
        heads=heads,
        kv_heads=kv_heads,
        dim=dim,
        value_dim=value_dim,
        causal=draw(st.booleans()),
        window=maybe(st.tuples(bound, bound)),
        chunk=maybe(SIZES),
        query_position=maybe(st.one_of(st.just(0), st.integers(-200, 500))),
        scale=maybe(st.sampled_from([0.2, -0.1, 0.01])),
        out_dtype=maybe(st.just(torch.float32)),
        deterministic=draw(st.booleans()),
        with_dlse=draw(st.booleans()),
        seed=draw(st.integers(0, 999)),
    )


BROADCASTS = ["".join(axes) for n in range(4, -1, -1) for axes in itertools.combinations(AXES, n)]


def patterns(kinds, **fields):
    choices = {
        "axes": st.one_of(
            st.sampled_from([AXES, "qk", "hqk", "bqk", "bk"]), st.sampled_from(BROADCASTS)
        ),
        "expanded": st.booleans(),
        "layout": st.one_of(st.just("dense"), st.sampled_from(list(LAYOUTS))),
        "cell": st.sampled_from([128, 64, 192]),
        "spare": st.sampled_from([0, 1, 8, 70]),
    }
    return st.builds(Pattern, st.sampled_from(kinds), **choices, **fields)


@st.composite
def modified_cases(draw, device, dtype):
    kinds = ["tiles", "tiles", "pinholes", *MASKS]
    either = st.booleans()
    per_head = st.builds(
        Pattern,
        axes=st.sampled_from(["h", "bh"]),
        fp32=either,
        layout=st.sampled_from(["dense", "every_other"]),
    )
    strategies = {
        "mask": patterns(kinds, summarized=either),
        "bias": patterns(["normal"] * 6 + kinds, fp32=either, summarized=either),
        "block_mask": patterns(["random"]),
        "softcap": st.sampled_from([30.0, 2.0, 0.5]),
        "alibi": per_head,
        "sinks": per_head,
        "dropout": st.sampled_from([0.1, 0.5, 0.9]),
    }
    names = draw(st.lists(st.sampled_from(list(strategies)), min_size=1, max_size=7, unique=True))
    fields = {name: draw(strategies[name]) for name in names}
    if "block_mask" in names:
        fields["block"] = draw(st.tuples(*[st.sampled_from([64, 128, 1, 16, 48, 100])] * 2))
    if "dropout" in names:
        fields["dropout_seed"] = draw(st.tuples(*[st.integers(0, 2**63 - 1)] * 2))
    case = draw(cases(device, dtype)).but(**fields, with_dbias=draw(st.integers(0, 3)) < 3)
    # A scale makes plain attention the yardstick in fp32, and over few pairs its error is luck.
    scale = case.scale if min(case.scores_shape[2:]) >= 16 else None
    return case.but(scale=scale, heads=min(case.heads, 6))  # the reference is slow on more


FLOATS = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
INTEGERS = st.sampled_from([torch.int32, torch.int64])


@st.composite
def composed_cases(draw, device, dtype):
    """With what a cache takes too: the widest keys, and dtypes that are not q's."""
    case = draw(st.one_of(cases(device, dtype), modified_cases(device, dtype)))
    fields = {"index_dtype": draw(INTEGERS), "heads": min(case.heads, 6)}
    for name in ("bias", "alibi", "sinks"):
        if pattern := getattr(case, name):
            fields[name] = pattern.but(fp32=False, dtype=draw(FLOATS))
    if draw(st.integers(0, 2)) == 2:
        fields["dim"] = draw(st.one_of(st.just(576), st.integers(513, 576)))
        fields["value_dim"] = draw(st.sampled_from([512, 64, 200]))
    if (device, dtype) == ("cpu", torch.float32):
        fields["kv_dtype"] = draw(FLOATS)
    return case.but(**fields)


@st.composite
def steps(draw, device, dtype):
    def maybe(*values):
        return draw(st.sampled_from([None] * 2 * len(values) + list(values)))

    queries = draw(st.lists(st.one_of(st.integers(1, 8), SIZES), min_size=1, max_size=4))
    keys = tuple(count + draw(SIZES) * draw(st.integers(0, 3)) for count in queries)
    heads, kv_heads = draw(st.sampled_from([(4, 4), (4, 2), (8, 1), (6, 2)]))
    is_fp8 = dtype != torch.float32 and maybe(True)
    return Step(
        device,
        dtype,
        queries=tuple(queries),
        keys=keys,
        heads=heads,
        kv_heads=kv_heads,
        dim=draw(st.sampled_from([64, 128, 256, 80])),
        form=maybe("packed", "padded", "left padded"),
        page=draw(st.sampled_from([16, 64, 256, None, 1, 24])),
        k_starts=maybe(left_padding(keys)),
        cache_dtype=FP8 if is_fp8 else None,
        scales=draw(st.sampled_from(["head", "head", "page", 1, 16])) if is_fp8 else None,
        poison=True,
        causal=not maybe(True),
        window=maybe((70, 0), (3, 0)),
        softcap=maybe(5.0),
        alibi=maybe("head", "sequence"),
        sinks=bool(maybe(True)),
        invariant=bool(maybe(True)),
        seed=draw(st.integers(0, 999)),
    )


@st.composite
def masked_steps(draw, device, dtype):
    kinds = ["tiles", "tiles", "pinholes", *MASKS]
    strategies = {
        "mask": patterns(kinds, summarized=st.booleans()),
        "bias": patterns(["normal"] * 6 + kinds, dtype=FLOATS),
        "block_mask": patterns(["random"]),
    }
    names = draw(st.lists(st.sampled_from(list(strategies)), min_size=1, unique=True))
    return draw(steps(device, dtype)).but(
        **{name: draw(strategies[name]) for name in names},
        **draw(st.sampled_from([{}, {}, {}, {"tree": 8}, {"tree": 40}])),
        block=draw(st.tuples(*[st.sampled_from([64, 128, 1, 16, 100])] * 2)),
        index_dtype=draw(INTEGERS),
    )


def for_generated_cases(check, device, dtype, seed, count, strategy=cases):
    # Shrinking is left to the CPU: a GPU that has faulted fails every case.
    phases = [hypothesis.Phase.generate] + [hypothesis.Phase.shrink] * (device == "cpu")

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count * SWEEP,
        phases=phases,
        deadline=None,
        database=None,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy(device, dtype))
    def holds(case):
        check(case)

    holds()
