"""Files that differ are matched by column name, and the options that they share."""

import bz2
import datetime as dt
import gzip
import json
import lzma
import os
import subprocess
import uuid
from decimal import Decimal

import lance
import pandas as pd
import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.fs
import pyarrow.parquet as pq
import pytest


def run(db, sql, env=None):
    command = ["lance-sql", "-q", "--format=ndjson", "-c", sql]
    return subprocess.run(command, cwd=db.path, capture_output=True, text=True, env=env)


def rows_and_notes(db, sql, env=None):
    done = run(db, sql, env)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()], done.stderr.splitlines()


def assert_fails(db, sql, *parts):
    done = run(db, sql)
    assert done.returncode == 1, done.stdout
    for part in parts:
        assert part in done.stderr


def write(db, name, content):
    """Saves text, bytes, or columns in the format of the extension."""
    path = db.path / name
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str | bytes):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    elif path.suffix in (".parquet", ".pq"):
        pq.write_table(pa.table(content), path)
    elif path.suffix == ".arrow":
        feather.write_feather(pa.table(content), path)
    elif path.suffix == ".csv":
        pd.DataFrame(content).to_csv(path, index=False)
    else:
        pd.DataFrame(content).to_json(path, orient="records", lines=True)


def column(db, sql):
    return [next(iter(row.values())) for row in db.sql(sql)]


FORMATS = ["parquet", "arrow", "csv", "json"]


@pytest.mark.parametrize("extension", FORMATS)
@pytest.mark.parametrize("source", ["d/*.{}", "d/", "d"])
def test_columns_are_matched_by_name(db, extension, source):
    write(db, f"d/1.{extension}", {"id": [1], "b": [2]})
    write(db, f"d/2.{extension}", {"c": ["x"], "b": [2.75], "id": [2]})
    source = f"'{source.format(extension)}'"
    expected = [{"id": 1, "b": 2.0, "c": None}, {"id": 2, "b": 2.75, "c": "x"}]
    stored = f"CREATE TABLE t AS SELECT * FROM {source}; SELECT * FROM t"
    assert db.sql(stored) == expected
    assert db.sql(f"SELECT count(*) AS n FROM {source}") == [{"n": 2}]
    assert column(db, f"SELECT c FROM {source}") == [None, "x"]
    assert column(db, f"SELECT id FROM {source} WHERE b > 2") == [2]


def test_parquet_files_that_only_lack_columns_are_still_pruned(db):
    required = pa.schema([pa.field("id", pa.int64(), False), pa.field("a", pa.int64(), False)])
    pq.write_table(pa.table({"id": [1, 2], "a": [5, 7]}, required), db.path / "1.parquet")
    write(db, "2.parquet", {"c": ["x"], "id": [3]})
    assert column(db, "SELECT a FROM '*.parquet' ORDER BY id") == [5, 7, None]
    totals = "SELECT count(*) n, count(a) na, min(a) lo, max(c) hi FROM '*.parquet'"
    assert db.sql(totals) == [{"n": 3, "na": 2, "lo": 5, "hi": "x"}]
    assert column(db, "SELECT id FROM '*.parquet' WHERE a IS NULL") == [3]
    assert "pruning_predicate" in str(db.sql("EXPLAIN SELECT * FROM '*.parquet' WHERE id = 3"))


def array(values, data_type):
    return pa.array(values, data_type)


