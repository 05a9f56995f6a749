"""DuckDB as an engine of the scan benchmark, which runs this. `protocol.rs` has the messages.

duckdb_worker.py --convert PARQUET DATABASE
duckdb_worker.py --worker SETUP
"""

import json
import sys
import time

import duckdb


def convert(parquet: str, database: str) -> None:
    with duckdb.connect(database) as db:
        db.execute("CREATE TABLE data AS FROM read_parquet(?)", [parquet])


def serve(setup_json: str) -> None:
    setup, started = json.loads(setup_json), time.perf_counter()
    db = duckdb.connect(config={"threads": setup["cores"], "autoinstall_known_extensions": False})
    # DataFusion does not keep the order of rows either.
    db.execute("SET preserve_insertion_order = false")
    for number, (name, location) in enumerate(setup["tables"]):
        quoted = location.replace("'", "''")
        db.execute(f"ATTACH '{quoted}' AS db{number} (READ_ONLY)")
        db.table(f"db{number}.data").create_view(name)
    open_millis = (time.perf_counter() - started) * 1000
    print("ready", flush=True)
    for line in sys.stdin:
        started = time.perf_counter()
        rows = len(db.sql(json.loads(line)["sql"]).to_arrow_table())
        millis = (time.perf_counter() - started) * 1000
        reply = {"millis": millis, "open_millis": open_millis, "rows": rows, "peak_megabytes": 0}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "--convert":
        convert(*sys.argv[2:])
    else:
        serve(sys.argv[2])
