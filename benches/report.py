"""Puts the benchmarks' results into the tables and the chart of docs/performance.md.

    python benches/report.py RESULTS

RESULTS holds the JSON files of `cargo bench --bench scan -- --save RESULTS`, and what the other
benchmarks print, as NAME.md. Each replaces what follows `<!-- NAME -->` in the page, up to
`<!-- end -->`. A table without new results stays as it is.
"""

import argparse
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean

from matplotlib import rc_context
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
OURS, PLAIN, PARQUET = "Ours", "Ours, plain session", "Parquet"
PEERS = [PARQUET, "Lance's provider", "DuckDB", "Vortex", "Memory"]
TITLES = {
    "tpch": "TPC-H",
    "documents": "Documents",
    "visits": "Web visits",
    "sales": "Sales",
    "lineitem": "`lineitem`",
    "logs": "Logs",
    "pylance": "TPC-H as pylance writes it",
    "embeddings": "Embeddings",
    "s3": "TPC-H on S3",
}
CHARTED = ["tpch", "documents", "visits", "sales"]


@dataclass
class Suite:
    """The results of one suite of the scan benchmark."""

    # Each query's name, and the milliseconds of each engine.
    times: list[tuple[str, dict[str, float]]]
    sizes: dict[str, int] = field(default_factory=dict)
    # The requests and bytes of each engine, on S3.
    traffic: dict[str, tuple[int, int]] = field(default_factory=dict)

    def has(self, engine: str) -> bool:
        return engine in self.times[0][1]

    def speeds(self, engine: str, peer: str) -> list[float]:
        return [times[peer] / times[engine] for _, times in self.times]

    def mean_and_lowest(self, engine: str, peer: str) -> str:
        if not (self.has(engine) and self.has(peer)):
            return ""
        speeds = self.speeds(engine, peer)
        return f"{geometric_mean(speeds):.2f} ({min(speeds):.2f})"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def peers_of(suites: Iterable[Suite]) -> list[str]:
    suites = list(suites)
    return [peer for peer in PEERS if any(suite.has(peer) for suite in suites)]


def summary(suites: Mapping[str, Suite]) -> str:
    others = peers_of(suites.values())[1:]
    pairs = [(OURS, PARQUET), (PLAIN, PARQUET), *((OURS, peer) for peer in others)]
    return table(
        ["Suite", PARQUET, f"{PARQUET}, on a plain session", *others],
        (
            [TITLES[name], *(suite.mean_and_lowest(*pair) for pair in pairs)]
            for name, suite in suites.items()
        ),
    )


def sizes(suites: Mapping[str, Suite]) -> str:
    engines = [OURS, *(peer for peer in peers_of(suites.values()) if peer != "Memory")]

    def megabytes(suite: Suite, engine: str) -> str:
        return f"{suite.sizes[engine] / 1e6:,.0f}" if engine in suite.sizes else ""

    return table(
        ["MB", *engines],
        (
            [TITLES[name], *(megabytes(suite, engine) for engine in engines)]
            for name, suite in suites.items()
            if suite.sizes
        ),
    )


def queries(suite: Suite) -> str:
    peers = peers_of([suite])
    return table(
        ["Query", "Ours, ms", *peers],
        (
            [name, f"{times[OURS]:.1f}", *(f"{times[peer] / times[OURS]:.2f}" for peer in peers)]
            for name, times in suite.times
        ),
    )


def traffic(suite: Suite) -> str:
    return table(
        ["Engine", "Requests", "MB"],
        (
            [name, f"{count:,}", f"{size / 1e6:,.0f}"]
            for name, (count, size) in suite.traffic.items()
        ),
    )


def draw(suites: Mapping[str, Suite], path: Path) -> None:
    """Each engine's speed against Parquet, a panel for each suite."""
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    [panels] = figure.subplots(1, len(suites), sharey=True, squeeze=False)
    for panel, (name, suite) in zip(panels, suites.items(), strict=True):
        engines = [engine for engine in [OURS, PLAIN, *PEERS[:-1]] if suite.has(engine)]
        speeds = [geometric_mean(suite.speeds(engine, PARQUET)) for engine in engines]
        colors = ["#1f6fb2" if engine in (OURS, PLAIN) else "#a0a7ae" for engine in engines]
        panel.bar_label(panel.barh(engines, speeds, color=colors), fmt="%.1f", padding=2)
        panel.set(title=TITLES[name], xticks=[], xlim=(0, max(speeds) * 1.25))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("Speed against DataFusion on Parquet; longer is faster", fontsize="medium")
    # The same results then give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "peers"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("results", type=Path)
    results: Path = parser.parse_args().results
    files = {name: results / f"{name}.json" for name in TITLES}
    suites = {
        name: Suite(**json.loads(file.read_text())) for name, file in files.items() if file.exists()
    }
    tables = {file.stem: file.read_text().strip() for file in results.glob("*.md")}
    tables |= {name: queries(suite) for name, suite in suites.items()}
    if "s3" in suites:
        tables["traffic"] = traffic(suites["s3"])
    if all(name in suites for name in CHARTED):
        tables |= {"summary": summary(suites), "sizes": sizes(suites)}
        draw({name: suites[name] for name in CHARTED}, DOCS / "peers.svg")

    def replace(found: re.Match[str]) -> str:
        name = found[1]
        return f"<!-- {name} -->\n{tables[name]}\n<!-- end -->" if name in tables else found[0]

    page = DOCS / "performance.md"
    page.write_text(re.sub(r"(?s)<!-- (\w+) -->.*?<!-- end -->", replace, page.read_text()))


if __name__ == "__main__":
    main()