NOON = dt.datetime(2024, 3, 4, 12)
WIDENED = {
    "integers": (array([-1], pa.int8()), array([2**40], pa.int64()), "Int64", [-1, 2**40]),
    "signs": (array([-1], pa.int32()), array([2**32 - 1], pa.uint32()), "Int64", [-1, 2**32 - 1]),
    "uint64": (
        array([-1], pa.int64()),
        array([2**64 - 1], pa.uint64()),
        "Decimal128(20, 0)",
        [-1, 2**64 - 1],
    ),
    "floats": (
        array([2**24 + 1], pa.int32()),
        array([0.5], pa.float32()),
        "Float64",
        [2**24 + 1, 0.5],
    ),
    "exact large": (
        array([2**60], pa.int64()),
        array([0.5], pa.float64()),
        "Float64",
        [2**60, 0.5],
    ),
    "decimals": (
        array([Decimal("12345.6")], pa.decimal128(6, 1)),
        array([Decimal("0.125")], pa.decimal128(4, 3)),
        "Decimal128(8, 3)",
        [12345.6, 0.125],
    ),
    "wide decimals": (
        array([10**37], pa.decimal128(38, 0)),
        array([Decimal("0.5")], pa.decimal128(38, 1)),
        "Decimal256(39, 1)",
        [1e37, 0.5],
    ),
    "time units": (
        array([NOON], pa.timestamp("ms")),
        array([1], pa.timestamp("ns")),
        "Timestamp(ns)",
        ["2024-03-04T12:00:00", "1970-01-01T00:00:00.000000001"],
    ),
    "zones": (
        array([0], pa.timestamp("us", "Europe/Paris")),
        array([0], pa.timestamp("ms", "Asia/Tokyo")),
        'Timestamp(µs, "UTC")',
        ["1970-01-01T00:00:00Z"] * 2,
    ),
    "dates": (
        array([NOON.date()], pa.date32()),
        array([NOON], pa.timestamp("us")),
        "Timestamp(µs)",
        ["2024-03-04T00:00:00", "2024-03-04T12:00:00"],
    ),
    "times": (
        array([1], pa.time32("ms")),
        array([1], pa.time64("us")),
        "Time64(µs)",
        ["00:00:00.001", "00:00:00.000001"],
    ),
    "nulls": (array([None], pa.null()), array([1], pa.int8()), "Int8", [None, 1]),
    "dictionary": (pa.array(["a"]).dictionary_encode(), pa.array(["b"]), "Utf8", ["a", "b"]),
    "structs": (
        pa.array([{"x": 1, "y": "a"}, None]),
        pa.array([{"z": True, "x": 1.5}]),
        "Struct",
        [{"x": 1.0, "y": "a", "z": None}, None, {"x": 1.5, "y": None, "z": True}],
    ),
    "lists": (
        pa.array([[{"x": 1}], None]),
        array([[{"y": 2}, None]], pa.large_list(pa.struct({"y": pa.int8()}))),
        "LargeList",
        [[{"x": 1, "y": None}], None, [{"x": None, "y": 2}, None]],
    ),
    "vectors": (
        array([[1, 2]], pa.list_(pa.int8(), 2)),
        array([[0.5, 1]], pa.list_(pa.float32(), 2)),
        "FixedSizeList",
        [[1, 2], [0.5, 1]],
    ),
    "lengths": (
        array([[1, 2]], pa.list_(pa.int8(), 2)),
        array([[3]], pa.list_(pa.int8(), 1)),
        "List",
        [[1, 2], [3]],
    ),
    "maps": (
        array([[("k", 1)]], pa.map_(pa.string(), pa.int8())),
        array([[("k", 0.5)]], pa.map_(pa.string(), pa.float64())),
        "Map",
        [{"k": 1}, {"k": 0.5}],
    ),
}


@pytest.mark.parametrize("extension", ["parquet", "arrow"])
@pytest.mark.parametrize("case", WIDENED)
def test_types_widen_without_loss(db, extension, case):
    first, second, data_type, expected = WIDENED[case]
    first = {"id": range(len(first)), "v": first}
    second = {"id": [9], "v": second}
    for name, columns in [("a/1", first), ("a/2", second), ("b/1", second), ("b/2", first)]:
        write(db, f"{name}.{extension}", columns)
    queries = [f"SELECT v, arrow_typeof(v) AS t FROM '{folder}/' ORDER BY id" for folder in "ab"]
    rows = db.sql(";".join(queries))
    assert [row["v"] for row in rows] == expected * 2
    assert all(row["t"].startswith(data_type) for row in rows)


