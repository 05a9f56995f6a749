"""pylance sees the comments, properties and keys that we store, and we describe its tables."""

from pathlib import Path

import column_kinds
import lance
import pyarrow as pa
import pytest
from column_kinds import KINDS

KEY = b"lance-schema:unenforced-primary-key"


def definition(db, name):
    return db.sql(f"SHOW CREATE TABLE {name}")[0]["definition"]


def columns(dataset):
    """A blob is a blob, whether or not its writer listed the optional `position` and `size`."""

    def kind(field):
        return "blob" if isinstance(field.type, lance.blob.BlobType) else field.type

    return [(field.name, kind(field), field.nullable) for field in dataset.schema]


def make_twin(db):
    """Runs the statement that SHOW CREATE TABLE gives for `t`, and returns both tables."""
    statement = definition(db, "t").replace("CREATE TABLE t ", "CREATE TABLE twin ", 1)
    db.sql(statement)
    assert definition(db, "twin") == statement
    t, twin = lance.dataset(db.table("t")), lance.dataset(db.table("twin"))
    assert twin.data_storage_version == t.data_storage_version
    assert twin.has_stable_row_ids == t.has_stable_row_ids
    assert columns(twin) == columns(t)
    return t, twin


@pytest.mark.parametrize(
    "create",
    [
        """(b TEXT COMMENT 'it''s \\ "b"', a BIGINT, "Odd ""name" DATE NOT NULL, "order" INT,
            PRIMARY KEY (a, b))
           PARTITIONED BY (b, bucket(4, a)) WITH ORDER ("Odd ""name" DESC, "order" NULLS FIRST)
           COMMENT 'two\nlines; ''''' WITH (enable_stable_row_ids = true, max_rows_per_file = 10)
           TBLPROPERTIES ('Owner' = 'me', 'properties.region' = '', auto_cleanup_interval = 5)""",
        """(a TINYINT, b INT UNSIGNED, c DECIMAL(50, 2), d TIME, e TIMESTAMP(0), f BYTEA,
            g FLOAT[2][3], h FLOAT[2][], i STRUCT<x INT, "Y" STRUCT<z TEXT[]> >[], j DOUBLE,
            k JSON, l BLOB, m STRUCT<inside JSON>)""",
        """AS SELECT MAP {'k': [1]} AS m, now() AT TIME ZONE 'Asia/Tokyo' AS z, NULL AS nothing,
             arrow_cast('a', 'Dictionary(Int32, Utf8)') AS d, arrow_cast(1, 'Duration(ms)') AS t""",
        "(a INT) WITH (data_storage_version = 'legacy', enable_v2_manifest_paths = false)",
        "(a INT) WITH (initial_bases = 'hot={folder}/hot', target_bases = '1')",
    ],
    ids=["clauses", "types", "query", "legacy", "bases"],
)
def test_show_create_table_makes_the_same_table(db, create):
    db.sql("CREATE TABLE t " + create.replace("{folder}", str(db.path)))
    t, twin = make_twin(db)
    assert twin.schema.equals(t.schema, check_metadata=True)

    def config(dataset):
        return {k: v for k, v in dataset.config().items() if not k.startswith("datafusion-lance:")}

    assert config(twin) == config(t)


@pytest.mark.parametrize("make", KINDS, ids=lambda make: make.__name__)
def test_show_create_table_spells_the_columns_of_pylance(db, make):
    version = KINDS[make][-1]
    column_kinds.write(db.table("t"), make(db.path, version), version)
    t, twin = make_twin(db)
    assert twin.schema.metadata == t.schema.metadata
    assert KEY in twin.schema.field("id").metadata


def test_pylance_sees_and_sets_comments_and_properties(db):
    db.sql(
        """CREATE TABLE t AS SELECT 1 AS a; COMMENT ON TABLE t IS 'ours';
           COMMENT ON COLUMN t.a IS 'a column'; ALTER TABLE t SET TBLPROPERTIES (x = 1, y = 2);
           ALTER TABLE t UNSET TBLPROPERTIES (y)"""
    )
    t = lance.dataset(db.table("t"))
    assert [t.config().get(key) for key in ("comment", "x", "y")] == ["ours", "1", None]
    assert t.schema.field("a").metadata == {b"comment": b"a column"}
    t.insert(pa.table({"a": [2]}))
    t.update_config({"x": "theirs", "comment": None})
    t.update_field_metadata({"a": {"comment": "theirs"}})
    assert db.sql("SHOW TBLPROPERTIES t") == [{"key": "x", "value": "theirs"}]
    assert [row.get("comment") for row in db.sql("SHOW COMMENTS ON t")] == [None, "theirs"]


def test_pylance_upserts_by_a_key_that_we_added(db):
    t = lance.write_dataset(pa.table({"id": [1, 2, None], "v": [1, 2, 3]}), db.table("t"))
    t.delete("id IS NULL")
    add_key = "ALTER TABLE t ADD PRIMARY KEY (id)"
    assert "deleted rows still hold NULLs" in db.error(add_key)
    db.sql(f"OPTIMIZE t WITH (materialize_deletions_threshold = 0); {add_key}")
    t = lance.dataset(db.table("t"))
    t.validate()
    upsert = t.merge_insert().when_matched_update_all().when_not_matched_insert_all()
    upsert.execute(pa.table({"id": [2, 3], "v": [20, 30]}, t.schema))
    t.optimize.compact_files()
    assert t.to_table().sort_by("id").to_pydict() == {"id": [1, 2, 3], "v": [1, 20, 30]}


def test_detail_of_a_table_that_two_tools_wrote(db):
    t = lance.write_dataset(pa.table({"id": range(8)}), db.table("t"), max_rows_per_file=4)
    t.delete("id < 2")
    db.sql("INSERT INTO t VALUES (8), (9)")
    [detail] = db.sql("DESCRIBE DETAIL t")
    files = list(Path(db.table("t"), "data").iterdir())
    assert detail.pop("last_modified") == db.sql("DESCRIBE HISTORY t")[0]["timestamp"]
    assert Path(detail.pop("location")).samefile(db.table("t"))
    assert detail == {
        "version": 3,
        "num_rows": 8,
        "num_deleted_rows": 2,
        "num_fragments": 3,
        "num_files": 3,
        "num_bytes": sum(file.stat().st_size for file in files),
        "statistics_coverage": 0.25,
        "data_storage_version": t.data_storage_version,
        "stable_row_ids": False,
    }
    assert db.sql("ANALYZE t; DESCRIBE DETAIL t")[-1]["statistics_coverage"] == 1
