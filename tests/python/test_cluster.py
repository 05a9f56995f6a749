"""A scheduler and two executors as separate processes, on a folder and on S3."""

import os
import socket
import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lance
import pytest

QUERIES = Path(__file__).parents[2] / "benches/tpch/queries"
TPCH_TABLES = "customer lineitem nation orders part partsupp region supplier".split()


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Cluster:
    def __init__(self, logs):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.logs = [logs / f"{name}.log" for name in ["scheduler", "first", "second"]]
        scheduler = ["scheduler", "--bind", self.address, "--executor-timeout", "8"]
        executor = ["executor", "--scheduler", self.address, "--tasks", "1"]
        self.processes = []
        for role, log in zip([scheduler, executor, executor], self.logs, strict=True):
            with log.open("w") as output:
                environment = os.environ | {"TMPDIR": str(logs)}
                process = subprocess.Popen(
                    ["lance-ballista", *role], stderr=output, env=environment
                )
                self.processes.append(process)

    def count(self, message):
        """How often each executor has logged `message`."""
        return [log.read_text().count(message) for log in self.logs[1:]]

    def jobs(self):
        return self.logs[0].read_text().count("Submitting execution graph")

    def sql(self, db, statements, *arguments):
        partitions = "SET datafusion.execution.target_partitions = 4"
        return db.sql(f"{partitions}; {statements}", "--cluster", self.address, *arguments)


@pytest.fixture(autouse=True)
def s3_credentials(monkeypatch):
    """Clients and executors alike find the test server in their environment."""
    for name, source in [
        ("AWS_ENDPOINT", "ENDPOINT"),
        ("AWS_REGION", "REGION"),
        ("AWS_ACCESS_KEY_ID", "ACCESS_KEY"),
        ("AWS_SECRET_ACCESS_KEY", "SECRET_KEY"),
    ]:
        monkeypatch.setenv(name, os.environ[f"TEST_S3_{source}"])
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")


@pytest.fixture
def cluster(tmp_path_factory, s3_credentials):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        wait_for(lambda: cluster.count("Executor registration succeed") == [1, 1])
        yield cluster
    finally:
        for process in cluster.processes:
            process.kill()
            process.wait()


@pytest.fixture(params=["folder", "s3"])
def location(request):
    bucket = os.environ["TEST_S3_BUCKET"]
    return f"s3://{bucket}/{uuid.uuid4()}" if request.param == "s3" else "tables"


def rounded(rows):
    """Floats are summed in another order on a cluster."""
    return [
        {name: float(f"{v:.10g}") if isinstance(v, float) else v for name, v in row.items()}
        for row in rows
    ]


def test_tpch_gives_the_answers_of_one_process(db, cluster, location):
    generate = ["tpchgen-cli", "parquet", "--scale-factor", "0.01", "--output-dir", db.path]
    subprocess.run(generate, check=True, capture_output=True)
    creates = [f"CREATE TABLE {name} AS SELECT * FROM '{name}.parquet'" for name in TPCH_TABLES]
    db.sql(";".join(creates), location)

    # A row between the answers keeps them apart.
    texts = [(QUERIES / f"q{number}.sql").read_text() for number in range(1, 23)]
    script = "".join(f"SELECT {n} AS query; {text};" for n, text in enumerate(texts, 1))
    expected = db.sql(script, location)
    assert len(expected) > 500
    assert rounded(cluster.sql(db, script, location)) == rounded(expected)
    assert cluster.jobs() == 22
    assert min(cluster.count("Finished task")) > 22


def test_writers_run_on_executors_and_commit_once(db, cluster, location):
    rows = "SELECT value AS id, value % 5 AS k FROM range(60000)"
    db.sql(f"CREATE TABLE source AS {rows}", location)
    for statement, count in [
        ("CREATE TABLE t AS SELECT * FROM source", 60000),
        ("INSERT INTO t SELECT id + 60000, k FROM source WHERE k = 0", 72000),
        ("INSERT OVERWRITE t SELECT * FROM t WHERE id < 50000 ORDER BY id DESC", 50000),
    ]:
        cluster.sql(db, statement, location)
        check = "SELECT count(id) AS n, count(DISTINCT id) AS d FROM t"
        assert db.sql(check, location) == [{"n": count, "d": count}]
    assert db.sql("SELECT id FROM t LIMIT 2", location) == [{"id": 49999}, {"id": 49998}]
    assert db.sql("SELECT count(*) AS n FROM lance_versions('t')", location) == [{"n": 3}]

    # This table's one writer reads every partition of a shuffle.
    grouped = "SELECT id, max(k) AS k FROM t GROUP BY id"
    cluster.sql(db, f"CREATE TABLE p PARTITIONED BY (k) AS {grouped}", location)
    sizes = db.sql("SELECT num_rows FROM lance_fragments('p')", location)
    assert sizes == [{"num_rows": 10000}] * 5
    assert cluster.jobs() == 4
    assert min(cluster.count("Finished task")) > 0