CLASHES = {
    "text": (pa.array([1]), pa.array(["x"])),
    "boolean": (pa.array([1]), pa.array([True])),
    "large integer": (pa.array([2**53 + 1]), pa.array([0.5])),
    "largest integer": (pa.array([2**63 - 1]), pa.array([0.5])),
    "nested large integer": (pa.array([{"x": [2**53 + 1]}]), pa.array([{"x": [0.5]}])),
    "decimal": (pa.array([Decimal("0.1")]), pa.array([0.5])),
    "zone": (array([0], pa.timestamp("us")), array([0], pa.timestamp("us", "UTC"))),
    "far time": (pa.array([dt.datetime(9999, 1, 1)]), array([1], pa.timestamp("ns"))),
    "far date": (pa.array([dt.date(9999, 1, 1)]), array([1], pa.timestamp("ns"))),
    "nested": (pa.array([{"x": 1}]), pa.array([{"x": [1]}])),
}


@pytest.mark.parametrize("extension", ["parquet", "arrow"])
@pytest.mark.parametrize("case", CLASHES)
def test_a_clash_names_both_files(db, extension, case):
    write(db, f"0.{extension}", {"other": [1]})
    for number, values in enumerate(CLASHES[case], 1):
        write(db, f"{number}.{extension}", {"v": values})
    sql = f"CREATE TABLE t AS SELECT * FROM '*.{extension}'"
    assert_fails(db, sql, '"v"', f"1.{extension}", f"2.{extension}")


def test_json_files_that_clash(db):
    for number, value in enumerate(["null", "[1]", '{"k": 1}']):
        write(db, f"{number}.json", f'{{"v": {value}}}')
    assert_fails(db, "SELECT * FROM '*.json'", '1.json and 2.json: the field "v"')


@pytest.mark.parametrize(
    ("first", "second", "expected", "note"),
    [
        ("k,v\na,1\n", "k;v\nb;2,5\n", [1, 2.5], None),
        ("k,v\na,1.234\n", "k;v\nb;2,5\n", [1.234, 2.5], None),
        ("k,v\na,NA\n", "k;v\nb;2\n", [None, 2], None),
        ("k,v\na,12/25/2024\n", "k;v\nb;24.12.2024\n", ["2024-12-25", "2024-12-24"], None),
        (
            "k,v\na,2024-03-04\n",
            "k;v\nb;2024-03-04 10:00\n",
            ["2024-03-04T00:00:00", "2024-03-04T10:00:00"],
            None,
        ),
        ("k,v\na,1\n", "", [1], None),
        ("k,v\na,1\n", "k,v\nb,x\nc,y\nd,z\n", ["1", "x", "y", "z"], '2.csv: column "v" is text'),
        ("k,v\na,1\n", "k;v\nb;x\n", ["1", "x"], "differ in 1.csv and 2.csv"),
        ("k,v\na,9007199254740993\n", "k,v\nb,0.5\n", ["9007199254740993", "0.5"], "line 2"),
        ("k,v\na,9007199254740993\n", "k;v\nb;0,5\n", ["9007199254740993", "0,5"], "differ in"),
        ("k,v\na,1\n", "k,V\nb,2\n", [1, None], "differ in case"),
    ],
)
def test_csv_files_that_differ(db, first, second, expected, note):
    write(db, "1.csv", first)
    write(db, "2.csv", second)
    rows, notes = rows_and_notes(db, "SELECT v FROM '*.csv'")
    assert [row["v"] for row in rows] == expected
    assert [note in line for line in notes] == ([True] if note else [])


@pytest.mark.parametrize("odd", ["#DIV/0!", "$3.5"])
@pytest.mark.parametrize("numbers", [["1"], ["1,5", "2,5"], ["7"] * 500])
@pytest.mark.parametrize("is_first", [True, False])
def test_one_odd_value_among_numbers_gets_a_note(db, odd, numbers, is_first):
    values = [odd, *numbers] if is_first else [*numbers, odd]
    write(db, "f.csv", "k;v\n" + "".join(f"x;{value}\n" for value in values))
    rows, notes = rows_and_notes(db, "SELECT v FROM 'f.csv'")
    assert [row["v"] for row in rows] == values
    line = values.index(odd) + 2
    assert notes == [f'Note: f.csv: column "v" is text, because line {line} has "{odd}"']


