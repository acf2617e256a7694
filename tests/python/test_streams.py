"""Order and concurrency: threads, streams and CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cattn
from harness.accuracy import check, expect_same_bits
from harness.cases import KINDS, Case, packing
from harness.layouts import LAYOUTS, lay_out

BUSY_CYCLES = 20_000_000  # about 10 ms


def test_fresh_threads_at_once(device):
    """A new thread has no current CUDA context, and calls must share no scratch memory."""
    cases = [Case(device, torch.bfloat16, **fields) for fields in KINDS.values()]
    prepared = [(case, case.inputs(), case.sequences()) for case in cases]

    def repeat(case, inputs, sequences):
        return [case.run(*inputs, **sequences) for _ in range(5)]

    wanted = [repeat(*each)[0] for each in prepared]
    with ThreadPoolExecutor(len(cases)) as threads:
        futures = [threads.submit(repeat, *each) for each in prepared]
    for future, results in zip(futures, wanted, strict=True):
        for got in future.result():
            expect_same_bits(got, results)


@pytest.mark.parametrize("packed", [False, True])
def test_each_call_reads_the_one_before(device, packed):
    """On a GPU the calls queue up behind other work, so that they start back to back."""
    tokens = 200 if device == "cpu" else 2000
    fields = packing([tokens // 4, 0, tokens]) if packed else {"queries": tokens, "keys": tokens}
    case = Case(device, torch.bfloat16, kv_heads=4, causal=True, scale=1.0, **fields)
    sequences = case.sequences()

    def chain(after_each):
        q, k, v = case.inputs()
        if device == "cuda":
            torch.cuda._sleep(BUSY_CYCLES)
        for step in range(12):
            out, _ = case.run(q, k, v, **sequences)
            after_each(out)
            q, k, v = [(out, k, v), (q, k, out), (q, out, v)][step % 3]
        return q, k, v

    for queued, waited in zip(chain(lambda out: None), chain(torch.Tensor.cpu), strict=True):
        expect_same_bits([queued], [waited])


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["dense", "unaligned"])
@pytest.mark.parametrize("kind", ["dense", "packed"])
def test_side_streams(kind, layout, lending):
    """The inputs arrive late on each stream, so work on any other stream would read NaN."""
    case = Case("cuda", torch.bfloat16, **KINDS[kind])
    sequences, jobs = case.sequences(), []
    for seed in range(2):
        inputs = case.but(seed=seed).inputs()
        late = [lay_out(x, LAYOUTS[layout]) for x in inputs]
        jobs.append((torch.cuda.Stream(), inputs, late, case.run(*late)))
    for warming in (True, False):  # a stream's first allocations may wait for the device
        results = []
        for _, _, late, _ in jobs:
            for x in late:
                x.fill_(torch.nan)
        torch.cuda.synchronize()
        for stream, inputs, late, _ in jobs:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(1 if warming else BUSY_CYCLES)
                for x, values in zip(late, inputs, strict=True):
                    x.copy_(values)
                results.append(case.run(*late, **sequences))
        torch.cuda.synchronize()
    for got, (*_, wanted) in zip(results, jobs, strict=True):
        expect_same_bits(got, wanted)


REPLAYS = {
    "dense": [{}, {}, {}],
    "padded": [
        {"q_lengths": [150, 1], "k_lengths": [7, 333]},
        {"q_lengths": [0, 150], "k_lengths": [333, 200]},
    ],
    "packed": [
        packing([1, 1, 1], tail=897),
        packing([300, 300, 300]),
        packing([0, 899, 0], [5, 600, 294], tail=1),
    ],
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "layout", "index_dtype"),
    [
        ("dense", "dense", None),
        ("padded", "dense", torch.int32),
        ("packed", "dense", torch.int32),
        ("packed", "unaligned", torch.int64),
    ],
    ids=str,
)
def test_graph_replays_follow_the_inputs_and_offsets(kind, layout, index_dtype, lending):
    cases = [
        Case("cuda", torch.bfloat16, causal=True, seed=seed, **fields)
        for seed, fields in enumerate(REPLAYS[kind])
    ]
    inputs = [lay_out(x, LAYOUTS[layout]) for x in cases[0].inputs()]
    sequences = {name: x.to(index_dtype) for name, x in cases[0].sequences().items()}
    cases[0].run(*inputs, **sequences)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = cases[0].run(*inputs, **sequences)
    for case in cases * 2:
        fresh = (*case.inputs(), *case.sequences().values())
        for held, values in zip((*inputs, *sequences.values()), fresh, strict=True):
            held.copy_(values)
        for result in results:
            result.fill_(torch.nan)
        graph.replay()
        check(case, inputs, results)


@pytest.mark.gpu
def test_host_offsets_are_refused_in_a_graph():
    """A replay would copy them again from memory that is long gone."""
    x = torch.ones(8, 1, 64, dtype=torch.bfloat16, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        doubled = x + x
        with pytest.raises(ValueError, match="q_offsets is on the host"):
            cattn.packed_attention(doubled, x, x, [0, 8])


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_converting_offsets_never_waits():
    x = torch.ones(8, 1, 64, dtype=torch.bfloat16, device="cuda")
    forms = [[0, 3, 8], torch.tensor([0, 3, 8]), torch.tensor([0, 3, 8], device="cuda")]
    torch.cuda.set_sync_debug_mode("error")
    try:
        outs = [cattn.packed_attention(x, x, x, offsets) for offsets in forms]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(out, x) for out in outs)


@pytest.mark.gpu
def test_a_gpu_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check(Case("cuda:1", torch.bfloat16, **KINDS["packed"]))
    assert torch.cuda.current_device() == 0
