"""Parameters, and the Python objects that values come back as."""

import datetime as dt
import math
from decimal import Decimal
from zoneinfo import ZoneInfo

import datafusion_lance as dl
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

VALUES = [
    None,
    True,
    0,
    -(2**63),
    2**64 - 1,
    -1.5e-300,
    math.inf,
    "",
    "'); DROP TABLE t; -- $1 ? \\ \0 日本",
    b"\0\xff",
    dt.date(1, 1, 1),
    dt.datetime(9999, 12, 31, 23, 59, 59, 999999),
    dt.datetime(1969, 7, 20, 22, 17, 1, 5, ZoneInfo("Europe/Berlin")),
    dt.time(23, 59, 58, 1),
    dt.timedelta(days=-3, microseconds=1),
    Decimal("-0.00120"),
    Decimal("12345678901234567890123456789012345678901234567890.5"),
    [],
    [1, None, 3],
    [["a"], [], None],
    {"a": 1, "b": ["x"]},
]


@pytest.mark.parametrize("value", VALUES, ids=repr)
def test_a_value_comes_back_as_it_went_in(db, value):
    [(first, second)] = db.sql("SELECT ?, ?", [value, value]).fetchall()
    assert first == second == value
    assert type(first) is type(value)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (10**30, pa.scalar(Decimal(10**30))),
        (Decimal("1E+3"), pa.scalar(Decimal(1000))),
        (bytearray(b"a"), pa.scalar(b"a")),
        ((1, 2.5), pa.scalar([1.0, 2.5])),
        (np.int32(7), pa.scalar(7)),
        (np.bool_(True), pa.scalar(True)),
        (np.array([0.1, 2], np.float32), pa.scalar([0.1, 2], pa.list_(pa.float32()))),
        (np.array([[1, 2], [3, 4]]), pa.scalar([[1, 2], [3, 4]])),
        (np.datetime64(5, "ns"), pa.scalar(5, pa.timestamp("ns"))),
        (np.datetime64("2024-03-01"), pa.scalar(dt.date(2024, 3, 1))),
        (pd.Timestamp(-5), pa.scalar(-5, pa.timestamp("ns"))),
        (pd.NaT, pa.scalar(None)),
        (pd.NA, pa.scalar(None)),
    ],
    ids=repr,
)
def test_other_objects(db, value, expected):
    assert db.sql("SELECT ?", [value]).to_arrow()[0][0].equals(expected)


def test_three_spellings(db):
    assert db.sql("SELECT ? - ?, '?' -- ?", [5, -3]).fetchall() == [(8, "?")]
    assert db.sql("SELECT -$2, $1, $2 + 1", ["a", -3]).fetchall() == [(3, "a", -2)]
    assert db.sql("SELECT $Name, $b", {"Name": 1, "b": 2, "unused": 3}).fetchall() == [(1, 2)]
    assert db.sql("SELECT ?, 1.5 + ?", ["secret", 1]).columns == ["$1", "1_5 + $2"]


def test_parameters_go_wherever_values_do(db):
    db.sql("CREATE TABLE t AS SELECT ? AS id, CAST(? AS FLOAT[2]) AS v", [1, [0.0, 1.0]])
    db.sql("INSERT INTO t VALUES (?, ?)", [2, np.array([1, 0], np.float32)])
    db.sql("ALTER TABLE t ADD COLUMN price DOUBLE DEFAULT ?", [1.5])
    db.sql("UPDATE t SET price = $1 WHERE id = $2", [3.5, 2])
    merge = "MERGE INTO t USING (SELECT $id AS id) s ON t.id = s.id WHEN MATCHED THEN UPDATE"
    db.sql(merge + " SET price = price + $more", {"id": 1, "more": 0.25})
    assert db.sql("SELECT price FROM t ORDER BY id LIMIT ?", [5]).fetchall() == [(1.75,), (3.5,)]
    assert db.sql("SELECT id FROM t VERSION AS OF ?", [1]).fetchall() == [(1,)]
    assert db.sql("SELECT id FROM t WHERE id = ANY(?)", [[2, 9]]).fetchall() == [(2,)]
    assert "fragments=0/" in repr(db.sql("EXPLAIN SELECT * FROM t WHERE id = ?", [-9]).fetchall())

    search = "SELECT id FROM lance_vector_search(?, 'v', ?, k => ?)"
    db.register("left", db.sql(search, ["t", np.array([0.0, 0.9]), 1]))
    db.register("right", db.sql(search, ["t", np.array([0.9, 0.0]), 1]))
    both = 'SELECT (SELECT max(id) FROM "left"), (SELECT max(id) FROM "right")'
    assert db.sql(both).fetchall() == [(1, 2)]


