"""Pauses a statement at a request to S3, while pylance or another shell changes the table.

A seeded sample of the requests is taken. INTERLEAVINGS=all takes every one.
"""

import datetime as dt
import http.client
import http.server
import itertools
import os
import random
import subprocess
import threading
import uuid
from urllib.parse import urlsplit

import lance
import pyarrow as pa
import pytest

pytestmark = pytest.mark.skipif(
    "TEST_S3_ENDPOINT" not in os.environ, reason="needs scripts/with-s3"
)

ROWS = {n: n * 10 for n in range(1, 7)}
# A statement, and what it does to the rows.
STATEMENTS = {
    "INSERT INTO t VALUES (50, 5)": lambda rows: rows | {50: 5},
    "UPDATE t SET v = v + 1 WHERE id IN (1, 5)": lambda rows: {
        key: value + (key in (1, 5)) for key, value in rows.items()
    },
    "DELETE FROM t WHERE id = 3": lambda rows: {k: v for k, v in rows.items() if k != 3},
    "MERGE INTO t USING (VALUES (4, 0), (60, 6)) AS s (id, v) ON t.id = s.id "
    "WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *": lambda rows: (
        rows | {4: 0, 60: 6}
    ),
    "OPTIMIZE t": dict,
    "CREATE INDEX by_v ON t (v)": dict,
}


def storage_options(endpoint):
    return {
        "aws_endpoint": endpoint,
        "aws_region": os.environ["TEST_S3_REGION"],
        "aws_access_key_id": os.environ["TEST_S3_ACCESS_KEY"],
        "aws_secret_access_key": os.environ["TEST_S3_SECRET_KEY"],
        "aws_allow_http": "true",
    }


class Forwarder(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.turn:
            self.server.requests.append(f"{self.command} {self.path}")
            refused = self.server.before(len(self.server.requests) - 1, self.server.requests[-1])
        if refused:
            status, reply = 409, b"<Error><Code>ConditionalRequestConflict</Code></Error>"
            headers = {"Content-Length": str(len(reply))}
        else:
            connection = http.client.HTTPConnection(urlsplit(os.environ["TEST_S3_ENDPOINT"]).netloc)
            connection.request(self.command, self.path, body, dict(self.headers))
            response = connection.getresponse()
            status, headers, reply = response.status, dict(response.headers), response.read()
            connection.close()
            if headers.pop("Transfer-Encoding", None):
                headers["Content-Length"] = str(len(reply))
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *_):
        pass


class Table:
    """A new table `t` of three fragments, in a folder of its own."""

    def __init__(self):
        self.folder = f"s3://{os.environ['TEST_S3_BUCKET']}/{uuid.uuid4().hex}"
        self.uri = f"{self.folder}/t.lance"
        self.options = storage_options(os.environ["TEST_S3_ENDPOINT"])
        self.write(ROWS, max_rows_per_file=2)

    def write(self, rows, **options):
        rows = pa.table({"id": list(rows), "v": list(rows.values())})
        lance.write_dataset(rows, self.uri, storage_options=self.options, **options)

    def open(self):
        return lance.dataset(self.uri, storage_options=self.options)

    def rows(self):
        dataset = self.open()
        dataset.validate()
        found = sorted(zip(*dataset.to_table().to_pydict().values(), strict=True))
        assert dataset.count_rows("v >= 0") == len(found)
        return found

    def sql(self, statement, endpoint=None):
        options = storage_options(endpoint or os.environ["TEST_S3_ENDPOINT"])
        environment = os.environ | {key.upper(): value for key, value in options.items()}
        command = ["lance-sql", "-q", self.folder, "-c", statement]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)

    def sql_through_proxy(self, statement, before=lambda number, request: False):
        """Calls `before` ahead of each request, and answers 409 if it returns True."""
        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Forwarder) as proxy:
            proxy.requests, proxy.before, proxy.turn = [], before, threading.Lock()
            threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
            try:
                return self.sql(statement, f"http://127.0.0.1:{proxy.server_port}"), proxy.requests
            finally:
                proxy.shutdown()


