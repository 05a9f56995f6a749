"""Every kind of column under every kind of statement: pylance reads the right rows afterwards.

`./dev test-services` runs this with the pylance of our Lance release, and with the latest.
"""

import shutil

import column_kinds
import lance
import pyarrow as pa
import pytest
from column_kinds import KINDS, ROWS
from conftest import Database

EXTERNAL = 3  # The `kind` in the descriptor of a blob that is a reference.
SAME = [(id, id, id) for id in range(ROWS)]
NEW_ROW = (9, None, None)


def with_n(n, *ids):
    return [(id, n if id in ids else id, id) for id in range(ROWS)]


# A statement on table `{t}`, and the rows that it leaves: (id, n, the row of the original that the
# other columns are from, or None if they are NULL). Table `source` is the original.
KEEPS_ROWS = {
    "delete": ("DELETE FROM {t} WHERE id IN (2, 3)", SAME[:2] + SAME[4:]),
    "update": ("UPDATE {t} SET n = 7 WHERE id <> 2", with_n(7, 0, 1, 3, 4, 5)),
    "update_twice": ("UPDATE {t} SET n = 8; UPDATE {t} SET n = 7", with_n(7, *range(ROWS))),
    "merge": (
        "MERGE INTO {t} USING range(5) ON id = value"
        " WHEN MATCHED AND id = 2 THEN DELETE WHEN MATCHED AND id < 4 THEN UPDATE SET n = 7",
        [row for row in with_n(7, 0, 1, 3) if row[0] != 2],
    ),
    "optimize": ("DELETE FROM {t} WHERE id = 5; OPTIMIZE {t}; ANALYZE {t}", SAME[:5]),
    "vacuum": (
        "UPDATE {t} SET n = 7; OPTIMIZE {t}; VACUUM {t} WITH (retain_n_versions = 1)",
        with_n(7, *range(ROWS)),
    ),
    "alter": (
        "ALTER TABLE {t} ADD COLUMN m INT DEFAULT n + 1, ALTER COLUMN n TYPE INT;"
        " ALTER TABLE {t} DROP COLUMN m; UPDATE {t} SET n = 7 WHERE id = 0",
        with_n(7, 0),
    ),
    "restore": ("TRUNCATE {t}; RESTORE TABLE {t} TO VERSION AS OF 1", SAME),
    "index": ("CREATE INDEX i ON {t} (n); UPDATE {t} SET n = 7 WHERE n = 1", with_n(7, 1)),
}
ADDS_NULLS = {
    "insert_without": ("INSERT INTO {t} (id) VALUES (9)", [*SAME, NEW_ROW]),
    "optimize_nulls": ("INSERT INTO {t} (id) VALUES (9); OPTIMIZE {t}", [*SAME, NEW_ROW]),
    "upsert": (
        "MERGE INTO {t} USING (VALUES (1), (9)) v (k) ON id = k"
        " WHEN MATCHED THEN UPDATE SET n = 7 WHEN NOT MATCHED THEN INSERT (id) VALUES (k)",
        [*with_n(7, 1), NEW_ROW],
    ),
    "replace_without": (
        "REPLACE INTO {t} (id) VALUES (5)",
        [*SAME[:5], (5, None, None)],
    ),
}
COPIES_VALUES = {
    "create_as": ("DROP TABLE {t}; CREATE TABLE {t} AS SELECT * FROM source", SAME),
    "create_as_2_1": (
        "DROP TABLE {t}; CREATE TABLE {t} WITH (data_storage_version = '2.1')"
        " AS SELECT * FROM source",
        SAME,
    ),
    "create_or_replace": (
        "CREATE OR REPLACE TABLE {t} PARTITIONED BY (bucket(2, id)) AS SELECT * FROM {t}",
        SAME,
    ),
    "copy": ("DROP TABLE {t}; COPY source TO '{t}.lance'", SAME),
    "insert": (
        "INSERT INTO {t} SELECT * REPLACE (id + 10 AS id) FROM source",
        SAME + [(id + 10, id, id) for id in range(ROWS)],
    ),
    "overwrite": ("INSERT OVERWRITE {t} SELECT * FROM {t} WHERE id < 4", SAME[:4]),
    "replace": ("REPLACE INTO {t} SELECT * REPLACE (7 AS n) FROM source", with_n(7, *range(ROWS))),
    "merge_all": (
        "MERGE INTO {t} t USING (SELECT * REPLACE (id + 3 AS id) FROM source) s ON t.id = s.id"
        " WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *",
        SAME[:3] + [(id + 3, id, id) for id in range(ROWS)],
    ),
}
STATEMENTS = KEEPS_ROWS | ADDS_NULLS | COPIES_VALUES
NESTED_BLOBS = (column_kinds.blob_in_struct, column_kinds.blob_in_list)


