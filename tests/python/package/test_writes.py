"""`write_dataset`, staged transactions and scan tasks."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import datafusion_lance as dl
import lance
import pyarrow as pa
import pytest


def numbers(*span):
    return pa.table({"n": pa.array(range(*span), pa.int64())})


def test_modes_and_options(tmp_path):
    uri = tmp_path / "t.lance"
    assert dl.write_dataset(numbers(10), uri, max_rows_per_file=4, enable_stable_row_ids=True) == 1
    assert dl.write_dataset(numbers(10, 12), uri, "append", transaction_properties={"a": "b"}) == 2
    dataset = lance.dataset(uri)
    assert dataset.to_table() == numbers(12) and dataset.has_stable_row_ids
    assert [fragment.count_rows() for fragment in dataset.get_fragments()] == [4, 4, 2, 2]
    assert dataset.read_transaction(2).transaction_properties["a"] == "b"
    for arguments, message in [
        ({}, "already exists"),
        ({"mode": "upsert"}, "mode is"),
        ({"mode": "append", "max_rows": 1}, "unknown option"),
    ]:
        with pytest.raises(dl.DatabaseError, match=message):
            dl.write_dataset(numbers(1), uri, **arguments)
    assert dl.write_dataset(pa.table({"s": ["a", "b"]}), uri, "overwrite", partitioned_by="s") == 3
    assert len(lance.dataset(uri).get_fragments()) == 2


def test_transactions_from_other_processes_commit_as_one_version(tmp_path):
    uri = tmp_path / "t.lance"
    dl.write_dataset(numbers(1), uri)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        parts = [numbers(1, 4), numbers(4, 9)]
        staged = list(pool.map(partial(dl.stage, uri=uri, mode="append"), parts))
    assert [(part.num_rows, part.read_version) for part in staged] == [(3, 1), (5, 1)]
    assert lance.dataset(uri).count_rows() == 1
    assert dl.commit(staged, uri) == dl.commit(pickle.loads(pickle.dumps(staged)), uri) == 2
    assert lance.dataset(uri).to_table() == numbers(9)
    with pytest.raises(dl.DatabaseError, match="cannot be aborted"):
        dl.abort(staged[0], uri)
    with pytest.raises(dl.DatabaseError):
        dl.Transaction.from_bytes(staged[0].to_bytes()[:-1])


def test_a_conflicting_transaction_can_be_aborted(db, tmp_path):
    dl.write_dataset(numbers(1), "t.lance")
    staged = dl.stage(numbers(5), "t.lance", "append")
    db.sql("ALTER TABLE t ALTER COLUMN n TYPE VARCHAR")
    with pytest.raises(dl.ConflictError):
        dl.commit(staged, "t.lance")
    files = len(list(tmp_path.glob("t.lance/data/*")))
    dl.abort(staged, "t.lance")
    assert len(list(tmp_path.glob("t.lance/data/*"))) == files - 1


def test_a_commit_whose_history_is_gone_has_an_unknown_outcome(db):
    dl.write_dataset(numbers(1), "t.lance")
    staged = dl.stage(numbers(5), "t.lance", "append")
    dl.commit(staged, "t.lance")
    db.sql("OPTIMIZE t")
    db.sql("INSERT INTO t VALUES (7)")
    db.sql("VACUUM t WITH (retain_n_versions = 1)")
    with pytest.raises(dl.OutcomeUnknownError):
        dl.commit(staged, "t.lance")
    assert db.sql("SELECT count(*) FROM t").fetchall() == [(7,)]


def test_scan_tasks(db):
    dl.write_dataset(numbers(30), "t.lance", max_rows_per_file=10)
    table = dl.LanceTableProvider("t.lance")
    tasks = table.scan_tasks("n >= 12.5", columns=["n"])
    assert [(task.fragment_id, task.bounds) for task in tasks] == [
        (1, {"n": (10, 19)}),
        (2, {"n": (20, 29)}),
    ]
    task = pickle.loads(pickle.dumps(tasks[0]))
    assert (task.version, task.row_ranges, task.num_rows) == (1, [(0, 10)], 10)
    assert (len(table.scan_tasks(limit=5)), table.scan_tasks("false")) == (1, [])
    with pytest.raises(dl.ProgrammingError):
        table.scan_tasks("n > 1 ORDER BY n")

    db.register("latest", table)
    db.sql("INSERT OVERWRITE latest VALUES (1)")
    part = dl.LanceTableProvider("t.lance", version=task.version, fragments=[task.fragment_id])
    db.register("part", part)
    assert db.sql("SELECT * FROM part").to_arrow() == numbers(10, 20)
