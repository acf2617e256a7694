"""The statistics of a case or of a step on a cache, and their judgement by the accuracy rule."""

import torch

import cattn
from harness.accuracy import check, expect_none, expect_within, gathering, naming, on_own_cores
from harness.caches import Served, enumerate_tokens, guarded_allocations
from harness.reference import tile_of
from oracle.passes import Forward
from oracle.rule import bounded_ratios, lse_ratios
from oracle.statistics import Statistics
from oracle.tile import Tile


def some_queries(count):
    """Runs across tiles, single ones, a repeat, and one that counts from the end."""
    wanted = [0, 1, 2, count // 2, *range(60, 68), *range(126, 131), 1]
    return [query for query in wanted if query < count] + [-1] * (count > 0)


def asking_for_all(queries):
    return {"return_row_max": True, "return_key_totals": True, "return_weights": queries}


def _judge(tile, q_places, k_places, queries, row_max, key_totals, weights):
    """The places are the batch and the token of each of the tile's used queries and keys. The
    statistics have their batch axes, and are judged as wholes: all else in them must be 0."""
    forward = Forward(tile)
    exact = Statistics(forward)

    def placed(padded, tokens, places, like, unused):
        """From [sequences, heads, tokens, 1] to [batch, heads, tokens]."""
        result = torch.full_like(like, unused, dtype=torch.float64)
        result.mT[places] = padded[..., 0].mT[tokens.padded]
        return result

    def chosen_rows(padded):
        result = torch.zeros_like(weights, dtype=torch.float64)
        for n, query in enumerate(queries):
            for used in (q_places[1] == query % row_max.shape[2]).nonzero()[:, 0].tolist():
                sequence, index = (x[used] for x in tile.queries.padded)
                columns = k_places[1][tile.keys.padded[0] == sequence]
                result[q_places[0][used], :, n, columns] = padded[
                    sequence, :, index, : len(columns)
                ]
        return result

    assert {x.dtype for x in (row_max, key_totals, weights)} == {torch.float32}
    with gathering() as attempt:
        with attempt():
            wanted = placed(exact.row_max, tile.queries, q_places, row_max, -torch.inf)
            magnitude = placed(forward.magnitude, tile.queries, q_places, row_max, 0)
            found = lse_ratios(tile.problem, wanted, magnitude, row_max)
            expect_within(found, "row_max's error", row_max, wanted)
        with attempt():
            wanted, bound = (
                placed(x, tile.keys, k_places, key_totals, 0)
                for x in (exact.key_totals, exact.key_totals_bound)
            )
            found = bounded_ratios(wanted, bound, key_totals)
            expect_within(found, "key_totals' error", key_totals, wanted)
        with attempt():
            wanted, bound = chosen_rows(exact.weights), chosen_rows(exact.weights_bound)
            expect_within(bounded_ratios(wanted, bound, weights), "weights' error", weights, wanted)
            expect_none(weights > 1, "a weight is above 1", weights)


def find_statistics(case, inputs, queries):
    """cattn's out, lse, row_max, key_totals and weights, with the batch axis of 1 that packed
    inputs have here. They and the workspace arrive full of NaN."""
    attend = cattn.packed_attention if case.packed else cattn.attention
    options = case.options() | asking_for_all(queries) | {"out_dtype": case.out_dtype}
    with naming(case), guarded_allocations(case.device):
        results = attend(*(x[0] if case.packed else x for x in inputs), return_lse=True, **options)
    return [x[None] if case.packed else x for x in results]


def check_statistics(case, inputs=None, queries=None, results=None, *, dequantized=False):
    """Judges all five results of `find_statistics`, and returns them."""
    q, k, _ = inputs = inputs or case.inputs()
    queries = some_queries(case.queries) if queries is None else queries
    results = results or find_statistics(case, inputs, queries)
    out, lse, row_max, key_totals, weights = results
    check(case, inputs, (out, lse), dequantized=dequantized)
    with naming(case), on_own_cores():
        assert row_max.shape == lse.shape
        assert key_totals.shape == (len(k), case.kv_heads, case.keys)
        assert weights.shape == (len(q), case.heads, len(queries), case.keys)
        tile = tile_of(case, *inputs, dequantized=dequantized)
        _judge(tile, tile.queries.places, tile.keys.places, queries, *results[2:])
    return results


def check_step_statistics(step, queries=None):
    """Likewise for a `Step`, or for one that is `Served` already."""
    served = step if isinstance(step, Served) else Served(step)
    step, is_packed = served.step, len(served.q_shape) == 1
    queries = some_queries(served.q_shape[-1]) if queries is None else queries
    out, lse, row_max, key_totals, weights = results = served.run(**asking_for_all(queries))
    served.check((out, lse))
    with naming(step), on_own_cores():
        table = served.arguments.get("page_table")
        rows = served.cache_shape[1] * (1 if table is None else table.shape[1])
        assert row_max.shape == lse.shape
        assert key_totals.shape == (served.count, step.kv_heads, rows)
        assert weights.shape == (*lse.shape[:-1], len(queries), rows)
        sequence, index = enumerate_tokens(step.keys)
        starts = torch.tensor(step.k_starts or [0] * served.count)
        q_places = served.q_places
        if is_packed:
            q_places = torch.zeros_like(q_places[0]), q_places[0]
            row_max, weights = row_max[None], weights[None]
        k_places = sequence, starts[sequence] + index
        places = (tuple(x.to(step.device) for x in each) for each in (q_places, k_places))
        _judge(Tile(served.problem()), *places, queries, row_max, key_totals, weights)
    return results