def puts_manifest(request):
    return request.startswith("PUT") and request.endswith(".manifest")


def pylance_maintains(table):
    table.open().delete("id = 2")
    table.open().optimize.compact_files()
    table.write({100: 1}, mode="append")
    table.open().cleanup_old_versions(dt.timedelta(0))


def pylance_appends(table):
    table.open().delete("id = 2")
    table.write({100: 1}, mode="append")
    table.open().cleanup_old_versions(dt.timedelta(0))


def shell_maintains(table):
    script = (
        "DELETE FROM t WHERE id = 2; OPTIMIZE t; INSERT INTO t VALUES (100, 1);"
        "VACUUM t WITH (retain_n_versions = 1)"
    )
    done = table.sql(script)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("statement", STATEMENTS, ids=lambda statement: statement.split()[0])
def test_a_paused_statement_takes_effect_once_or_says_otherwise(statement):
    done, requests = Table().sql_through_proxy(statement)
    assert done.returncode == 0, done.stderr
    rivals = [pylance_maintains, pylance_appends, shell_maintains]
    cases = list(itertools.product(range(len(requests)), rivals))
    if os.environ.get("INTERLEAVINGS") != "all":
        commit = max(number for number, request in enumerate(requests) if puts_manifest(request))
        cases = [(commit, rival) for rival in rivals] + random.Random(statement).sample(cases, 3)

    # The rivals change other rows than the statement does, so every order gives the same.
    without = {key: value for key, value in ROWS.items() if key != 2} | {100: 1}
    absent, present = sorted(without.items()), sorted(STATEMENTS[statement](without).items())
    acknowledged = 0
    for pause, rival in cases:
        table, ran = Table(), []

        def before(number, _request, pause=pause, rival=rival, table=table, ran=ran):
            if number == pause:
                ran.append(rival(table))

        done, _ = table.sql_through_proxy(statement, before)
        where = f"paused at {requests[pause]} for {rival.__name__}: {done.stderr}"
        assert ran, where
        if done.returncode == 0:
            acknowledged += 1
            assert table.rows() == present, where
            assert bool(table.open().describe_indices()) == ("INDEX" in statement), where
        elif "is unknown" in done.stderr:
            assert table.rows() in (absent, present), where
        else:
            assert table.rows() == absent, where
    assert acknowledged > 0


def test_status_409_is_a_lost_race():
    table, refusals = Table(), iter(range(3))
    done, requests = table.sql_through_proxy(
        "INSERT INTO t VALUES (50, 5)",
        lambda _, request: puts_manifest(request) and next(refusals, None) is not None,
    )
    assert done.returncode == 0, done.stderr
    assert sum(map(puts_manifest, requests)) == 4
    assert table.rows() == sorted((ROWS | {50: 5}).items())


def test_a_paused_drop_spares_the_next_table():
    table, created = Table(), []

    def create_once_it_is_gone(_number, _request):
        if not created and table.sql("CREATE TABLE t AS SELECT 7 AS id, 7 AS v").returncode == 0:
            created.append(True)

    done, _ = table.sql_through_proxy("DROP TABLE t", create_once_it_is_gone)
    assert done.returncode == 0, done.stderr
    assert created
    assert table.rows() == [(7, 7)]


def test_a_cleanup_of_chosen_versions_does_not_double_an_insert():
    table, requests = Table(), []

    def compact_after_the_put(_number, request):
        if requests and puts_manifest(requests[-1]):
            table.write({100: 1}, mode="append")
            table.open().optimize.compact_files()
            table.open().cleanup_old_versions(dt.timedelta(0), versions=[3])
        requests.append(request)

    done, _ = table.sql_through_proxy("INSERT INTO t VALUES (50, 5)", compact_after_the_put)
    assert done.returncode == 0, done.stderr
    assert [version["version"] for version in table.open().versions()] == [1, 2, 4, 5]
    assert table.rows() == sorted((ROWS | {50: 5, 100: 1}).items())
