"""How a sequence is dealt out to ranks, cut into kernel calls and merged. No rank is started."""

import itertools
import random
import weakref

import pytest
import torch

from cattn.distributed._partition import Partition
from cattn.distributed._parts import Parts
from cattn.distributed._schedule import plan_steps
from harness import SWEEP
from harness.process import run_python

CAUSAL = (None, 0)
DOCUMENTS = [1900, 37, 0, 410, 1, 1203, 545]


def partition_of(sizes, ranks, order="zigzag"):
    return Partition([0, *itertools.accumulate(sizes)], ranks, order)


def steps_of(partition, window):
    cpu = torch.device("cpu")
    return [plan_steps(partition, rank, window, cpu) for rank in range(partition.ranks)]


def tokens_of(partition, rank):
    pieces = itertools.chain(*partition.pieces[rank].values())
    return torch.tensor([i for x in pieces for i in range(x.begin, x.end)], dtype=torch.long)


def band(queries, keys, window):
    left, right = (10**9 if bound is None else bound for bound in window or (None, None))
    distance = torch.arange(keys) - torch.arange(queries)[:, None]
    return (-left <= distance) & (distance <= right)


def sequences_of(call):
    """Each one's first query and first key in their shards, and its visible pairs."""
    sides = []
    for side, rows in (("q", call.queries), ("k", call.keys)):
        offsets = call.options.get(f"{side}_offsets", [0])
        lengths = call.options.get(f"{side}_lengths", [rows.stop - rows.start])
        sides.append(
            [(rows.start + int(x), int(n)) for x, n in zip(offsets, lengths, strict=False)]
        )
    for (i, queries), (j, keys) in zip(*sides, strict=True):
        yield i, j, band(queries, keys, call.options["window"])


def work_of(step):
    return sum(int(pairs.sum()) for call in step.calls for _, _, pairs in sequences_of(call))


def test_each_visible_pair_is_computed_once_and_no_other():
    for seed in range(150 * SWEEP):
        pick = random.Random(seed).choice
        sizes = [pick([0, 1, 2, *range(0, 70, 3)]) for _ in range(pick([1, 1, 2, 5]))]
        window = tuple(pick([None, 0, pick(range(12)), pick(range(70))]) for _ in "lr")
        partition = partition_of(sizes, pick(range(1, 10)), pick(["zigzag", "contiguous"]))
        length, ranks = sum(sizes), partition.ranks
        tokens = [tokens_of(partition, rank) for rank in range(ranks)]
        assert sorted(torch.cat(tokens).tolist()) == list(range(length))
        assert partition.lengths == [len(range(rank, length, ranks)) for rank in range(ranks)]

        counts, plans = torch.zeros(length, length), steps_of(partition, window)
        for rank, steps in enumerate(plans):
            own = [i for x in steps[0].calls if x.is_own for i in range(length)[x.queries]]
            assert own == list(range(len(tokens[rank])))
            for distance, step in enumerate(steps):
                serving = plans[step.source][distance]
                assert (serving.target, serving.served) == (rank, [x.keys for x in step.calls])
                for i, j, pairs in itertools.chain(*map(sequences_of, step.calls)):
                    queries, keys = tokens[rank][i:], tokens[step.source][j:]
                    counts[queries[: len(pairs), None], keys[: pairs.shape[1]]] += pairs
        wanted = torch.block_diag(*(band(size, size, window) for size in sizes))
        assert counts.equal(wanted.float()), (sizes, ranks, window)


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
@pytest.mark.parametrize("sizes", [[4096], [4001], DOCUMENTS], ids=["even", "uneven", "packed"])
def test_causal_work_is_balanced_in_every_step_of_one_call(sizes, ranks):
    plans = steps_of(partition_of(sizes, ranks), CAUSAL)
    assert all(len(step.calls) == 1 for steps in plans for step in steps)
    work = [work_of(step) for steps in plans for step in steps]
    assert sum(work) == sum(size * (size + 1) // 2 for size in sizes)
    assert max(work) < 1.02 * min(work)


def test_contiguous_shards_leave_the_last_rank_most_of_the_causal_work():
    plans = steps_of(partition_of([400], 4, "contiguous"), CAUSAL)
    assert [sum(map(work_of, steps)) for steps in plans] == [5050, 15050, 25050, 35050]


def test_the_calls_of_a_step_do_not_grow_with_the_documents():
    sizes = random.Random(0).choices(range(600), k=200)
    for window in [(50, 0), (300, 20), (None, None)]:
        plans = steps_of(partition_of(sizes, 4), window)
        assert max(len(step.calls) for steps in plans for step in steps) <= 7


def test_a_long_ring_holds_four_parts_at_most():
    parts, rows, made, alive = Parts(5), slice(0, 5), [], []
    for step in range(20):
        parts.make_room(rows)
        out = torch.full((1, 5, 2, 8), float(step))
        parts.add(rows, step == 0, out, torch.zeros(1, 2, 5))
        made.append(weakref.ref(out))
        alive.append(sum(part() is not None for part in made))
    assert max(alive) == 4
    out, lse = torch.empty(1, 5, 2, 8), torch.empty(1, 2, 5)
    parts.finish(out, lse)
    torch.testing.assert_close(
        (out, lse.exp()), (torch.full_like(out, 9.5), torch.full_like(lse, 20))
    )


def test_only_the_subpackage_imports_torch():
    run_python("import sys, cattn; assert not {'torch', 'cattn.distributed'} & set(sys.modules)")
