"""`cattn.distributed` on real ranks. As a program, this file forks them."""

import ctypes
import datetime
import functools
import itertools
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import cattn
from cattn.distributed import Layout, _links, _ring, all_to_all_attention, ring_attention
from cattn.distributed._agreement import _among_hosts
from harness import SWEEP
from harness.accuracy import expect_same_bits
from harness.cases import HARD_VALUES
from harness.manual import run_samples, with_samples
from harness.modifiers import Pattern
from harness.ranks import World, expect_passed, fork_worlds, run_worlds
from harness.shards import check_shards, drawn_sequence, layout_of, run_shards, sequence
from harness.training import expect_close, leaves

BOTH = (ring_attention, all_to_all_attention)
ORDERS = ("zigzag", "contiguous")
DOCUMENTS = [40, 0, 1, 5, 71, 2, 18, 0]
KINDS = {
    "full": {},
    "causal": {"causal": True, "tokens": 131, "with_dlse": True},
    "window": {"causal": True, "window": (20, None), "sinks": Pattern(fp32=True)},
    "two-sided window": {"window": (60, 9), "value_dim": 24, "scale": 0.1},
    "packed": {"tokens": DOCUMENTS, "causal": True, "with_dlse": True, "softcap": 2.5},
    "packed window": {"tokens": DOCUMENTS, "window": (11, 30), "sinks": Pattern(fp32=True)},
    "one KV head": {"causal": True, "kv_heads": 1, "out_dtype": torch.float32},
    "groups across ranks": {"causal": True, "heads": 10, "kv_heads": 5, "tokens": 61},
    "fewer tokens than ranks": {"tokens": 2, "batch": 9, "with_dlse": True},
}


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def check_kind(device, kind):
    """Outside a sweep the worlds take turns, so that a kind meets each way in fp32 somewhere."""
    ways = [(ring_attention, order) for order in ORDERS] + [(all_to_all_attention, "zigzag")]
    for turn, (attend, order) in enumerate(ways, dist.get_world_size()):
        dtypes = [torch.float32, torch.bfloat16, torch.float16]
        for dtype in dtypes if SWEEP > 1 else [dtypes[turn % 3]]:
            check_shards(attend, sequence(device, dtype, **KINDS[kind]), order=order)


def check_hard_values(device):
    """An offset in K makes each step's rounded dQ far larger than their sum."""
    for values, dtype in itertools.product(HARD_VALUES, (torch.bfloat16, torch.float16)):
        for seed in range(SWEEP):
            fields = {"causal": seed % 2 == 0, "values": values, "seed": seed, "batch": 1}
            check_shards(ring_attention, sequence(device, dtype, 130, **fields))


def check_terms_that_cancel(device):
    """The ranks' terms of dV are large and their sum is not. A term's rounding then shows, beyond
    the rule for one process, but the sum adds none of its own."""
    case = sequence(device, torch.bfloat16, 64 * dist.get_world_size(), batch=1, scale=0.01)
    layout, inputs = layout_of(case, order="contiguous"), case.inputs()
    dout = layout.shard(case.upstream()[0], 1) + 20 * (2 * layout.rank + 1 - layout.ranks)
    q, k, v = leaves(layout.shard(x, 1) for x in inputs)
    out, lse = ring_attention(q, k, v, layout, scale=case.scale, return_lse=True)
    (dv,) = torch.autograd.grad(out, v, dout)
    with torch.no_grad():
        term = cattn.attention_backward(dout, q, *inputs[1:], out, lse, scale=case.scale)[2]
    terms = torch.stack(from_all_ranks(term.cpu())).double()
    total, sizes = terms.sum(0), terms.abs().sum(0)
    assert sizes.mean() > 20 * total.abs().mean()
    assert (
        (layout.gather(dv, 1).cpu() - total).abs() <= 2**-8 * total.abs() + 2**-22 * sizes
    ).all()


