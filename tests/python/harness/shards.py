"""A case's sequence split among ranks, and judged as if one process had computed it."""

import itertools
import random

import torch
import torch.distributed as dist

from cattn.distributed import Layout
from harness.accuracy import check, check_gradients, naming
from harness.cases import Case, packing
from harness.modifiers import Pattern
from harness.training import leaves

_judged = itertools.count()


def sequence(device, dtype, tokens=100, **fields):
    """Self-attention over so many tokens, or over documents of those lengths."""
    sizes = packing(tokens) if isinstance(tokens, list) else {"queries": tokens, "keys": tokens}
    return Case(device, dtype, **{"dim": 32} | sizes | fields)


def drawn_sequence(device, seed):
    pick = random.Random(seed).choice
    bounds = [None, None, 0, 1, 5, 17, 40, 90, 2**40]
    sizes = [0, 1, 2, 3, 7, 16, 33, 64, 101]
    documents = [pick(sizes) for _ in range(pick([1, 3, 6]))] + [pick(sizes[-3:])]
    heads, kv_heads = pick([(8, 8), (8, 2), (9, 3), (10, 5), (7, 1)])
    return sequence(
        device,
        pick([torch.float32, torch.float32, torch.bfloat16, torch.float16]),
        pick([documents, documents, pick(range(20, 130))]),
        heads=heads,
        kv_heads=kv_heads,
        value_dim=pick([None, 24]),
        causal=pick([False, True]),
        window=pick([None, (pick(bounds), pick(bounds)), (pick(bounds), pick(bounds))]),
        softcap=pick([None, None, 3.0]),
        sinks=pick([None, None, Pattern(fp32=True)]),
        with_dlse=pick([False, True]),
        seed=seed,
    )


def layout_of(case, **options):
    return Layout(case.queries, case.q_offsets, **options)


def options_of(case):
    names = ("causal", "scale", "window", "chunk", "deterministic", "out_dtype")
    return {name: getattr(case, name) for name in names} | case.modifier_options()


def run_shards(attend, case, layout):
    """This rank's [out, lse] and [dq, dk, dv, perhaps dsinks], with a batch axis if packed too."""
    options = options_of(case)
    learned = leaves(layout.shard(x, 1) for x in case.inputs())
    if "sinks" in options:
        options["sinks"] = options["sinks"].clone().requires_grad_()
        learned.append(options["sinks"])
    inputs = [x[0] if case.packed else x for x in learned[:3]]
    results = attend(*inputs, layout, return_lse=True, **options)
    results = [x[None] if case.packed else x for x in results]
    dout, dlse = case.upstream()
    upstream = [layout.shard(dout, 1).to(results[0].dtype)]
    upstream += [] if dlse is None else [layout.shard(dlse, 2)]
    gradients = torch.autograd.grad(results[: len(upstream)], learned, upstream)
    return [x.detach() for x in results], gradients


def check_shards(attend, case, **layout_options):
    """By the accuracy rules. The ranks take turns to compute the reference."""
    layout = layout_of(case, **layout_options)
    with naming(f"{attend.__name__}, {layout}, {case}"):
        (out, lse), gradients = run_shards(attend, case, layout)
        out, lse = layout.gather(out, 1), layout.gather(lse, 2)
        gradients = [*(layout.gather(x, 1) for x in gradients[:3]), *gradients[3:]]
        for dsinks in gradients[3:]:
            dist.all_reduce(dsinks, group=layout.group)
    if next(_judged) % layout.ranks == layout.rank:
        with naming(f"{attend.__name__}, {layout}"):
            check(case, results=(out, lse))
            check_gradients(case, [*case.inputs(), out, lse, *case.upstream()], gradients)
