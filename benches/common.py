"""What the benchmarks in Python share: TPC-H's tables and queries, and a way to time engines."""

import multiprocessing
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import datafusion_lance as dl

QUERIES = Path(__file__).parent / "tpch/queries"
TABLES = ["customer", "lineitem", "nation", "orders", "part", "partsupp", "region", "supplier"]
HEADER = "| Work | Ours, ms | Peer | Peer, ms | Speed |\n|---|---:|---|---:|---:|"

# The seconds that something took, and the rows that it gave.
Timing = tuple[float, int]


def timed(work: Callable[[], int]) -> Timing:
    start = time.perf_counter()
    rows = work()
    return time.perf_counter() - start, rows


def compare(engines: Mapping[str, Callable[[], Timing]], runs: int) -> dict[str, float]:
    """The median seconds of each engine. They take turns, after one run that is not timed."""
    rounds = [{name: engine() for name, engine in engines.items()} for _ in range(runs + 1)]
    if len({rows for timings in rounds for _, rows in timings.values()}) != 1:
        raise RuntimeError(f"the engines disagree: {rounds}")
    return {name: statistics.median(r[name][0] for r in rounds[1:]) for name in engines}


def generate(folder: Path, scale: float) -> None:
    import lance
    import pyarrow.parquet

    if (folder / "by-pylance").exists():
        return
    command = ["tpchgen-cli", "parquet", f"--scale-factor={scale}", f"--output-dir={folder}"]
    subprocess.run(command, check=True)
    for table in TABLES:
        rows = pyarrow.parquet.read_table(folder / f"{table}.parquet")
        dl.write_dataset(rows, folder / f"{table}.lance", "overwrite")
    lineitem = pyarrow.parquet.read_table(folder / "lineitem.parquet")
    lance.write_dataset(lineitem, folder / "by-pylance")


def tpch_query(number: int) -> str:
    return (QUERIES / f"q{number}.sql").read_text().strip().rstrip(";")


def print_row(work: str, ours: float, peer: str, theirs: float) -> None:
    print(f"| {work} | {ours * 1000:,.0f} | {peer} | {theirs * 1000:,.0f} | {theirs / ours:.2f} |")


def against_pylance(
    job: Callable[[str, Path], Timing], ours: Mapping[str, str], folder: Path, runs: int
) -> None:
    """Prints a row for each of `ours`, which maps the engines of `job` to titles.

    pylance gets the better of its default threads and one for each core.
    """
    context = multiprocessing.get_context("spawn")
    threads = ("LANCE_CPU_THREADS", str(os.cpu_count()))
    with (
        ProcessPoolExecutor(1, context) as default,
        ProcessPoolExecutor(1, context, os.putenv, threads) as all_cores,
    ):
        engines: dict[str, Callable[[], Timing]] = {
            "pylance": lambda: default.submit(job, "pylance", folder).result(),
            "pylance, all cores": lambda: all_cores.submit(job, "pylance", folder).result(),
            **{name: partial(job, name, folder) for name in ours},
        }
        times = compare(engines, runs)
    best = min(times["pylance"], times["pylance, all cores"])
    for name, title in ours.items():
        print_row(title, times[name], "pylance", best)