def test_parameters_in_searches_and_loads(db):
    db.sql("CREATE TABLE t (id INT, v FLOAT[2], j JSON, b BLOB)")
    rows = [(n, np.array([n, 0], np.float32), f'{{"n": {n}}}', b"x" * n) for n in range(1, 4)]
    db.executemany("INSERT INTO t VALUES (?, ?, ?, ?)", rows)
    nearest = "SELECT j ->> ?, b, j -> 'n' FROM t ORDER BY array_distance(v, ?) LIMIT ?"
    values = ["n", np.array([2.2, 0], np.float32), 1]
    assert db.sql(nearest, values).fetchall()[0][:2] == ("2", b"xx")
    assert "LanceNearest" in repr(db.sql("EXPLAIN " + nearest, values).fetchall())
    everything = db.sql("SELECT *, j -> 'n' AS n FROM t")
    assert everything.to_pandas().shape == everything.to_polars().shape == (3, 5)

    db.sql("INSERT INTO t (id) REPLACE WHERE id = $1 VALUES ($1)", [3])
    changes = "SELECT _change_type, octet_length(b) FROM lance_changes(?, ?, ?) ORDER BY 1"
    assert db.sql(changes, ["t", 2, 3]).fetchall() == [("delete", 3), ("insert", None)]
    db.sql("ALTER TABLE t CREATE BRANCH b AS OF VERSION ?", [2])
    db.sql("OPTIMIZE t WHERE id > ? ORDER BY (id)", [-1])
    assert db.sql("SELECT count(b) FROM t.branch_b").fetchall() == [(3,)]


def test_a_persistent_view_takes_no_parameter_and_no_variable(db):
    db.register("registered", pa.table({"a": [1]}))
    variable = pa.table({"a": [1]})  # noqa: F841
    for query, parameters in [("SELECT ?", [1]), ("FROM variable", []), ("FROM registered", [])]:
        with pytest.raises(dl.DatabaseError):
            db.sql("CREATE PERSISTENT VIEW v AS " + query, parameters)


@pytest.mark.parametrize(
    ("statement", "parameters", "message"),
    [
        ("SELECT ?", None, "takes 1 parameters, and was given 0"),
        ("SELECT ?", [1, 2], "takes 1 parameters, and was given 2"),
        ("SELECT 1", [1], "takes 0 parameters"),
        ("SELECT ?, $1", [1], "in one way"),
        ("SELECT $0", [], "numbered from"),
        ("SELECT $a", [1], "by name"),
        ("SELECT $a", {"b": 1}, r"\$a has no value"),
        ("SELECT :a", {"a": 1}, "write"),
        ("SELECT ?", "a", "list or a dict"),
        ("SELECT ?", {1}, "list or a dict"),
        ("SELECT ?", [object()], "cannot be of type object"),
        ("SELECT ?", [[1, "2"]], "one type"),
        ("SELECT ?", [Decimal("NaN")], "NaN"),
        ("SELECT ?", [10**80], "76 digits"),
        ("SELECT * FROM ?", ["t"], "syntax error"),
        ("SELECT 1, 2 ORDER BY ?", [2], "cannot choose a column"),
    ],
)
def test_wrong_parameters(db, statement, parameters, message):
    with pytest.raises(dl.DatabaseError, match=message):
        db.sql(statement, parameters)


def test_a_list_that_contains_itself(db):
    endless = []
    endless.append(endless)
    with pytest.raises(dl.DataError, match="nested"):
        db.sql("SELECT ?", [endless])


def test_fetchall_agrees_with_pyarrow(db):
    moment = dt.datetime(2024, 3, 31, 0, 59, 1, tzinfo=dt.timezone.utc)
    columns = [
        pa.array([1, None], pa.uint8()),
        pa.array([0.5, None], pa.float16()),
        pa.array([b"ab", None], pa.binary(2)),
        pa.array(["x", None]).dictionary_encode(),
        pa.array([moment, None], pa.timestamp("s", "Asia/Kolkata")),
        pa.array([moment, None], pa.timestamp("ms", "-03:30")),
        pa.array([dt.date(1960, 1, 1), None], pa.date64()),
        pa.array([dt.time(1, 2), None], pa.time32("s")),
        pa.array([(1, 2, 3), None], pa.month_day_nano_interval()),
        pa.array([[1, 2], None], pa.list_(pa.int16(), 2)),
        pa.array([{"a": None}, None], pa.struct({"a": pa.string_view()})),
        pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int8())),
    ]
    table = pa.table(columns, names=[f"c{n}" for n in range(len(columns))])
    expected = [tuple(row.values()) for row in table.to_pylist(maps_as_pydicts="strict")]
    rows = db.sql('SELECT * FROM "table"').fetchall()
    assert rows == expected
    assert [time.utcoffset() for time in rows[0][4:6]] == [t.utcoffset() for t in expected[0][4:6]]
    with pytest.raises(dl.DataError, match="out of Python's range"):
        db.sql("SELECT CAST(9999999 AS DATE)").fetchall()


def test_a_list_of_times_keeps_the_nanoseconds_of_any(db):
    times = [dt.datetime(2024, 1, 1), pd.Timestamp("2024-01-01 00:00:00.000000007")]
    for ordered in [times, times[::-1]]:
        found = db.sql("SELECT unnest(?) AS t", [ordered]).to_pandas()["t"]
        assert list(found) == ordered
