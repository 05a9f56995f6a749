"""pylance reads the JSON and BLOB columns that SQL declares, and SQL knows its blobs' sizes."""

import json

import lance
import pyarrow as pa
import pytest

BIG = b"x" * 300_000


def contents(dataset, column):
    blobs = dataset.take_blobs(column, indices=list(range(dataset.count_rows())))
    return [blob and blob.readall() for blob in blobs]


@pytest.mark.parametrize("version", ["2.0", "2.1", "2.2"])
@pytest.mark.parametrize(
    "statements",
    [
        "CREATE TABLE t (j JSON, b BLOB) {options}; INSERT INTO t VALUES ({j}, {b})",
        "CREATE TABLE t {options} AS SELECT {j}::JSON AS j, {b}::BLOB AS b",
        "CREATE TABLE t {options} AS SELECT 1 AS id;"
        "ALTER TABLE t ADD COLUMN j JSON DEFAULT {j}, ADD COLUMN b BLOB DEFAULT {b}",
        "CREATE TABLE t {options} AS SELECT 1 AS id;"
        "ALTER TABLE t ADD COLUMN j JSON, ADD COLUMN b BLOB; UPDATE t SET j = {j}, b = {b}",
        "CREATE TABLE t (j TEXT, b BYTEA) {options} AS VALUES ({j}, {b});"
        "ALTER TABLE t ALTER COLUMN j TYPE JSON, ALTER COLUMN b TYPE BLOB",
    ],
)
def test_pylance_reads_declared_columns(db, version, statements):
    options = f"WITH (data_storage_version = '{version}')"
    db.sql(statements.format(options=options, j="""'{"a": -1}'""", b=f"repeat('x', {len(BIG)})"))
    db.sql("VACUUM t WITH (retain_n_versions = 1, delete_unverified = true); CHECK TABLE t")
    dataset = lance.dataset(db.table("t"))
    dataset.validate()
    found = dataset.to_table(columns=["j"], filter="json_get_int(j, 'a') = -1")
    assert found.schema.field("j").type == pa.json_()
    assert [json.loads(text) for text in found["j"].to_pylist()] == [{"a": -1}]
    assert contents(dataset, "b") == [BIG]


def test_read_blob_makes_a_blob_column(db):
    (db.path / "images").mkdir()
    files = {"a.png": b"\x89PNG", "b c%41.jpg": BIG}
    for name, content in files.items():
        (db.path / "images" / name).write_bytes(content)
    db.sql("CREATE TABLE t AS SELECT * FROM read_blob('images/*')")
    dataset = lance.dataset(db.table("t"))
    names = dataset.to_table(columns=["filename"])["filename"].to_pylist()
    assert names == [f"images/{name}" for name in files]
    assert contents(dataset, "content") == list(files.values())


def test_sizes_of_references_and_of_damaged_blobs(db):
    kept, gone = db.path / "kept.bin", db.path / "gone.bin"
    kept.write_bytes(b"12345")
    gone.write_bytes(b"1")
    part = lance.blob.Blob.from_uri(kept.as_uri(), position=1, size=2)
    blobs = lance.blob_array([kept.as_uri(), part, gone.as_uri(), BIG, b"", None])
    schema = pa.schema([("id", pa.int64()), lance.blob_field("b")])
    lance.write_dataset(
        pa.table([list(range(6)), blobs], schema=schema),
        db.table("t"),
        data_storage_version="2.2",
        allow_external_blob_outside_bases=True,
    ).delete("id = 2")
    gone.unlink()
    stored = list((db.path / "t.lance").rglob("*.blob"))
    assert stored
    for file in stored:
        file.unlink()
    sizes = db.sql("SELECT octet_length(b) AS n FROM t ORDER BY id")
    assert [row.get("n") for row in sizes] == [5, 2, len(BIG), 0, None]
    db.error("SELECT b FROM t WHERE id = 3")


def test_json_under_a_null_struct_is_not_checked(db):
    texts = pa.array(["", "{}"]).cast(pa.json_())
    structs = pa.StructArray.from_arrays([texts], ["j"], mask=pa.array([True, False]))
    with pa.ipc.new_file(db.path / "in.arrow", pa.schema([("s", structs.type)])) as file:
        file.write_table(pa.table({"s": structs}))
    db.sql("CREATE TABLE t AS SELECT * FROM 'in.arrow'")
    assert lance.dataset(db.table("t")).to_table()["s"].to_pylist() == [None, {"j": "{}"}]