def test_a_column_of_amounts_gets_a_note(db):
    write(db, "f.csv", "price,name\n$3.5,tea\n$4,jam\n")
    _, notes = rows_and_notes(db, "SELECT * FROM 'f.csv'")
    assert notes == ['Note: f.csv: column "price" is text, because line 2 has "$3.5"']


def test_a_json_field_that_becomes_text_gets_a_note(db):
    write(db, "1.json", '{"v": 1, "o": {"k": [1]}, "s": "a"}\n{"v": "#DIV/0!", "s": "b"}\n')
    write(db, "2.json", "{}")
    write(db, "3.json", '[\n{"v": 2},\n{"o": {"k": ["x"]}}]')
    rows, (first, second) = rows_and_notes(db, "SELECT v FROM '*.json'")
    assert [row["v"] for row in rows] == ["1", "#DIV/0!", None, "2", None]
    assert '1.json: column "v" is text, because its value on line 2' in first
    assert '3.json: column "o.k" is text, because its value on line 3' in second


@pytest.mark.parametrize("extension", FORMATS)
def test_a_folder_is_read_whole_with_its_partition_columns(db, extension):
    folders = ["d/k=a%2Fb/deep/er", "d/k=__HIVE_DEFAULT_PARTITION__", "d/plain", "d/_temporary"]
    for number, folder in enumerate(folders):
        write(db, f"{folder}/part.{extension}", {"id": [number], "v": ["x"]})
    assert column(db, "SELECT k FROM 'd' ORDER BY id") == ["a/b", None, None]
    assert column(db, "SELECT id FROM 'd' WHERE k = 'a/b'") == [0]
    write(db, f"d/k=ignored/part.{extension}", {"id": [4], "k": ["stored"]})
    assert column(db, "SELECT k FROM 'd' ORDER BY id") == ["a/b", None, None, "stored"]
    write(db, "d/_delta_log/0.json", "{}")
    assert_fails(db, "SELECT * FROM 'd'", "Delta table")


def test_each_file_has_its_own_pandas_index(db):
    for name, ids in [("1.parquet", range(1, 3)), ("2.pq", [7, 9, 10])]:
        (db.path / "d").mkdir(exist_ok=True)
        pd.DataFrame({"v": 0}, pd.Index(ids, name="id")).to_parquet(db.path / "d" / name)
    assert column(db, "SELECT id FROM 'd'") == [1, 2, 7, 9, 10]


@pytest.mark.parametrize("extension", ["parquet", "csv", "json"])
def test_filename_and_types(db, extension):
    write(db, f"d/y=2023/1.{extension}", {"id": [1], "v": [5]})
    write(db, f"d/y=2024/2.{extension}", {"id": [2], "v": ["6"]})
    read = f"read_{extension}"
    options = "filename => true, types => {v: 'SMALLINT', 'y': 'INT'}"
    sql = f"SELECT *, arrow_typeof(v) AS t FROM {read}('d', {options}) WHERE y > 2023"
    name = f"d/y=2024/2.{extension}"
    assert db.sql(sql) == [{"id": 2, "v": 6, "y": 2024, "filename": name, "t": "Int16"}]
    assert column(db, f"SELECT f.src FROM {read}('d/*4/*', filename = 'src') f") == [name]
    assert_fails(db, f"SELECT * FROM {read}('{name}', filename => 'id')", 'has a column "id"')
    for options, cause in [
        ("types => {nope: 'INT'}", 'no column "nope"'),
        ("types => {v: 'INT; DROP'}", "not a SQL type"),
        ("types => {v: 'STRUCT<a INT>'}", "cannot be cast"),
        ("types => {v: 'FLOAT[2000000000]'}", "more than 65536 items"),
        ("types => ['INT']", "written like"),
        ("types => {v: 'UUID'}", "not a SQL type"),
        ("filename => true, filename => false", "twice"),
        ("colour => 1", "no option colour"),
    ]:
        assert_fails(db, f"SELECT * FROM {read}('{name}', {options})", cause)
    write(db, f"big.{extension}", {"v": [1, 300]})
    assert_fails(db, f"SELECT * FROM {read}('big.*', types => {{v: 'TINYINT'}})", "big.", "300")


