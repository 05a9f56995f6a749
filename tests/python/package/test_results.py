"""The forms that a result takes."""

import datafusion_lance as dl
import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from IPython.core.formatters import DisplayFormatter

ENDLESS = "SELECT value FROM range(9000000000000)"


def test_other_libraries_compute_on_results_without_casts(db):
    db.sql("CREATE TABLE t AS SELECT * FROM (VALUES (1, 'tea'), (2, NULL), (3, 'jam')) v(id, s)")
    result = db.sql("SELECT id, s, [s] AS list, {'s': s} AS struct FROM t")
    for table in [result.to_arrow(), pa.table(result), result.to_reader().read_all()]:
        assert "view" not in str(table.schema)
        assert table.filter(pc.field("s") == "jam").sort_by("s").num_rows == 1
    for frame in [result.to_pandas(), pd.DataFrame.from_arrow(result)]:
        assert frame["s"].str.upper().dropna().tolist() == ["TEA", "JAM"]
    for frame in [result.to_polars(), pl.DataFrame(result)]:
        assert frame["struct"].struct.field("s").str.to_uppercase().to_list() == [
            "TEA",
            None,
            "JAM",
        ]
    assert duckdb.sql("SELECT max(s) FROM result").fetchall() == [("tea",)]


def test_no_rows_and_repeated_names(db):
    result = db.sql("SELECT *, 1 AS value_1 FROM range(0) a, range(0) b")
    names = ["value", "value_2", "value_1"]
    assert result.columns == result.to_arrow().column_names == result.to_polars().columns == names
    assert result.to_pandas().shape == (0, 3)


def test_pandas_keeps_large_integers_beside_nulls(db):
    frame = db.sql("SELECT * FROM (VALUES (9007199254740993, 1), (NULL, 2)) v(a, b)").to_pandas()
    assert frame["a"].tolist() == [9007199254740993, pd.NA]
    assert frame["b"].dtype == "int64"


def test_pandas_keeps_large_integers_in_a_list_with_nulls(db):
    frame = db.sql("SELECT [9007199254740993, NULL] AS a, [1, 2] AS b").to_pandas()
    assert frame["a"][0].tolist() == [9007199254740993, None]
    assert frame["b"][0].dtype == "int64"


def test_pandas_takes_a_time_with_nanoseconds(db):
    frame = db.sql("SELECT TIME '01:02:03.123456789' AS t").to_pandas()
    assert frame["t"][0].isoformat() == "01:02:03.123456"


def test_polars_is_not_given_a_decimal_that_it_panics_on(db):
    with pytest.raises(dl.NotSupportedError, match="38 digits"):
        db.sql("SELECT ? AS n", [10**40]).to_polars()


def test_a_stream_that_failed_never_seems_to_end(db):
    result = db.sql("SELECT value AS k, 1 / value AS n FROM range(3)")
    for items in [result.to_reader(), result.to_reader(2), result.group_by_stream("k")]:
        with pytest.raises(dl.DataError, match="zero"):
            next(items)
        with pytest.raises(dl.DataError, match="run it again"):
            next(items)


def test_a_reader_streams(db):
    assert db.sql(ENDLESS).to_reader(batch_size=10_000).read_next_batch().num_rows == 10_000
    assert pa.RecordBatchReader.from_stream(db.sql(ENDLESS)).read_next_batch().num_rows > 0
    batches = list(db.sql("SELECT * FROM range(20000) ORDER BY 1").to_reader(batch_size=7000))
    assert [len(batch) for batch in batches] == [7000, 7000, 6000]
    assert pa.Table.from_batches(batches)["value"].to_pylist() == list(range(20000))


def test_an_error_in_a_stream_reaches_its_reader(db):
    result = db.sql("SELECT CAST(chr(0) || value AS INT) AS n FROM range(3)")
    with pytest.raises(dl.DataError, match="Cannot cast"):
        result.to_reader().read_all()
    with pytest.raises(pa.ArrowInvalid, match="Cannot cast"):
        pa.table(result)
    with pytest.raises(dl.DataError, match="NUL"):
        db.sql('SELECT 1 AS "\0"').to_arrow()


def test_a_table_in_a_terminal(db, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    db.sql(f"SELECT value AS n, chr(27) || repeat('x', 99) AS text FROM ({ENDLESS})").show(1)
    assert capsys.readouterr().out == (
        "+---+------------------------+\n"
        "| n | text                   |\n"
        "+---+------------------------+\n"
        "| 0 | \\u{1b}xxxxxxxxxxxxxxx… |\n"
        "| … | …                      |\n"
        "+---+------------------------+\n"
    )
    assert repr(db.sql("CREATE TABLE t (a INT)")) == "Done"


def test_a_notebook_shows_values_as_text_and_runs_the_query_once(db):
    db.register("once", pa.table({"<i>": ["<script>alert(1)</script>"] * 30}).to_reader())
    shown, _ = DisplayFormatter().format(db.sql("SELECT * FROM once"))
    assert shown["text/html"].count("<td>&lt;script&gt;alert(1)&lt;/script&gt;</td>") == 20
    assert "<th>&lt;i&gt;</th>" in shown["text/html"] and "…" in shown["text/html"]
    assert "| <script>" in shown["text/plain"]


def test_groups(db):
    rows = "SELECT value / 9000 AS a, 'k' AS b, value FROM range(20000)"
    groups = db.sql(rows + " ORDER BY a").group_by_stream("b", "a")
    found = [(key, len(group), group.to_pandas()["value"].min()) for key, group in groups]
    assert found == [(("k", 0), 9000, 0), (("k", 1), 9000, 9000), (("k", 2), 2000, 18000)]
    key, group = next(db.sql(f"SELECT value / 2 AS k, value FROM ({ENDLESS})").group_by_stream("k"))
    assert (key, group.fetchall()) == ((0,), [(0,), (1,)])
    with pytest.raises(dl.DatabaseError, match="sorted by its key"):
        list(db.sql("SELECT value % 3 AS k FROM range(9)").group_by_stream("k"))


def test_no_other_package_is_needed(python):
    printed = python("""
        import sys
        assert not {"numpy", "pandas", "polars", "pyarrow"} & set(sys.modules)
        sys.modules["pyarrow"] = sys.modules["pandas"] = None
        db = dl.connect()
        db.sql("CREATE TABLE t AS SELECT ? AS a", ["tea"])
        result = db.sql("SELECT * FROM t")
        print(result.fetchall(), result.to_polars().rows())
        try:
            result.to_arrow()
        except ImportError as error:
            print(error)
    """)
    assert printed == "[('tea',)] [('tea',)]\nthis needs pyarrow: pip install pyarrow\n"