def check_the_manuals_examples(device):
    with mock.patch.object(dist, "init_process_group"), torch.device(device):
        for page in with_samples(needing_ranks=True):
            run_samples(page)


def check_drawn(device):
    for index in range(6 * SWEEP):
        case = drawn_sequence(device, 1000 * dist.get_world_size() + index)
        check_shards(ring_attention, case, order=ORDERS[index % 3 == 2])
        if index % 3 == 0:
            check_shards(all_to_all_attention, case, order=ORDERS[index % 2])


def check_alibi_and_chunks(device):
    for fields in [
        {"alibi": Pattern(axes="bh", fp32=True), "chunk": 40},
        {"alibi": Pattern(axes="h"), "tokens": DOCUMENTS, "causal": True},
        {"alibi": Pattern(axes="b")},
    ]:
        check_shards(all_to_all_attention, sequence(device, torch.float32, **fields))


def check_fp32_queries_over_16_bits(device):
    """The output and dQ keep all their bits."""
    case = sequence(device, torch.float32, causal=True)
    layout, (q, k, v), dout = layout_of(case), case.inputs(), case.upstream()[0]
    whole = leaves((q, k.bfloat16(), v.bfloat16()))
    out = cattn.attention(*whole, causal=True)
    expected = [layout.shard(x, 1) for x in (out, *torch.autograd.grad(out, whole[0], dout))]
    for attend in BOTH:
        shards = leaves(layout.shard(x, 1) for x in whole)
        out = attend(*shards, layout, causal=True)
        (dq,) = torch.autograd.grad(out, shards[0], layout.shard(dout, 1))
        torch.testing.assert_close([out, dq], expected, rtol=0, atol=1e-5)


def check_nothing_to_do(device):
    for attend, fields in itertools.product(BOTH, ({"tokens": 0}, {"tokens": []}, {"batch": 0})):
        check_shards(attend, sequence(device, torch.float32, causal=True, **fields))


def check_a_neighbours_nan(device):
    """It travels, and lies among a packed call's tokens, but reaches no other document."""
    case = sequence(device, torch.float32, [40, 50, 60], causal=True, window=(9, None))
    layout = layout_of(case)
    poison = torch.zeros(150, 1, 1, device=device)
    poison[40:90] = torch.nan
    clean = layout.shard(poison, 0).flatten() == 0
    passes = []
    for added in (0, poison):
        inputs = leaves(layout.shard(x[0] + added, 0) for x in case.inputs())
        out = ring_attention(*inputs, layout, causal=True, window=case.window, deterministic=True)
        passes.append([out.detach(), *torch.autograd.grad(out, inputs, out.detach())])
    for wanted, got in zip(*passes, strict=True):
        assert torch.equal(got[clean], wanted[clean]) and got[~clean].isnan().all()


def check_helpers(device):
    ranks, rank = dist.get_world_size(), dist.get_rank()
    whole = torch.arange(4 * ranks, device=device)
    pairs = whole.view(-1, 2)
    assert Layout(4 * ranks).shard(whole, 0).equal(pairs[[rank, -1 - rank]].flatten())
    assert Layout(4 * ranks, order="contiguous").shard(whole, 0).equal(whole.view(-1, 4)[rank])

    offsets = [0, *itertools.accumulate(DOCUMENTS)]
    positions = torch.cat([torch.arange(size, device=device) for size in DOCUMENTS])
    for order in ORDERS:
        layout = Layout(offsets[-1], torch.tensor(offsets, device=device), order=order)
        assert layout.positions(device).equal(layout.shard(positions, 0))
        for x, dim in [(positions, 0), (positions.expand(2, 3, -1) > 4, -1)]:
            assert layout.gather(layout.shard(x, dim), dim).equal(x)
        narrow = (torch.arange(layout.length, device=device) % 16).to(torch.float8_e4m3fn)
        assert layout.gather(layout.shard(narrow, 0), 0).float().equal(narrow.float())

        # The loss is the sum of all ranks' losses, and rank r weighs the sequence r + 1 times.
        x = torch.randn(2, offsets[-1], 3, device=device, requires_grad=True)
        (dx,) = torch.autograd.grad(layout.gather(layout.shard(x, 1), 1), x, x * (rank + 1))
        dist.all_reduce(dx)
        expect_close([dx], [x.detach() * sum(range(ranks + 1))])