def test_declared_types_keep_every_digit(db):
    write(
        db, "f.csv", "a;b;c;d;e\n1.234.567.890.123.456,78;007;25.03.2024;yes;2,0\n(0,10);NA;;0;3\n"
    )
    types = "{a: 'DECIMAL(20, 2)', b: 'INT', c: 'TIMESTAMP', d: 'BOOLEAN', e: 'INT'}"
    sql = f"SELECT CAST(a AS TEXT) AS a, b, c, d, e FROM read_csv('f.csv', types => {types})"
    assert db.sql(sql) == [
        {"a": "1234567890123456.78", "b": 7, "c": "2024-03-25T00:00:00", "d": True, "e": 2},
        {"a": "-0.10", "b": None, "c": None, "d": False, "e": 3},
    ]
    write(db, "f.json", '{"a": 1234567890123456.78, "v": [1, 0.5], "day": "2024-03-25"}')
    types = "{a: 'DECIMAL(20, 2)', v: 'FLOAT[2]', day: 'DATE'}"
    columns = "CAST(a AS TEXT) AS a, arrow_typeof(v) AS v, day + 1 AS day"
    assert db.sql(f"SELECT {columns} FROM read_json('f.json', types => {types})") == [
        {"a": "1234567890123456.78", "v": "FixedSizeList(2 x Float32)", "day": "2024-03-26"}
    ]


@pytest.mark.parametrize(
    ("name", "content", "options", "left_out", "line"),
    [
        ("f.csv", "id,v\n1,a\n9,b,c\n2,d\n9\n", "", "2 lines", 3),
        ("f.csv", 'id,v\n1,a\n2,d\n9,"b\nb",c\n', "", "2 lines", 4),
        ("f.csv", b"id,v\n1,\xc3\xa9\n9,\xe9\n2,d\n", "", "1 line", 3),
        ("f.csv", "id,v\n1,a\nx,b\n2,d\n9,b,c\n", ", types => {id: 'INT'}", "2 lines", 3),
        ("f.json", '{"id":1}\n\n{"id":\n5\n{"id":2}\n{"id":9', "", "3 lines", 3),
        ("f.json", '{"id":1}\n{"id":"x"}\n{\n{"id":2}\n', ", types => {id: 'INT'}", "2 lines", 2),
        ("f.json", '[\n{"id":1},\n{"id":2},\n{"id":2.5}]', ", types => {id: 'INT'}", "1 line", 4),
    ],
)
def test_ignore_errors_reports_what_it_left_out(db, name, content, options, left_out, line):
    write(db, name, content)
    call = f"read_{name[2:]}('{name}'{options}"
    assert_fails(db, f"SELECT * FROM {call})", name, "line ")
    sql = f"CREATE TABLE t AS SELECT id FROM {call}, ignore_errors => true); SELECT * FROM t"
    rows, notes = rows_and_notes(db, sql)
    assert rows == [{"id": 1}, {"id": 2}]
    assert len(notes) == 1
    assert f"{name}: ignore_errors left out {left_out}; the first is line {line}:" in notes[0]


def test_ignore_errors_over_many_batches_and_files(db):
    lines = [f'{{"id":{n if n % 5000 else "[}"}}}\n' for n in range(1, 20_001)]
    write(db, "1.json", "".join(lines))
    write(db, "2.json", 'oops\n{"id":1}')
    sql = "SELECT count(*) AS n FROM read_json('*.json', ignore_errors => true)"
    rows, (note,) = rows_and_notes(db, sql)
    assert rows == [{"n": 19_997}]
    assert "1.json: ignore_errors left out 5 lines of 2 files; the first is line 5000" in note


def test_ignore_errors_does_not_guess_where_rows_end(db):
    write(db, "f.csv", 'id,v\n1,"a\n2,b\n')
    assert_fails(db, "SELECT * FROM read_csv('f.csv', ignore_errors => true)", "never closed")
    write(db, "f.json", '{\n"a": [\n{"b": 1}\n],\n}')
    assert_fails(
        db, "SELECT * FROM read_json('f.json', ignore_errors => true)", "one object a line"
    )


