"""The methods of a GPU, with a stand-in for `torch.cuda` that works on the CPU."""

import gc
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

import cattn
from bench import timing
from bench.problem import Problem

CAUSAL = Problem(2, 40, 40, 4, 2, 16, causal=True)
REPLAY_SECONDS = 8.0


@pytest.fixture
def gpu(monkeypatch):
    """A replay writes again what the last call of cattn gave, while `gpu.works`."""
    gpu = SimpleNamespace(works=True, now=0.0, held=0, outputs=[])

    def attention(*tensors, right=cattn.attention, **options):
        gpu.outputs.append(out := right(*tensors, **options))
        gpu.held += out.nbytes + 64
        return out

    @contextmanager
    def capture(graph, stream):
        assert not gc.isenabled()
        yield
        out, saved = gpu.outputs[-1], gpu.outputs[-1].clone()

        def replay():
            gpu.now += REPLAY_SECONDS
            if gpu.works:
                out.copy_(saved)

        graph.replay = replay

    def mark():
        return SimpleNamespace(
            at=(at := gpu.now), synchronize=lambda: None, elapsed_time=lambda x: 1000 * (x.at - at)
        )

    cuda = SimpleNamespace(
        CUDAGraph=SimpleNamespace,
        graph=capture,
        memory_stats=lambda: {f"requested_bytes.all.{x}": gpu.held for x in ("current", "peak")},
        profiler=SimpleNamespace(profile=nullcontext),
        nvtx=SimpleNamespace(range=nullcontext),
        **dict.fromkeys(("current_stream", "synchronize", "reset_peak_memory_stats"), lambda: None),
    )
    monkeypatch.setattr(timing, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(timing, "_mark", mark)
    monkeypatch.setattr(cattn, "attention", attention)
    return gpu


@pytest.mark.parametrize(("cold", "copies"), [(False, 1), (True, 2)])
def test_a_graph_is_timed_for_each_call_and_must_do_its_work(gpu, statuses, cold, copies):
    assert statuses(replace(CAUSAL, cold=cold), method="burst") == ["ok"]
    assert statuses.entries["cattn"].seconds == [REPLAY_SECONDS / timing.CALLS_IN_GRAPH / copies]
    gpu.works = False
    assert statuses(replace(CAUSAL, cold=cold), method="burst") == ["wrong"]


def test_one_call_is_counted_with_its_memory_in_a_range_of_its_own(gpu, statuses):
    assert statuses(CAUSAL, "cattn", "plain", method="counted") == ["ok", "ok"]
    first, second = (entry.counts for entry in statuses.entries.values())
    assert first["extra bytes"] == 64 and first["range"] != second["range"]
