"""Runs random queries and changes through `lance-sql` and DuckDB, and compares the rows.

`LANCE_DUCKDB_SEEDS=100` runs the first hundred seeds, and `LANCE_DUCKDB_SEEDS=40-50` a range.
"""

import json
import os
import re
import subprocess
from collections import Counter

import duckdb
import pytest
from random_sql import COLUMNS, TABLES, Generator

STATEMENTS = 60
PLAIN = "{sql}"
PREPARED = "PREPARE {name} AS {sql}; EXECUTE {name}"
VIEW = "CREATE VIEW {name} AS {sql}; SELECT * FROM {name}"


def seeds():
    first, _, end = os.environ.get("LANCE_DUCKDB_SEEDS", "5").rpartition("-")
    return range(int(first or 0), int(end))


def script(seed):
    """Statements, each with the rows that DuckDB gives, or `None` if it is no query."""
    generator, oracle, steps = Generator(seed), duckdb.connect(config={"threads": 1}), []

    def run(statement, *wrappers):
        """Lance gets the statement in one of the `wrappers`, if there are any."""
        # DuckDB would round a literal to the precision of the column that it is compared with.
        rows = oracle.execute(re.sub(r"TIMESTAMP\(\d\)", "TIMESTAMP", statement)).fetchall()
        text = generator.pick(*wrappers or [PLAIN]).format(sql=statement, name=f"s{len(steps)}")
        steps.append((text, rows if statement.startswith(("SELECT", "(")) else None))
        return rows

    columns = ", ".join(f"{name} {kind}" for name, kind in COLUMNS.items())
    for table in TABLES:
        run(f"CREATE TABLE {table} ({columns})")
        run(generator.fill(table))
        run(generator.fill(table))
    for _ in range(STATEMENTS):
        if generator.chance(0.8):
            run(generator.query(), PLAIN, PLAIN, PREPARED, VIEW)
            continue
        table = generator.pick(*TABLES)
        change = generator.change(table)
        run(change, PLAIN, PLAIN if change.startswith("MERGE") else PREPARED)
        if len(run(f"SELECT id, a, b, s, f FROM {table}")) < 4:
            run(generator.fill(table))
    return steps


def run_in_lance(folder, statements):
    """The rows of each statement up to the first that fails, and the error."""
    # A known error of DataFusion's, which docs/correctness.md lists.
    text = "SET datafusion.execution.skip_physical_aggregate_schema_check = true;\n"
    text += "".join(f"{statement};\nSELECT true AS finished;\n" for statement in statements)
    command = ["lance-sql", "-q", "--format=ndjson", folder]
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=600)
    results, rows = [], []
    for row in map(json.loads, done.stdout.splitlines()):
        if "finished" in row:
            results.append(rows)
            rows = []
        else:
            rows.append(tuple(row.values()))
    return results, done.stderr


@pytest.mark.parametrize("seed", seeds())
def test_random_statements_agree_with_duckdb(tmp_path, seed):
    steps = script(seed)
    results, error = run_in_lance(tmp_path, [statement for statement, _ in steps])
    previous = None
    for (statement, expected), rows in zip(steps, results, strict=False):
        if expected is not None:
            assert Counter(rows) == Counter(expected), f"{statement}\nafter {previous}"
        previous = statement
    assert len(results) == len(steps), f"{steps[len(results)][0]}\n{error}"