def test_calls_in_one_statement_are_told_apart(db):
    write(db, "1.csv", "v\n1\n")
    write(db, "2.csv", "v\n2\n")
    sql = "SELECT (SELECT v FROM read_csv('1.csv')) a, (SELECT v FROM read_csv('2.csv')) b"
    assert db.sql(sql) == [{"a": 1, "b": 2}]


@pytest.mark.parametrize("extension", FORMATS)
def test_a_recursive_query_reads_the_files_again(db, extension):
    write(db, f"1.{extension}", {"v": [1]})
    write(db, f"2.{extension}", {"v": [0.5]})
    step = f"SELECT n + 1 FROM r, '*.{extension}' WHERE n < 4 AND v = 1"
    sql = f"WITH RECURSIVE r AS (SELECT 1 AS n UNION ALL {step}) SELECT n FROM r"
    assert column(db, sql) == [1, 2, 3, 4]


@pytest.mark.parametrize("extension", FORMATS)
def test_a_view_follows_its_files(db, extension):
    view = f"COPY (SELECT 1 AS v) TO 'd/1.{extension}'; CREATE VIEW w AS SELECT * FROM 'd'"
    added = f"COPY (SELECT 'x' AS more, 2 AS v) TO 'd/2.{extension}'"
    assert db.sql(f"{view}; {added}; SELECT sum(v) AS s FROM w")[-1] == {"s": 3}
    changed = f"COPY (SELECT 0.5 AS v) TO 'd/3.{extension}'"
    assert_fails(db, f"{view}; {changed}; SELECT * FROM w", '"v"', "has changed")


@pytest.mark.parametrize("extension", ["parquet", "arrow"])
def test_insert_adds_a_file_to_a_folder(db, extension):
    write(db, f"d/k=a/1.{extension}", {"id": [1]})
    db.sql("INSERT INTO 'd/' VALUES (2, 'b')")
    assert db.sql("SELECT * FROM 'd/' ORDER BY id") == [{"id": 1, "k": "a"}, {"id": 2, "k": "b"}]
    assert_fails(db, f"INSERT INTO 'd/k=a/1.{extension}' VALUES (3)", "use COPY")


def test_a_dataset_or_a_branch_is_read_by_any_path(db):
    dataset = lance.write_dataset(pa.table({"id": [1]}), db.path / "plain")
    lance.write_dataset(pa.table({"id": [2]}), dataset.create_branch("dev"), mode="append")
    for path in ["plain", "./plain/", db.path / "plain", f"file-object-store://{db.path}/plain"]:
        assert column(db, f"SELECT id FROM '{path}'") == [1]
    assert column(db, "SELECT id FROM 'plain/tree/dev' ORDER BY id") == [1, 2]
    db.sql("INSERT INTO 'plain' VALUES (3)")
    assert column(db, "SELECT id FROM 'plain' VERSION AS OF 1") == [1]
    assert lance.dataset(db.path / "plain").count_rows() == 2
    assert_fails(db, "SELECT * FROM plain", "not found")
    assert_fails(db, "SELECT * FROM read_json('plain')", "is a Lance dataset")
    assert_fails(db, "SELECT * FROM './'", "no data files")


def unzstd(data):
    return pa.CompressedInputStream(pa.BufferReader(data), "zstd").read()


ROWS = "(SELECT 1 AS id, 'a,b' AS v)"
TEXTS = {"csv": 'id,v\n1,"a,b"\n', "txt": 'id,v\n1,"a,b"\n', "psv": "id|v\n1|a,b\n"}
TEXTS |= dict.fromkeys(["tsv", "tab"], "id\tv\n1\ta,b\n")
TEXTS |= dict.fromkeys(["json", "jsonl", "ndjson"], '{"id":1,"v":"a,b"}\n')
CODECS = {"": bytes, ".gz": gzip.decompress, ".GZIP": gzip.decompress, ".zst": unzstd}
CODECS |= {".bz2": bz2.decompress, ".xz": lzma.decompress}