def check_training_features(device):
    """Each gives the bits of a plain call in bf16 on contiguous shards."""
    case = sequence(device, torch.bfloat16, [30, 41], causal=True, kv_heads=4)
    layout = layout_of(case)
    qkv = layout.shard(torch.stack(case.inputs(), 2)[0], 0)
    for attend in BOTH:

        def plain(*inputs, attend=attend):
            return 2 * attend(*inputs, layout, causal=True, deterministic=True, dropout=0.0)

        def in_autocast(*inputs, plain=plain):
            with torch.autocast(device, torch.bfloat16):
                return plain(*(x.float() for x in inputs))

        def passes(run, inputs):
            out = run(*inputs)
            return [out.detach()], torch.autograd.grad(out, inputs, out.detach())

        with torch.inference_mode():  # first, so that the layout keeps what this call made
            inferred = plain(*qkv.unbind(1))
        wanted = passes(plain, leaves(x.contiguous() for x in qkv.unbind(1)))
        expect_same_bits([inferred], wanted[0])
        out, _ = attend(*qkv.unbind(1), layout, causal=True, return_lse=True)
        expect_same_bits([2 * out], wanted[0])
        torch.compiler.reset()
        compiled = torch.compile(plain, backend="eager")
        checkpointed = functools.partial(checkpoint, plain, use_reentrant=False)
        for run in (plain, in_autocast, checkpointed, compiled):
            for got, other in zip(passes(run, leaves(qkv.unbind(1))), wanted, strict=True):
                expect_same_bits(got, other)


def check_one_rank_using_only_the_lse(device):
    """The others' gradients still pass through it."""
    case = sequence(device, torch.float32, 40, causal=True, with_dlse=True)
    layout, whole = layout_of(case), leaves(case.inputs())
    dout, dlse = case.upstream()
    dout[:, from_all_ranks(layout.positions())[0]] = 0
    wanted = torch.autograd.grad(case.run(*whole), whole, (dout, dlse))
    used = slice(layout.rank == 0, None)
    for attend in BOTH:
        inputs = leaves(layout.shard(x, 1) for x in whole)
        results = attend(*inputs, layout, causal=True, return_lse=True)
        upstream = layout.shard(dout, 1), layout.shard(dlse, 2)
        got = torch.autograd.grad(results[used], inputs, upstream[used])
        expect_close(got, [layout.shard(x, 1) for x in wanted])


def trace_ring(case, **options):
    """Both passes' events on this rank: "kernel", or a transfer's (index, sent, expected), or the
    index of one that is finished. Those two give the tokens of each tensor, by rank."""
    events, indices = [], itertools.count()

    def connect(*arguments):
        def start(outgoing, incoming):
            sides = (
                {rank: [x.shape[1] for x in xs] for rank, xs in side.items() if xs}
                for side in (outgoing, incoming)
            )
            index, finish = next(indices), _links.connect(*arguments)(outgoing, incoming)
            events.append((index, *sides))
            return lambda: events.append(index) or finish()

        return start

    def noting(call):
        return lambda *arguments, **options: events.append("kernel") or call(*arguments, **options)

    kernels = {name: noting(getattr(cattn, name)) for name in ("attention", "attention_backward")}
    with mock.patch.object(_ring, "connect", connect), mock.patch.multiple(cattn, **kernels):
        run_shards(ring_attention, case, layout_of(case, **options))
    return events


