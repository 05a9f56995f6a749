"""The Python package against the same engine in Rust, and against pylance.

    python benches/python.py LANCE_SQL FOLDER [--scale 1] [--runs 5]

LANCE_SQL is a release build of the Rust program, not the wheel's command. FOLDER keeps the data. It
needs the wheel, pandas, pylance and tpchgen-cli.
"""

import argparse
import re
import shutil
import statistics
import subprocess
import time
from functools import cache, partial
from pathlib import Path

import datafusion_lance as dl
import pandas as pd
from common import HEADER, Timing, against_pylance, compare, generate, print_row, timed, tpch_query

# The types that a frame usually has. Decimals and dates would be Python objects in pandas.
FRAME = """
    SELECT * REPLACE (
        l_quantity::DOUBLE AS l_quantity, l_extendedprice::DOUBLE AS l_extendedprice,
        l_discount::DOUBLE AS l_discount, l_tax::DOUBLE AS l_tax,
        l_shipdate::TIMESTAMP AS l_shipdate, l_commitdate::TIMESTAMP AS l_commitdate,
        l_receiptdate::TIMESTAMP AS l_receiptdate
    ) FROM lineitem"""


def tpch(program: str, folder: Path, runs: int) -> None:
    db = dl.connect(folder)
    command, pipe = [program, str(folder), "--format=arrow"], subprocess.PIPE
    shell = subprocess.Popen(command, stdin=pipe, stdout=subprocess.DEVNULL, stderr=pipe, text=True)

    def in_rust(sql: str) -> Timing:
        print(sql, ";", file=shell.stdin, flush=True)
        summary = shell.stderr.readline() if shell.stderr else ""
        if (found := re.match(r"(\d+) rows? in ([\d.]+) s", summary)) is None:
            raise RuntimeError(summary)
        return float(found[2]), int(found[1])

    def in_python(sql: str) -> Timing:
        return timed(lambda: len(db.sql(sql).to_arrow()))

    times = [
        compare({"python": partial(in_python, sql), "rust": partial(in_rust, sql)}, runs)
        for sql in map(tpch_query, range(1, 23))
    ]
    shell.communicate()
    python, rust = (statistics.geometric_mean(t[name] for t in times) for name in times[0])
    print_row("TPC-H, geometric mean", python, "`lance-sql` in Rust", rust)


@cache
def frame(folder: Path) -> pd.DataFrame:
    return dl.connect(folder).sql(FRAME).to_pandas()


def read(engine: str, folder: Path) -> Timing:
    import lance

    if engine == "pylance":
        return timed(lambda: len(lance.dataset(folder / "by-pylance").to_table()))
    return timed(lambda: len(dl.connect(folder).sql("SELECT * FROM lineitem").to_arrow()))


def write(engine: str, folder: Path) -> Timing:
    import lance

    rows, uri = frame(folder), folder / "written.lance"
    shutil.rmtree(uri, ignore_errors=True)
    start = time.perf_counter()
    if engine == "pylance":
        lance.write_dataset(rows, uri)
    elif engine == "write_dataset":
        dl.write_dataset(rows, uri)
    else:
        dl.connect(folder).sql("CREATE TABLE written AS SELECT * FROM rows")
    return time.perf_counter() - start, lance.dataset(uri).count_rows()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("lance_sql")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--runs", type=int, default=5)
    given = parser.parse_args()
    folder = given.folder / f"tpch-{given.scale:g}"
    generate(folder, given.scale)
    print(HEADER)
    tpch(given.lance_sql, folder, given.runs)
    against_pylance(read, {"to_arrow": "`lineitem` to Arrow"}, folder, given.runs)
    writers = {name: f"A pandas frame, by `{name}`" for name in ["write_dataset", "CREATE TABLE"]}
    against_pylance(write, writers, folder, given.runs)


if __name__ == "__main__":
    main()