def refusal(make, version, name):
    """A part of the error, if the statement cannot run on this kind of column."""
    if name in COPIES_VALUES and make in NESTED_BLOBS:
        return "SQL has only the descriptor"
    has_struct = make in (column_kinds.plain, column_kinds.extensions, column_kinds.packed_struct)
    if name in ADDS_NULLS and has_struct and version == "2.0":
        return "2.0 cannot hold a NULL struct"
    if name == "optimize_nulls" and make is column_kinds.packed_struct and version != "2.2":
        # Lance cannot compact a NULL packed struct, in pylance 14 and 15 either.
        return "Not supported"
    if name == "create_as_2_1" and make is column_kinds.plain and version == "2.2":
        return "maps need data_storage_version 2.2"
    return None


def read(uri):
    dataset = lance.dataset(uri)
    dataset.validate()
    rows = dataset.to_table(blob_handling="all_binary").to_pylist()
    return dataset, sorted(rows, key=lambda row: row["id"])


def references(dataset):
    """The external blobs of each row that has some."""

    def within(value):
        if isinstance(value, dict) and "blob_uri" in value:
            return [value] if value["kind"] == EXTERNAL else []
        if isinstance(value, dict | list):
            parts = value.values() if isinstance(value, dict) else value
            return [found for part in parts for found in within(part)]
        return []

    return {row["id"]: found for row in dataset.to_table().to_pylist() if (found := within(row))}


def marks(schema):
    """What makes each field, at any depth, more than its storage type."""

    def of(field):
        metadata, kind = field.metadata or {}, field.type
        name = getattr(kind, "extension_name", None)
        if name == "lance.blob.v2" or b"lance-encoding:blob" in metadata:
            return "blob"
        return name, [of(kind.field(at)) for at in range(kind.num_fields)]

    return {field.name: of(field) for field in schema}


class Crossed:
    """One kind of column, in a copy of one table for each statement."""

    def __init__(self, folder, make, version, stable_row_ids):
        self.db, self.make, self.version = Database(folder), make, version
        source = self.db.table("source")
        kind = make(folder, version)
        column_kinds.write(source, kind, version, enable_stable_row_ids=stable_row_ids)
        self.source, self.rows = read(source)

    def statement(self, name):
        shutil.copytree(self.db.table("source"), self.db.table(f"t_{name}"))
        return STATEMENTS[name][0].format(t=f"t_{name}")

    def check(self, name):
        dataset, rows = read(self.db.table(f"t_{name}"))
        nulls = dict.fromkeys(self.rows[0])
        expected = [
            (nulls if origin is None else self.rows[origin]) | {"id": id, "n": n}
            for id, n, origin in STATEMENTS[name][1]
        ]
        assert rows == expected
        assert marks(dataset.schema) == marks(self.source.schema)
        if name not in COPIES_VALUES:
            assert references(dataset) == references(self.source)


CASES = [(make, version, False) for make, versions in KINDS.items() for version in versions]
CASES += [(make, "2.2", True) for make in (column_kinds.external_blob, column_kinds.blob_in_list)]