def check_transfers(device):
    ranks, rank = dist.get_world_size(), dist.get_rank()
    case = sequence(device, torch.float32, 16 * ranks, causal=True, batch=1)

    # One call a step. Only the last gradients travel with no kernel beside them.
    events = trace_ring(case)
    transfers = [event for event in events if isinstance(event, tuple)]
    assert events.count("kernel") == 2 * ranks and len(transfers) == 3 * (ranks - 1)
    for transfer in transfers[:-1]:
        assert "kernel" in events[events.index(transfer) : events.index(transfer[0])]

    for order in ORDERS:
        events = trace_ring(case.but(window=(3, None)), order=order)
        transfers = [event for event in events if isinstance(event, tuple)]
        # NCCL runs a rank's transfers in order, so each must meet its match at the same index.
        for peer, theirs in enumerate(from_all_ranks(transfers)):
            for (_, sent, _), (_, _, expected) in zip(transfers, theirs, strict=True):
                assert sent.get(peer) == expected.get(rank)
        # Only the three keys before each piece come, and only from a neighbour.
        wanted = {rank - 1: [3, 3]} if rank else {}
        wanted |= {rank + 1: [3, 3]} if order == "zigzag" and rank < ranks - 1 else {}
        assert {k: v for _, _, came in transfers[: ranks - 1] for k, v in came.items()} == wanted


def check_disagreements(device):
    """The last rank alone goes wrong, and the group still works afterwards."""
    is_last, last = dist.get_rank() == dist.get_world_size() - 1, dist.get_world_size() - 1
    layout, other = Layout(24), Layout(24, order="contiguous")
    x = torch.ones(1, layout.local_length, 4, 8, device=device)
    sound = {"q": x, "k": x, "v": x, "layout": layout}

    def all_three(y):
        return dict.fromkeys("qkv", y)

    differs = f"on rank 0 and .* on rank {last}"
    faults = [
        (all_three(x[..., :4]), ValueError, rf"q's shape is \[1, tokens, 4, 8\] {differs}"),
        (all_three(x.expand(2, -1, -1, -1)), ValueError, f"q's shape .*{differs}"),
        (all_three(x.half()), ValueError, f"q's dtype is torch.float32 {differs}"),
        ({"k": x[:, :, :2], "v": x[:, :, :2]}, ValueError, f"k's shape .*{differs}"),
        ({"v": x.clone().requires_grad_()}, ValueError, f"v needs a gradient is False {differs}"),
        ({"layout": other}, ValueError, f"order is zigzag {differs}"),
        ({"causal": True}, ValueError, f"causal is False {differs}"),
        ({"window": (3, 4)}, ValueError, f"window .*{differs}"),
        ({"scale": 0.5}, ValueError, f"scale is None {differs}"),
        ({"softcap": 9}, ValueError, f"softcap is None {differs}"),
        ({"sinks": x[0, 0, :, 0]}, ValueError, f"sinks is None {differs}"),
        ({"return_lse": True}, ValueError, f"return_lse is False {differs}"),
        ({"q": x[:, 1:]}, ValueError, "q has shape .* this rank's shard"),
        ({"k": x[..., :4]}, ValueError, "k has shape"),
        ({"k": x.half()}, ValueError, r"\bk\b"),
        ({"v": None}, TypeError, "v is a NoneType"),
        ({"v": x.to("meta")}, ValueError, "v is on meta"),
        ({"window": (-1, 0)}, ValueError, "window"),
        ({"scale": "1"}, TypeError, "scale is '1'"),
        ({"out_dtype": torch.int8}, TypeError, "out_dtype"),
        ({"casual": True}, TypeError, "unexpected keyword argument 'casual'"),
        ({"dropout": 0.1}, NotImplementedError, "dropout is given"),
        ({"mask": x > 0}, NotImplementedError, "mask is given"),
    ]
    for attend, (fault, error, message) in itertools.product(BOTH, faults):
        with pytest.raises(error, match=message) as raised:
            attend(**sound | fault if is_last else sound)
        assert is_last or f"rank {last}" in str(raised.value)

    slopes = torch.ones(4, device=device, requires_grad=is_last)
    for call, error, message in [
        (lambda: BOTH[is_last](**sound), ValueError, f"the call is ring_attention {differs}"),
        (lambda: ring_attention(**sound, alibi=slopes), NotImplementedError, "alibi is given"),
        (lambda: all_to_all_attention(**sound, alibi=slopes), NotImplementedError, "alibi req"),
        (lambda: all_to_all_attention(**sound | all_three(x[:, :, :1])), ValueError, "1 heads"),
        (lambda: Layout(24 + is_last), ValueError, f"length is 24 {differs}"),
        (lambda: Layout(24, [0, 5 + is_last, 24]), ValueError, f"offsets .*{differs}"),
        (lambda: Layout(24, [0, 24 - is_last]), ValueError, "offsets go from 0 to 23"),
        (lambda: Layout(24, [0, 30 * is_last, 24]), ValueError, r"offsets\[2\] is 24"),
        (lambda: Layout(24.0 if is_last else 24), TypeError, r"length is 24\.0"),
        (lambda: Layout(24, order="striped"), ValueError, "order is 'striped'"),
        (lambda: layout.gather(x[:, is_last:], 1), ValueError, "axis 1 must have this rank's"),
        (lambda: layout.gather(x[:, :, is_last:], 1), ValueError, f"x's shape .*{differs}"),
        (lambda: layout.shard(x, 1), ValueError, "the sequence's 24 tokens"),
        (lambda: layout.shard(x, 4), ValueError, "dim is 4"),
        (lambda: ring_attention(x, x, x, None), TypeError, "layout is a NoneType"),
    ]:
        with pytest.raises(error, match=message):
            call()

    spelled = {"window": [3, None], "causal": 1, "scale": 1, "out_dtype": x.dtype, "mask": None}
    options = spelled if is_last else {"window": (3, 0), "causal": True, "scale": 1.0}
    expect_close([ring_attention(**sound, **options)], [x])


