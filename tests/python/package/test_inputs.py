"""Python's tables in SQL."""

# ruff: noqa: F841 (SQL reads the variables)

import gc
import weakref

import datafusion_lance as dl
import duckdb
import lance
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest

TABLE = pa.table({"id": [1, 2, 3], "name": ["a", None, "a text of more than twelve bytes"]})
ROWS = [tuple(row.values()) for row in TABLE.to_pylist()]


class Exporter:
    """Offers the stream of another object, and nothing else. It takes no weak reference."""

    __slots__ = ("inner",)

    def __init__(self, inner):
        self.inner = inner

    def __arrow_c_stream__(self, requested_schema=None):
        return self.inner.__arrow_c_stream__(requested_schema)


KINDS = {
    "pandas": TABLE.to_pandas,
    "polars": lambda: pl.DataFrame(TABLE),
    "lazy": lambda: pl.DataFrame(TABLE).lazy(),
    "table": lambda: TABLE,
    "batch": lambda: TABLE.to_batches()[0],
    "dataset": lambda: pyarrow.dataset.dataset(TABLE),
    "duckdb": lambda: duckdb.from_arrow(TABLE),
    "exporter": lambda: Exporter(TABLE),
    "pylance": lambda: lance.write_dataset(TABLE, "theirs"),
    "pylance in memory": lambda: lance.write_dataset(TABLE, "memory://t"),
    "result": lambda: dl.connect().sql('SELECT * FROM "TABLE"'),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_table_goes_in_three_ways(db, kind):
    frame = KINDS[kind]()
    db.sql("CREATE TABLE t AS SELECT * FROM frame")
    db.register("Named", frame)
    dl.write_dataset(frame, "u.lance")
    for name in ["frame", "t", "Named", "u"]:
        assert db.sql(f"SELECT * FROM {name}").fetchall() == ROWS
    with pytest.raises(dl.DatabaseError):
        db.sql("DELETE FROM frame")
    assert db.sql("SELECT count(*) FROM frame").fetchall() == [(3,)]


def test_a_large_frame_keeps_its_order_and_is_not_copied(db):
    numbers = pa.table({"n": np.arange(100_000)})
    result = db.sql("SELECT * FROM numbers").to_arrow()
    assert result["n"].chunk(0).buffers()[1].address == numbers["n"].chunk(0).buffers()[1].address
    assert db.sql("SELECT n + 0 AS n FROM numbers WHERE n >= 0").to_arrow() == result == numbers
    db.sql("CREATE TABLE t AS SELECT * FROM numbers")
    assert db.sql("SELECT * FROM t").to_arrow() == numbers


def test_which_variable_a_name_means(db):
    sales, myFrame, twice, Twice, TWICE = TABLE, TABLE, "text", TABLE, TABLE
    db.sql("CREATE TABLE sales AS SELECT 7 AS stored")
    assert db.sql("SELECT * FROM sales").fetchall() == [(7,)]
    assert db.sql("SELECT * FROM myFrame").fetchall() == ROWS
    assert db.execute('SELECT * FROM "TABLE"').fetchall() == ROWS
    assert db.sql("DESCRIBE myFrame").fetchall()[0][0] == "id"
    with pytest.raises(dl.ProgrammingError, match="Twice or TWICE"):
        db.sql("SELECT * FROM twice")
    for name in ["information_schema.myframe", "pytest", "Exporter"]:
        with pytest.raises(dl.ProgrammingError, match="not found"):
            db.sql(f"SELECT * FROM {name}")


def test_a_name_never_reads_the_variable_of_another_case(db):
    df, DF = TABLE, TABLE.slice(2)
    with pytest.raises(dl.ProgrammingError, match="DF or df"):
        db.sql("SELECT * FROM DF")
    assert db.sql("SELECT 'DF', count(*) FROM df -- DF").fetchall() == [("DF", 3)]
    assert db.sql('SELECT count(*) AS DF FROM "df"').fetchall() == [(3,)]
    assert db.sql('SELECT df.id FROM df JOIN "DF" USING (id)').fetchall() == [(3,)]


@pytest.mark.parametrize("dtype", ["int64", "float32", "Int64", "category", "datetime64[us]"])
def test_a_later_change_to_a_pandas_frame_is_not_seen(db, dtype):
    frame = pd.DataFrame({"a": pd.Series([1, 2]).astype(dtype)})
    result = db.sql("SELECT * FROM frame")
    db.register("named", frame)
    rows, table = result.fetchall(), result.to_arrow()
    gc.collect()
    frame.loc[0, "a"] = frame.loc[1, "a"]
    assert result.fetchall() == db.sql("SELECT * FROM named").fetchall() == rows
    assert table["a"].to_pylist() == [a for (a,) in rows]
    assert db.sql("SELECT * FROM frame").fetchall() == [rows[1]] * 2


def test_a_pandas_frame_is_not_copied(db):
    frame = pd.DataFrame({"n": np.arange(1000)})
    column = db.sql("SELECT * FROM frame").to_arrow()["n"].chunk(0)
    assert column.buffers()[1].address == frame["n"].to_numpy().ctypes.data


def test_polars_columns_of_no_type(db):
    frame = pl.DataFrame({"a": [None], "b": [[]], "c": [{"d": None}]})
    assert db.sql("SELECT * FROM frame").fetchall() == [(None, [], {"d": None})]


@pytest.mark.parametrize(
    "frame",
    [
        pl.DataFrame({"a": pl.Series([object()], dtype=pl.Object)}),
        pl.DataFrame({"a": pl.Series([1], dtype=pl.Int128)}),
        pd.DataFrame({"a": [2**70]}),
        pd.DataFrame({"a": pd.arrays.SparseArray([1, 0])}),
    ],
)
def test_a_column_that_arrow_cannot_hold_is_refused(db, frame):
    with pytest.raises(dl.DataError, match="cannot read the"):
        db.sql("SELECT * FROM frame")


def test_a_result_holds_only_the_variables_that_it_names(db):
    def query():
        used, unused = TABLE.slice(1), TABLE.slice(2)
        return db.sql("SELECT count(*) FROM used"), weakref.ref(unused)

    result, unused = query()
    gc.collect()
    assert (result.fetchall(), unused()) == ([(2,)], None)


def test_two_values_of_one_variable_stay_apart(db):
    frame = pa.table({"n": [1]})
    first = db.sql("SELECT (SELECT max(n) FROM frame) AS n")
    frame = pa.table({"n": [2]})
    second = db.sql("SELECT (SELECT max(n) FROM frame) AS n")
    assert db.sql("SELECT * FROM first, second").fetchall() == [(1, 2)]


def test_register(db):
    db.sql("CREATE TABLE stored (a INT)")
    db.register("t", TABLE)
    db.register("t", TABLE.slice(2))
    assert db.sql("SELECT id FROM t").fetchall() == [(3,)]
    db.unregister("t")
    for call, message in [
        (lambda: db.sql("SELECT * FROM t"), "not found"),
        (lambda: db.unregister("t"), "no table"),
        (lambda: db.unregister("stored"), "stored table"),
        (lambda: db.register("stored", TABLE), "stored table"),
        (lambda: db.register("t", [1]), "list is not a table"),
        (lambda: db.register("t", pa.chunked_array([[1]])), "as a table"),
    ]:
        with pytest.raises(dl.ProgrammingError, match=message):
            call()


def test_only_a_named_pandas_index_is_a_column(db):
    frame = pd.DataFrame({"a": [1, 2]}).iloc[[1]]
    assert db.sql("SELECT * FROM frame").fetchall() == [(2,)]
    frame = frame.rename_axis("key")
    assert db.sql("SELECT key, a FROM frame").fetchall() == [(1, 2)]
    frame = frame.set_index(pd.Index([7]), append=True)
    assert db.sql("SELECT * FROM frame").columns == ["a", "key"]
    assert frame.index.nlevels == 2
    frame = pd.DataFrame({"a": [1, "x"]})
    with pytest.raises(dl.DataError, match="pandas frame"):
        db.sql("SELECT * FROM frame")


@pytest.mark.parametrize("wrap", [lambda reader: reader, Exporter])
@pytest.mark.parametrize("first", ["SELECT * FROM once", "SELECT * FROM once LIMIT 1"])
def test_a_one_shot_stream_is_an_error_the_second_time(db, wrap, first):
    once = wrap(TABLE.to_reader(max_chunksize=1))
    db.sql("DESCRIBE once")
    result = db.sql(first)
    assert result.fetchall()[0] == ROWS[0]
    gc.collect()
    db.register("again", once)
    for read in [
        result.fetchall,
        db.sql("SELECT count(*) FROM once").fetchall,
        db.sql("SELECT * FROM again").fetchall,
        lambda: dl.write_dataset(once, "t.lance"),
    ]:
        with pytest.raises(dl.ProgrammingError, match="only once"):
            read()


def test_a_one_shot_stream_cannot_join_itself(db):
    once = TABLE.to_reader()
    with pytest.raises(dl.ProgrammingError, match="only once"):
        db.sql("SELECT * FROM once a JOIN once b USING (id)").fetchall()


def test_a_stream_is_read_as_needed_and_its_error_commits_nothing(db, versions):
    made = []

    def batches():
        for n in range(1000):
            made.append(n)
            yield pa.record_batch({"n": [n] * 8192})
        raise RuntimeError("the source broke")

    schema = pa.schema({"n": pa.int64()})
    stream = pa.RecordBatchReader.from_batches(schema, batches())
    reader = db.sql("SELECT * FROM stream").to_reader()
    assert reader.read_next_batch()["n"][0].as_py() == 0
    assert len(made) < 100
    db.sql("CREATE TABLE t (n BIGINT)")
    stream = pa.RecordBatchReader.from_batches(schema, batches())
    with pytest.raises(dl.DataError, match="the source broke"):
        db.sql("INSERT INTO t SELECT * FROM stream WHERE n = 0")
    assert versions("t") == 1


def test_a_pylance_dataset_gets_our_scan_at_its_version(db):
    old = lance.write_dataset(TABLE, "theirs", max_rows_per_file=1)
    branch = lance.write_dataset(TABLE, old.create_branch("b"), mode="append")
    lance.write_dataset(TABLE.slice(2), "theirs", mode="append")
    filtered = lance.dataset("theirs", default_scan_options={"filter": "id = 3"})
    assert "LanceScanExec" in repr(db.sql("EXPLAIN SELECT * FROM old").fetchall())
    counts = "SELECT (SELECT count(*) FROM old) a, (SELECT count(*) FROM branch) b, count(*)"
    assert db.sql(counts + " FROM filtered").fetchall() == [(3, 6, filtered.to_table().num_rows)]


def test_a_pylance_dataset_is_not_mistaken_for_one_in_another_folder(db, monkeypatch):
    mine = lance.write_dataset(TABLE, "t.lance")
    lance.write_dataset(TABLE.slice(2), "other/t.lance")
    monkeypatch.chdir("other")
    with pytest.raises(dl.ProgrammingError, match="absolute path"):
        db.sql("SELECT * FROM mine")
