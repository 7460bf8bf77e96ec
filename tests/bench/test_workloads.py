from types import SimpleNamespace

import numpy as np
import pytest

from bench import __main__ as driver
from bench.cases import select
from bench.workloads import data
from bench.workloads.keyed import Keyed
from bench.workloads.steps import StepBatch, TableStep
from bench.workloads.training import Dlrm


@pytest.mark.parametrize("rows", [3, 4096, 300_000])
@pytest.mark.parametrize("skew", [0, 0.5, 1, 1.05, 2])
def test_zipf_ranks_follow_the_exact_distribution(rows, skew):
    evenly_spaced = SimpleNamespace(random=lambda count: (np.arange(count) + 0.5) / count)
    ranks = data.zipf_ranks(evenly_spaced, rows, 200_000, skew)
    weights = np.arange(1, rows + 1.0) ** -skew
    firsts = np.unique(np.geomspace(1, rows, 20).astype(int)) - 1
    expected = np.add.reduceat(weights, firsts) / weights.sum() * len(ranks)
    observed = np.add.reduceat(np.bincount(ranks - 1, minlength=rows), firsts)
    assert ranks.max() <= rows
    assert observed == pytest.approx(expected, abs=1.01)


def test_hot_rows_are_spread_over_the_table():
    counts = np.bincount(data.random_ids(np.random.default_rng(0), 100_000, 100_000, 1.05))
    assert np.argsort(-counts)[:3].tolist() == [0, 35761, 71522]


def test_a_table_is_filled_alike_by_any_number_of_threads(monkeypatch):
    tables = []
    for threads in "1", "3":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        tables.append(data.fill_table(np.full((10_000, 3), np.nan, np.float32)))
    assert np.isfinite(tables[0]).all()
    assert np.array_equal(*tables)


def test_batches_repeat_across_processes_and_differ_across_ranks_and_numbers():
    step = TableStep().shrunk()
    first, again, other_rank = step.batches(0), step.batches(0), step.batches(1)
    assert np.array_equal(first[3].dout, again[3].dout)
    assert len({batch.ids.tobytes() for batch in first + other_rank}) == 16


def test_ragged_bags_keep_the_number_of_ids():
    batch = TableStep(size=500, bag=32, ragged=True, id_dtype="int32").batch(np.random.default_rng(0))
    lengths = np.diff(batch.offsets)
    assert (len(lengths), lengths.sum(), lengths.min()) == (500, len(batch.ids), 0)
    assert batch.ids.shape == (16_000,)
    assert batch.ids.dtype == batch.offsets.dtype == np.int32


def test_traffic_counts_a_repeated_row_once():
    step = TableStep(rows=(10,), width=4, size=3, optimizer="adam", dtype="float16")
    batch = StepBatch(np.array([7, 7, 2]), None, np.zeros((3, 4)))
    gathered, out_and_dout, table, state = 2 * 8, 2 * 3 * 8, 2 * 2 * 8, 2 * 2 * 32
    assert step.units(batch) == {"id": 3, "byte": gathered + out_and_dout + table + state}
    assert step.held_bytes() == 10 * (8 + 32)


def test_the_dlrm_interacts_each_pair_of_vectors_once():
    assert Dlrm().top == (16 + 27 * 26 // 2, 512, 256, 1)
    assert Dlrm(rows=(5, 5)).pairs.tolist() == [3, 6, 7]


def test_selection_matches_whole_parts_of_names():
    def names(*terms):
        return [case.name for case in select(terms, cores=6)]

    assert names("adam/bag-zipf") == ["steps/bag-zipf/adam"]
    assert names("steps/sgd") == [
        f"steps/{name}/sgd" for name in ("lookup-zipf", "lookup-uniform", "bag-zipf", "criteo26")
    ]
    assert names("segment-m*", "mlp") == ["training/mlp", "ops/segment-max"]
    assert [case.threads for case in select(["sweeps/threads"], cores=6)] == [1, 2, 4, 6]
    assert len(set(names())) == len(names())
    with pytest.raises(ValueError, match="no case matches 'bag'"):
        names("steps", "bag")


def test_the_help_and_the_quick_run_leave_out_no_suite():
    everything, quick = select((), 2), select(driver.QUICK_SELECTION, 2)
    suites = {case.name.split("/")[0] for case in everything}
    assert suites == {case.name.split("/")[0] for case in quick}
    assert all(f"\n  {suite} " in driver.__doc__ for suite in suites)
    assert {type(case.workload) for case in quick} == {type(case.workload) for case in everything}


def test_a_growing_keyed_table_meets_each_key_once_in_a_period():
    work, seen = Keyed(grows=True).shrunk(), []
    trial = work.trial(work.batches(), np.asarray, lambda keys, _: seen.extend(keys), seen.clear, np.asarray)
    for number in range(2 * work.period):
        trial.methods[""](number % 8)
    assert len(set(seen)) == len(seen) == work.period * work.size >= work.rows[0]