def check_group_without_a_host_back_end(_):
    """As NCCL's is. Its ranks compare their arguments all the same."""
    patience = datetime.timedelta(seconds=77)
    group = dist.new_group(backend="cuda:gloo", timeout=patience)
    with pytest.raises(ValueError, match="length is 8 on rank 0 and 9 on rank 1"):
        Layout(8 + group.rank(), group=group)
    assert _among_hosts(group).options._timeout == patience
    layout = Layout(8, group=group)
    with pytest.raises(ValueError, match=r"x is on cpu, .* cuda:gloo cannot send it"):
        layout.gather(torch.ones(layout.local_length), 0)


def check_subgroups(device):
    """Two rings at once, with other cases, of ranks that are not neighbours."""
    groups, ours = [dist.new_group([0, 2]), dist.new_group([1, 3])], dist.get_rank() % 2
    case = sequence(device, torch.float32, 50 + ours, causal=True, seed=ours)
    for attend in BOTH:
        check_shards(attend, case, group=groups[ours])
    with pytest.raises(TypeError, match="a process group that holds this rank"):
        Layout(8, group=groups[1 - ours])


def peak_bytes(device, run):
    """Beyond what was held before."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before

    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    libc, mmap_threshold, perturb = ctypes.CDLL(None), -3, -6
    libc.mallopt(mmap_threshold, 2**16)  # so that a freed tensor leaves the process
    libc.mallopt(perturb, 1)  # and a buffer is resident before its message has come
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    run()
    return resident("VmHWM") - before


def check_memory(device):
    """Of both passes with their inputs, on the rank that needs most.

    Fewer than four ranks never fill the ring's pipeline. From there on it is a count of shards.
    """

    def train(attend, layout):
        shape = (2 if device == "cpu" else 64, layout.local_length, 28, 128)
        inputs = [torch.ones(shape, device=device, requires_grad=True) for _ in "qkv"]
        out = attend(*inputs, layout, causal=True)
        torch.autograd.grad(out, inputs, out.detach())

    groups = {ranks: dist.new_group(range(ranks)) for ranks in (2, 3, 4, 7)}
    for attend in BOTH:
        peaks = {}
        for ranks, group in groups.items():
            peak = 0
            if dist.get_rank() < ranks:
                layout = Layout(168, group=group)
                peak = peak_bytes(device, functools.partial(train, attend, layout))
            peaks[ranks] = max(from_all_ranks(peak))
        assert peaks[2] > peaks[3] > peaks[4] > peaks[7] > 0, peaks
        assert 7 * peaks[7] < 1.25 * 4 * peaks[4], peaks


def check_nccl_transfer(device):
    """One rank has nobody else to send to."""
    x = torch.randn(3, 5, device=device)
    start = _links.connect(dist.group.WORLD, x.device)
    finish = start({0: [x.T]}, {0: [_links.Expected((5, 3), x.dtype)]})
    assert finish()[0][0].equal(x.T)


def check_no_waiting(device):
    case = sequence(device, torch.bfloat16, DOCUMENTS, causal=True, window=(9, None))
    layout = layout_of(case)
    inputs = leaves(layout.shard(x[0], 0) for x in case.inputs())
    torch.cuda.set_sync_debug_mode("error")
    for attend in BOTH:
        out = attend(*inputs, layout, causal=True, window=case.window)
        torch.autograd.grad(out, inputs, out.detach())
    torch.cuda.set_sync_debug_mode("default")


ALONE = {kind: functools.partial(check_kind, kind=kind) for kind in KINDS} | {
    "drawn cases": check_drawn,
    "nothing to do": check_nothing_to_do,
    "a neighbour's NaN": check_a_neighbours_nan,
    "helpers": check_helpers,
}
TOGETHER = ALONE | {
    "only the LSE": check_one_rank_using_only_the_lse,
    "transfers": check_transfers,
    "disagreements": check_disagreements,
}
FEATURES = {
    "training features": check_training_features,
    "ALiBi and chunks": check_alibi_and_chunks,
    "the manual": check_the_manuals_examples,
}
HARD = {"hard values": check_hard_values, "terms that cancel": check_terms_that_cancel}
# Only with more than four ranks are parts merged before the last step.
MANY = {"drawn cases": check_drawn, "transfers": check_transfers, "memory": check_memory}


def world(device, ranks, checks, backend="gloo"):
    return World(ranks, {name: functools.partial(x, device) for name, x in checks.items()}, backend)


def worlds(device):
    return {
        f"{device}-2": world(device, 2, TOGETHER | FEATURES),
        f"{device}-3": world(
            device, 3, TOGETHER | {"no host back end": check_group_without_a_host_back_end}
        ),
        f"{device}-4": world(device, 4, TOGETHER | HARD | {"subgroups": check_subgroups}),
        f"{device}-7": world(device, 7, MANY),
    }


NCCL = ALONE | FEATURES | {"transfer": check_nccl_transfer, "no waiting": check_no_waiting}
ON_CPU = worlds("cpu") | {"cpu-1": world("cpu", 1, ALONE | FEATURES)}
ON_CPU["cpu-2"] = world("cpu", 2, TOGETHER | FEATURES | {"mixed": check_fp32_queries_over_16_bits})
ON_GPU = worlds("cuda") | {"nccl-1": world("cuda", 1, NCCL, "nccl")}


def check_worlds(worlds, folder):
    for name, logs in run_worlds(__file__, worlds, folder).items():
        for check in worlds[name].checks:
            expect_passed(logs, check)


def test_on_cpus(tmp_path):
    """One test, or each of pytest's workers would start the ranks again."""
    check_worlds(ON_CPU, tmp_path)


@pytest.mark.gpu
@pytest.mark.patience(400)
@pytest.mark.parametrize("name", ON_GPU)
def test_on_one_gpu(name, tmp_path):
    check_worlds({name: ON_GPU[name]}, tmp_path)


if __name__ == "__main__":
    fork_worlds(ON_CPU | ON_GPU)
