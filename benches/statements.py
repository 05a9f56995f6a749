"""Loads beside DuckDB, and changes to a table beside pylance.

    python benches/statements.py FOLDER [loads] [changes] [inserts] [--runs 5]

FOLDER keeps the data. It needs the wheel, duckdb, pylance and tpchgen-cli.
"""

import argparse
import shutil
import time
from functools import partial
from pathlib import Path

import datafusion_lance as dl
import duckdb
from common import HEADER, Timing, against_pylance, compare, generate, print_row

SMALL_INSERTS = 2000
TABLE_ROWS = 1_500_000
# About 165 MB as CSV, and 360 MB as JSON Lines.
TEXT_FILES = {"rows.csv": 1_300_000, "rows.jsonl": 1_000_000}
# The condition of each change.
CHANGES = {
    "UPDATE of one row": "l_orderkey = 700003 AND l_linenumber = 1",
    "UPDATE of 1%": "l_partkey % 100 = 7",
    "DELETE of one row": "l_orderkey = 700003 AND l_linenumber = 1",
    "DELETE of 1%": "l_partkey % 100 = 7",
}
MERGE = """
    MERGE INTO changed t USING source s
    ON t.l_orderkey = s.l_orderkey AND t.l_linenumber = s.l_linenumber
    WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *"""


def load(engine: str, file: Path) -> Timing:
    """A text file into a new table on disk, until that is committed."""
    scratch = file.parent / "loaded"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    db = duckdb.connect(scratch / "t.duckdb") if engine == "DuckDB" else dl.connect(scratch)
    path = str(file).replace("'", "''")
    start = time.perf_counter()
    db.execute(f"CREATE TABLE t AS SELECT * FROM '{path}'")
    seconds = time.perf_counter() - start
    [(rows,)] = db.execute("SELECT count(*) FROM t").fetchall()
    db.close()
    return seconds, rows


def loads(folder: Path, runs: int) -> None:
    for name, count in TEXT_FILES.items():
        file = folder / name
        if not file.exists():
            rows = duckdb.read_parquet(str(folder / "lineitem.parquet")).limit(count)
            rows.query("rows", "COPY rows TO '{}'".format(str(file).replace("'", "''")))
        times = compare(
            {engine: partial(load, engine, file) for engine in ["ours", "DuckDB"]}, runs
        )
        work = f"Loading {file.stat().st_size // 1_000_000} MB of {file.suffix[1:].upper()}"
        print_row(work, times["ours"], "DuckDB", times["DuckDB"])


def unsynced(folder: Path) -> dl.Connection:
    """pylance never syncs, so ours does not here."""
    db = dl.connect(folder)
    db.sql("SET lance.sync_writes = false")
    return db


def fresh_table(engine: str, folder: Path, fragment_rows: int) -> Path:
    """The first rows of `lineitem`, as the engine itself writes them."""
    import lance
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(folder / "lineitem.parquet")
    rows = pyarrow.Table.from_batches([next(file.iter_batches(TABLE_ROWS))])
    uri = folder / "changed.lance"
    shutil.rmtree(uri, ignore_errors=True)
    if engine == "pylance":
        lance.write_dataset(rows, uri, max_rows_per_file=fragment_rows)
    else:
        dl.write_dataset(rows, uri, max_rows_per_file=fragment_rows)
    return uri


def optimize(engine: str, folder: Path) -> Timing:
    import lance

    uri, db = fresh_table(engine, folder, 15_000), unsynced(folder)
    start = time.perf_counter()
    if engine == "pylance":
        lance.dataset(uri).optimize.compact_files()
    else:
        db.sql("OPTIMIZE changed WITH (target_rows_per_fragment = 1048576)")
    seconds, compacted = time.perf_counter() - start, lance.dataset(uri)
    if len(compacted.get_fragments()) > 2:
        raise RuntimeError(f"{engine} has not compacted the table")
    return seconds, compacted.count_rows()


def change(name: str, engine: str, folder: Path) -> Timing:
    import lance

    uri, db, where = fresh_table(engine, folder, 1 << 20), unsynced(folder), CHANGES[name]
    start = time.perf_counter()
    match engine == "pylance", name.startswith("UPDATE"):
        case True, True:
            lance.dataset(uri).update({"l_suppkey": "0"}, where)
        case True, False:
            lance.dataset(uri).delete(where)
        case False, True:
            db.sql(f"UPDATE changed SET l_suppkey = 0 WHERE {where}")
        case False, False:
            db.sql(f"DELETE FROM changed WHERE {where}")
    return time.perf_counter() - start, lance.dataset(uri).count_rows("l_suppkey > 0")


def small_inserts(engine: str, folder: Path) -> Timing:
    import lance
    import pyarrow

    uri, db = folder / "changed.lance", unsynced(folder)
    shutil.rmtree(uri, ignore_errors=True)
    db.sql("CREATE TABLE changed (id BIGINT, name VARCHAR)")
    dataset, start = lance.dataset(uri), time.perf_counter()
    for row in range(SMALL_INSERTS):
        if engine == "pylance":
            dataset.insert(pyarrow.table({"id": [row], "name": ["a name"]}))
        else:
            db.sql("INSERT INTO changed VALUES (?, 'a name')", [row])
    return time.perf_counter() - start, lance.dataset(uri).count_rows()


def merge(step: int, engine: str, folder: Path) -> Timing:
    """Replaces every `step`th row, found by its key."""
    import lance

    uri, db = fresh_table(engine, folder, 1 << 20), unsynced(folder)
    source = lance.dataset(uri).take(list(range(step // 2, TABLE_ROWS, step)))
    start = time.perf_counter()
    if engine == "pylance":
        by_key = lance.dataset(uri).merge_insert(["l_orderkey", "l_linenumber"])
        by_key.when_matched_update_all().when_not_matched_insert_all().execute(source)
    else:
        db.sql(MERGE)
    return time.perf_counter() - start, lance.dataset(uri).count_rows()


def changes(folder: Path, runs: int) -> None:
    against_pylance(optimize, {"ours": "OPTIMIZE of 100 fragments"}, folder, runs)
    for name in CHANGES:
        against_pylance(partial(change, name), {"ours": name}, folder, runs)
    for name, step in [("MERGE of one row", TABLE_ROWS), ("MERGE of 1%", 100)]:
        against_pylance(partial(merge, step), {"ours": name}, folder, runs)


def inserts(folder: Path, runs: int) -> None:
    against_pylance(small_inserts, {"ours": f"{SMALL_INSERTS:,} one-row INSERTs"}, folder, runs)


def main() -> None:
    suites = {"loads": loads, "changes": changes, "inserts": inserts}
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("suites", nargs="*", default=list(suites), help=", ".join(suites))
    parser.add_argument("--runs", type=int, default=5)
    given = parser.parse_args()
    folder = given.folder / "tpch-1"
    generate(folder, 1)
    print(HEADER)
    for name in given.suites:
        suites[name](folder, given.runs)


if __name__ == "__main__":
    main()