@pytest.mark.parametrize("extension", TEXTS)
def test_text_is_saved_as_its_extensions_say(db, extension):
    stored_as = "JSON" if "json" in extension else "CSV"
    for name, clause in [("a", ""), ("b", f"STORED AS {stored_as}")]:
        paths = {f"{name}.{extension}{codec}": decode for codec, decode in CODECS.items()}
        db.sql(";".join(f"COPY {ROWS} TO '{path}' {clause}" for path in paths))
        for path, decode in paths.items():
            assert decode((db.path / path).read_bytes()).decode() == TEXTS[extension]
    assert db.sql("SELECT * FROM '*'") == [{"id": 1, "v": "a,b"}] * 2 * len(CODECS)


def test_other_formats_are_saved_as_their_extensions_say(db):
    readers = dict.fromkeys(["parquet", "parq", "PQ", "parquet.gzip"], pq.read_table)
    readers |= dict.fromkeys(["arrow", "feather", "ipc"], feather.read_table)
    for extension, read in readers.items():
        path = f"f.{extension}"
        rows = db.sql(f"COPY {ROWS} TO '{path}'; SELECT * FROM '{path}'")[1:]
        assert rows == read(db.path / path).to_pylist() == [{"id": 1, "v": "a,b"}]
    page = pq.read_metadata(db.path / "f.parquet.gzip").row_group(0).column(0)
    assert page.compression == "GZIP"
    assert_fails(db, f"COPY {ROWS} TO 'f.arrow.gz'", "cannot be compressed")
    db.sql(f"COPY {ROWS} TO 'f.tsv' OPTIONS (delimiter ';')")
    assert (db.path / "f.tsv").read_text() == "id;v\n1;a,b\n"
    sql = f"COPY {ROWS} TO 'parts.csv.gz' PARTITIONED BY (v); SELECT * FROM 'parts.csv.gz'"
    assert db.sql(sql)[1:] == [{"id": 1, "v": "a,b"}]


@pytest.mark.parametrize("extension", [*FORMATS, "csv.gz"])
def test_files_on_s3(db, extension):
    s3 = {name.removeprefix("TEST_S3_"): value for name, value in os.environ.items()}
    env = os.environ | {
        "AWS_ENDPOINT": s3["ENDPOINT"],
        "AWS_ALLOW_HTTP": "true",
        "AWS_REGION": s3["REGION"],
        "AWS_ACCESS_KEY_ID": s3["ACCESS_KEY"],
        "AWS_SECRET_ACCESS_KEY": s3["SECRET_KEY"],
    }
    store = pyarrow.fs.S3FileSystem(
        endpoint_override=s3["ENDPOINT"],
        region=s3["REGION"],
        access_key=s3["ACCESS_KEY"],
        secret_key=s3["SECRET_KEY"],
    )
    prefix = f"{s3['BUCKET']}/{uuid.uuid4()}"
    url = f"s3://{prefix}"
    first, second = f"{url}/d/k=x/1 a.{extension}", f"{url}/d/2.{extension}"
    statements = [
        f"COPY (SELECT 1 AS id, 2 AS b) TO '{first}'",
        f"COPY (SELECT 2.75 AS b, 2 AS id) TO '{second}'",
        f"COPY (SELECT 3 AS id) TO '{url}/table' STORED AS LANCE",
    ]
    rows_and_notes(db, ";".join(statements), env)
    assert store.get_file_info(first.removeprefix("s3://")).size > 0

    one, two = {"id": 1, "b": 2}, {"id": 2, "b": 2.75}
    for source, expected in [
        (first, [one]),
        (f"{url}/d/*.{extension}", [two]),
        (f"{url}/**/[12]*.{extension}", [one, two]),
        (f"{url}/d", [one | {"k": "x"}, two | {"k": None}]),
        (f"{url}/table", [{"id": 3}]),
    ]:
        assert rows_and_notes(db, f"SELECT * FROM '{source}' ORDER BY id", env)[0] == expected
    if extension != "arrow":
        sql = f"SELECT filename FROM read_{extension.split('.')[0]}('{url}/d/', filename => true)"
        assert rows_and_notes(db, sql, env)[0] == [{"filename": second}, {"filename": first}]
    missing = run(db, f"SELECT * FROM '{url}/none.{extension}?sig=secret'", env)
    assert f"there is no file {url}/none.{extension}" in missing.stderr
    assert "secret" not in missing.stderr