def test_a_sorted_table_is_written_in_order_on_a_cluster(db, cluster):
    db.sql("CREATE TABLE source AS SELECT value AS id FROM range(60000)")
    db.sql("CREATE TABLE t (k BIGINT, n BIGINT) WITH ORDER (k DESC)")
    cluster.sql(db, "INSERT INTO t SELECT id % 5000, count(*) FROM source GROUP BY 1")
    assert cluster.jobs() == 1
    expected = [{"k": k, "n": 12} for k in reversed(range(5000))]
    assert db.sql("SELECT * FROM t LIMIT 6000") == expected


@pytest.mark.parametrize("hash_joins", ["false", "true"])
def test_statements_give_the_same_rows_wherever_they_run(db, cluster, hash_joins):
    db.sql(
        """CREATE TABLE t AS SELECT value AS id, nullif(value % 7, 3) AS k, 'w' || (value % 9) AS s,
             arrow_cast([value, 1], 'FixedSizeList(2, Float32)') AS v FROM range(30000) ORDER BY id;
           CREATE TABLE u AS SELECT value * 2 AS k FROM range(6) ORDER BY k"""
    )
    (db.path / "f.csv").write_text("k\n2\n")
    script = f"""SET datafusion.optimizer.prefer_hash_join = {hash_joins};
        SELECT id FROM t LIMIT 3 OFFSET 20000;
        SELECT id FROM t ORDER BY id DESC LIMIT 3;
        SELECT id FROM t WHERE id % 4000 = 0 ORDER BY id;
        SELECT count(*) FROM t a JOIN t b ON a.id = b.id + 1 AND a.s < b.s;
        SELECT u.k, count(id) FROM u LEFT JOIN t ON u.k = t.k GROUP BY 1 ORDER BY 1;
        SELECT u.k, count(id) FROM u FULL JOIN t ON u.k + 4 < t.k GROUP BY 1 ORDER BY 1;
        SELECT count(*) FROM u WHERE k NOT IN (SELECT k FROM t);
        SELECT count(*) FROM t WHERE k NOT IN (SELECT k FROM u);
        SELECT count(*) FROM (SELECT * FROM t LIMIT 10) a JOIN t b USING (s);
        SELECT max(r) FROM (SELECT sum(id) OVER (PARTITION BY s ORDER BY id) AS r FROM t);
        SELECT k FROM t INTERSECT SELECT k FROM u ORDER BY 1;
        SELECT count(*) FROM (SELECT k FROM t UNION ALL SELECT k FROM u) WHERE k > 1;
        SELECT count(*), sum(id) FROM t TABLESAMPLE (1 PERCENT) REPEATABLE (1);
        SELECT count(*) FROM t JOIN 'f.csv' f ON t.k = f.k;
        SELECT id FROM lance_vector_search(t, v, [70.2, 1], k => 3) WHERE s = 'w1';
        WITH RECURSIVE r AS (SELECT min(k) AS n FROM u UNION ALL SELECT n + 1 FROM r WHERE n < 2)
          SELECT * FROM r ORDER BY n"""
    assert cluster.sql(db, script) == db.sql(script)
    assert 8 <= cluster.jobs() < 15

    # Storage order stands in for the sort, which changes the plan's nodes.
    jobs = cluster.jobs()
    ordered = "SELECT id FROM t WHERE k = 2 ORDER BY id"
    assert cluster.sql(db, ordered) == db.sql(ordered)
    assert cluster.jobs() == jobs + 1

    changes = "DELETE FROM u WHERE k IN (SELECT k FROM t); UPDATE u SET k = k + 1; OPTIMIZE u"
    cluster.sql(db, changes)
    assert db.sql("SELECT k FROM u ORDER BY k") == [{"k": 9}, {"k": 11}]


def test_a_failed_job_leaves_no_version(db, cluster):
    db.sql("CREATE TABLE t AS SELECT value AS id FROM range(60000)")
    with pytest.raises(AssertionError, match="Divide by zero|DivideByZero"):
        cluster.sql(db, "INSERT INTO t SELECT 1 / (id - 59999) FROM t")
    assert cluster.jobs() == 1
    assert lance.dataset(db.table("t")).version == 1


def test_an_insert_outlives_a_killed_executor(db, cluster):
    db.sql("CREATE TABLE source AS SELECT value AS id FROM range(100000)")
    db.sql("CREATE TABLE t (id BIGINT, slow TEXT)")
    insert = "INSERT INTO t SELECT id, encode(sha512(id::TEXT), 'hex') FROM source"
    with ThreadPoolExecutor() as pool:
        client = pool.submit(cluster.sql, db, insert)
        # The first executor has staged one writer's files, and is in the middle of another's.
        wait_for(lambda: cluster.count("Execute task")[0] == 2 or client.done())
        cluster.processes[1].kill()
        assert not client.done()
        assert client.result() == [{"count": 100000}]

    dataset = lance.dataset(db.table("t"))
    assert dataset.version == 2
    assert sorted(dataset.to_table(["id"])["id"].to_pylist()) == list(range(100000))


def test_a_missing_scheduler_is_an_error(db):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(AssertionError, match="no scheduler answers"):
            db.sql("SELECT 1", "--cluster", f"127.0.0.1:{unused.getsockname()[1]}")
