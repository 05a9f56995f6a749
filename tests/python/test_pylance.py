"""pylance reads what we write, and we read what it writes."""

import datetime as dt
from decimal import Decimal

import lance
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

# Long text that repeats itself is stored in another way than text that does not.
LETTER = " ".join(str(n**7) for n in range(40))


def many_types(rows):
    """Every fifth value of each column but `id` is NULL."""

    def column(value, kind):
        return pa.array([None if n % 5 == 3 else value(n) for n in range(rows)], kind)

    start = dt.datetime(2024, 1, 1, tzinfo=dt.UTC)
    return pa.table(
        {
            "id": pa.array(range(rows), pa.int64()),
            "small": column(lambda n: n % 200 - 100, pa.int8()),
            "real": column(lambda n: n / 8, pa.float64()),
            "price": column(lambda n: Decimal(n) / 100, pa.decimal128(12, 2)),
            "flag": column(lambda n: n % 2 == 0, pa.bool_()),
            "day": column(lambda n: (start + dt.timedelta(n)).date(), pa.date32()),
            "at": column(lambda n: start + dt.timedelta(seconds=n), pa.timestamp("us", "UTC")),
            "kind": column(lambda n: ["a", "", "ünï"][n % 3], pa.string()),
            "text": column(lambda n: f"row number {n} " * (n % 4), pa.string()),
            "cost": column(lambda n: Decimal(n * 7919 % 99991 - 5000) / 100, pa.decimal128(7, 2)),
            "essay": column(lambda n: " ".join(hex(n * k**5) for k in range(n % 60)), pa.string()),
            "letter": column(lambda n: f"{n}: {LETTER}", pa.string()),
            "bytes": column(lambda n: bytes([n % 256]) * (n % 9), pa.binary()),
            "list": column(lambda n: list(range(n % 4)), pa.list_(pa.int32())),
            "vector": pa.array([[n, 0.5] for n in range(rows)], pa.list_(pa.float32(), 2)),
            "pair": pa.array([{"x": n, "y": str(n)} for n in range(rows)]),
        }
    )


def read_through_us(db, query):
    db.sql(f"COPY ({query}) TO 'out.parquet'")
    return pq.read_table(db.path / "out.parquet").to_pylist()


def read_through_pylance(db, **options):
    dataset = lance.dataset(db.table("t"), **options)
    dataset.validate()
    return dataset.to_table().sort_by("id").to_pylist()


def test_pylance_reads_every_type_and_version_that_we_write(db):
    source = many_types(10_000)
    pq.write_table(source, db.path / "source.parquet")
    db.sql(
        """CREATE TABLE t AS SELECT * FROM 'source.parquet' WHERE id < 9000;
           INSERT INTO t SELECT * FROM 'source.parquet' WHERE id >= 9000;
           INSERT OVERWRITE t SELECT * FROM t WHERE id < 10"""
    )
    rows = source.to_pylist()
    assert read_through_pylance(db, version=1) == rows[:9000]
    assert read_through_pylance(db, version=2) == rows
    assert read_through_pylance(db) == rows[:10]


@pytest.mark.parametrize("file_version", ["2.0", "2.1", "2.2"])
@pytest.mark.parametrize("stable_row_ids", [False, True])
def test_we_read_what_pylance_wrote_and_changed(db, file_version, stable_row_ids):
    source = many_types(3000)
    options = {"data_storage_version": file_version, "enable_stable_row_ids": stable_row_ids}
    lance.write_dataset(source[:2000], db.table("t"), max_rows_per_file=700, **options)
    dataset = lance.write_dataset(source[2000:], db.table("t"), mode="append")
    dataset.delete("id % 7 = 0")
    dataset.add_columns({"twice": "id * 2"})
    dataset.drop_columns(["small"])
    dataset.create_scalar_index("id", "BTREE")

    expected = dataset.to_table()
    some = expected.filter((pc.field("id") >= 1990) & (pc.field("kind") == "a"))
    for _ in ["without statistics", "with them"]:
        assert read_through_us(db, "SELECT * FROM t ORDER BY id") == expected.to_pylist()
        query = "SELECT * FROM t WHERE id >= 1990 AND kind = 'a' ORDER BY id"
        assert read_through_us(db, query) == some.to_pylist()
        db.sql("ANALYZE TABLE t")
    assert read_through_pylance(db) == expected.to_pylist()


def test_we_take_turns_on_one_table(db):
    def ids():
        ours = [row["id"] for row in db.sql("SELECT id FROM t WHERE id > 0 ORDER BY id")]
        assert ours == [row["id"] for row in read_through_pylance(db)]
        return ours

    db.sql("CREATE TABLE t (id BIGINT, s TEXT); INSERT INTO t VALUES (1, 'a'), (2, 'b')")
    lance.write_dataset(pa.table({"id": [3], "s": ["c"]}), db.table("t"), mode="append")
    db.sql("INSERT INTO t VALUES (4, 'd'); DELETE FROM t WHERE id = 1")
    assert ids() == [2, 3, 4]

    dataset = lance.dataset(db.table("t"))
    dataset.update({"id": "id + 10"}, where="id = 2")
    dataset.optimize.compact_files()
    dataset.cleanup_old_versions(dt.timedelta(0))
    assert ids() == [3, 4, 12]

    db.sql("UPDATE t SET id = 5 WHERE s = 'c'; INSERT INTO t VALUES (6, 'e'); OPTIMIZE t")
    assert ids() == [4, 5, 6, 12]