@pytest.fixture(
    scope="module", params=CASES, ids=lambda case: f"{case[0].__name__}-{case[1]}-{case[2]}"
)
def crossed(request, tmp_path_factory):
    return Crossed(tmp_path_factory.mktemp("crossed"), *request.param)


@pytest.mark.parametrize("name", STATEMENTS)
def test_pylance_reads_the_result(crossed, name):
    statement = crossed.statement(name)
    if expected := refusal(crossed.make, crossed.version, name):
        assert expected in crossed.db.error(statement)
    else:
        crossed.db.sql(statement)
        crossed.check(name)


def make_table(db, make, version="2.2", **options):
    return column_kinds.write(db.table("t"), make(db.path, version), version, **options)


@pytest.mark.parametrize(
    "expression, kind, first",
    [
        ("CAST(j AS INT)", pa.int32(), 0),
        ("TRY_CAST(j AS DOUBLE)", pa.float64(), 0.0),
        ("CAST(j AS BYTEA)", pa.binary(), b"0"),
        ("CAST(inner['j'] AS INT)", pa.int32(), 0),
        ("CAST(u AS BYTEA)", pa.binary(), b"0" * 16),
        ("CAST(tensor AS FLOAT[4])", pa.fixed_shape_tensor(pa.float32(), [2, 2]), [0, 1, 2, 3]),
        ("CAST(tensor AS INT[])", pa.list_(pa.int32()), [0, 1, 2, 3]),
        ("unnest(tensor)", pa.float32(), 0.0),
        ("CAST(b8 AS INT)", pa.int32(), 0),
        ("CAST(degrees AS INT)", pa.int32(), 0),
        ("CAST(halves[1] AS BYTEA)", pa.binary(), b"\x00\x01"),
        ("CAST(degrees AS FLOAT)", column_kinds.Celsius(), 0.0),
        ("inner['j']", pa.json_(), "0"),
    ],
)
def test_an_extension_type_lasts_only_on_its_own_storage(db, expression, kind, first):
    make_table(db, column_kinds.extensions)
    query = f"SELECT id, {expression} AS c FROM t WHERE id = 0"
    db.sql(f"CREATE TABLE a AS {query}; COPY ({query}) TO 'b.lance'")
    for name in "ab":
        dataset, rows = read(db.table(name))
        assert dataset.schema.field("c").type == kind
        assert rows[0]["c"] == first


@pytest.mark.parametrize(
    "make, version, expression, first",
    [
        (column_kinds.blob, "2.2", "CAST(c AS TEXT)", "a"),
        (column_kinds.legacy_blob, "2.1", "CAST(c AS TEXT)", "a"),
        (column_kinds.packed_struct, "2.1", "CAST(c AS STRUCT<x BOOLEAN>)", {"x": False}),
        (column_kinds.packed_struct, "2.1", "CAST(c AS STRUCT<x TEXT>)", {"x": "0"}),
    ],
)
def test_an_encoding_lasts_only_on_types_that_have_it(db, make, version, expression, first):
    make_table(db, make, version)
    db.sql(f"CREATE TABLE a AS SELECT id, {expression} AS c FROM t")
    dataset, rows = read(db.table("a"))
    assert rows[0]["c"] == first
    assert marks(dataset.schema)["c"] != "blob"


@pytest.mark.parametrize("columns", ["*", "CAST(c AS BYTEA) AS c"])
def test_take_blobs_works_on_a_copy(db, columns):
    make_table(db, column_kinds.blob)
    db.sql(f"CREATE TABLE a AS SELECT {columns} FROM t ORDER BY id")
    files = lance.dataset(db.table("a")).take_blobs("c", indices=[1, 3])
    assert [file.read() for file in files] == [column_kinds.BYTES[1], column_kinds.BYTES[3]]


@pytest.mark.parametrize("clause", ["WITH ORDER (c)", "PARTITIONED BY (c)"])
def test_a_blob_that_arranges_a_new_table_is_plain_binary(db, clause):
    make_table(db, column_kinds.blob)
    db.sql(f"CREATE TABLE a {clause} AS SELECT * FROM t")
    dataset, rows = read(db.table("a"))
    assert [row["c"] for row in rows] == column_kinds.BYTES
    assert marks(dataset.schema)["c"] != "blob"


