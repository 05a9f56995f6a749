"""Parquet files load as pandas, DuckDB and Spark write them."""

import datetime as dt

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq


def loaded(db, path):
    return db.sql(f"CREATE TABLE t AS SELECT * FROM '{path}'; SELECT * FROM t ORDER BY id")


def test_pandas(db):
    frame = pd.DataFrame(
        {
            "id": [1, 2],
            "kind": pd.Categorical(["a", None]),
            "count": pd.array([None, 7], dtype="Int32"),
            "at": pd.to_datetime(["2024-03-04 10:00", None]).tz_localize("Europe/Paris"),
            "nothing": [None, None],
            "tags": [["x"], []],
        }
    )
    frame.set_index("id").to_parquet(db.path / "Frame.PARQUET")
    at = "2024-03-04T10:00:00+01:00"
    assert loaded(db, "Frame.PARQUET") == [
        {"id": 1, "kind": "a", "count": None, "at": at, "nothing": None, "tags": ["x"]},
        {"id": 2, "kind": None, "count": 7, "at": None, "nothing": None, "tags": []},
    ]


def test_an_index_that_pandas_stores_as_a_range_is_a_column(db):
    frame = pd.DataFrame({"id": range(50_000, 0, -5)}).assign(twice=lambda frame: frame.id * 2)
    frame.set_index("id").to_parquet(db.path / "named.parquet")
    assert pq.read_schema(db.path / "named.parquet").names == ["twice"]
    assert loaded(db, "named.parquet") == frame[::-1].to_dict("records")

    frame.to_parquet(db.path / "unnamed.parquet")
    assert db.sql("SELECT * FROM 'unnamed.parquet' WHERE id = 5") == [{"id": 5, "twice": 10}]


def test_duckdb(db):
    query = """SELECT 1::UTINYINT AS id, 1.25::DECIMAL(5, 2) AS price, [1, NULL] AS list,
                      {'a': 'x'} AS pair, MAP {'k': 2} AS map, TIME '10:30:00' AS time,
                      'b'::ENUM('a', 'b') AS choice,
                      UUID '00000000-0000-0000-0000-0000000000ff' AS u"""
    duckdb.sql(query).write_parquet(str(db.path / "duck.parquet"))
    row = {"id": 1, "price": 1.25, "list": [1, None], "pair": {"a": "x"}, "map": {"k": 2}}
    row |= {"time": "10:30:00", "choice": "b", "u": "00" * 15 + "ff"}
    assert loaded(db, "duck.parquet") == [row]


def test_sparks_layout(db):
    """Partition folders, marker files and INT96 timestamps, made with pyarrow's Spark flavor."""
    for number, year in enumerate([2024, 9999]):
        folder = db.path / "out.parquet" / f"country={['fr', 'us'][number]}"
        folder.mkdir(parents=True)
        part = pa.table({"id": [number], "until": [dt.datetime(year, 12, 31)]})
        pq.write_table(part, folder / "part-0.snappy.parquet", flavor="spark", store_schema=False)
        (folder / ".part-0.snappy.parquet.crc").write_bytes(b"crc")
    (db.path / "out.parquet" / "_SUCCESS").touch()
    assert loaded(db, "out.parquet") == [
        {"id": 0, "until": "2024-12-31T00:00:00", "country": "fr"},
        {"id": 1, "until": "9999-12-31T00:00:00", "country": "us"},
    ]