def test_only_the_blobs_that_change_lose_their_reference(db):
    before = references(make_table(db, column_kinds.external_blob))
    db.sql("UPDATE t SET c = CASE WHEN id = 0 THEN X'30313233343536373838' ELSE c END")
    dataset, rows = read(db.table("t"))
    assert [row["c"] for row in rows] == [b"0123456788", b"234", *column_kinds.BYTES[2:]]
    assert references(dataset) == {1: before[1]}


def test_a_change_does_not_fetch_the_external_blobs_that_it_keeps(db):
    before = references(make_table(db, column_kinds.external_blob))
    shutil.rmtree(db.path / "outside")
    db.sql(
        """UPDATE t SET n = 7;
           MERGE INTO t USING range(7) ON id = value WHEN MATCHED THEN UPDATE SET n = 8
             WHEN NOT MATCHED THEN INSERT VALUES (value, 8, X'01');
           UPDATE t SET c = X'02' WHERE id = 0"""
    )
    assert references(lance.dataset(db.table("t"))) == {1: before[1]}
    found = db.sql("SELECT c FROM t WHERE id IN (0, 6) AND n = 8 ORDER BY id")
    assert found == [{"c": "02"}, {"c": "01"}]


def test_update_of_a_row_whose_list_of_blobs_is_null(db):
    make_table(db, column_kinds.blob_in_list)
    before = read(db.table("t"))[1]
    db.sql("UPDATE t SET n = 7 WHERE id = 4")
    assert read(db.table("t"))[1] == [*before[:4], {"id": 4, "n": 7, "c": None}, before[5]]


def test_a_struct_with_json_and_a_blob_reads_as_text_and_a_descriptor(db):
    make_table(db, column_kinds.blob_in_struct)
    [row] = db.sql("SELECT c FROM t WHERE id = 3")
    assert (row["c"]["j"], row["c"]["b"]["size"]) == ("3", len(column_kinds.BYTES[3]))


def test_a_change_copies_more_blobs_than_it_holds_at_once(db):
    contents = [bytes([n]) * (12 << 20) for n in range(ROWS)]
    kind = column_kinds.Kind([column_kinds.blobs("c", contents, nullable=False)])
    column_kinds.write(db.table("t"), kind, "2.2")
    db.sql("OPTIMIZE t; UPDATE t SET n = 7")
    assert [row["c"] for row in read(db.table("t"))[1]] == contents


@pytest.mark.parametrize("version", ["2.0", "2.1", "2.2"])
def test_a_null_field_of_a_packed_struct_is_refused(db, version):
    make_table(db, column_kinds.packed_struct, version)
    error = db.error("UPDATE t SET c = named_struct('x', NULL, 'y', 1.0) WHERE id = 0")
    assert 'column "c"' in error
    assert 'field "x" of a packed struct' in error
    assert lance.dataset(db.table("t")).version == 1


def test_a_struct_added_to_a_2_0_table_needs_a_default(db):
    make_table(db, column_kinds.legacy_blob, "2.0")
    for kind in ["STRUCT<x INT>", "STRUCT<x STRUCT<y INT>> DEFAULT named_struct('x', NULL)"]:
        assert "cannot hold a NULL struct" in db.error(f"ALTER TABLE t ADD COLUMN k {kind}")
    db.sql(
        """ALTER TABLE t ADD COLUMN k STRUCT<x INT> DEFAULT named_struct('x', NULL);
           ALTER TABLE t ADD COLUMN l STRUCT<x INT>[], ADD COLUMN v FLOAT[2];
           UPDATE t SET n = 7 WHERE id = 0; OPTIMIZE t"""
    )
    rows = read(db.table("t"))[1]
    assert [(row["k"], row["l"], row["v"]) for row in rows] == [({"x": None}, None, None)] * ROWS
