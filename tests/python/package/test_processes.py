"""Threads, signals, `fork` and exit."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

ENDLESS = "SELECT value FROM range(9000000000000)"


def test_threads_share_a_connection(db, versions):
    db.sql("CREATE TABLE t (n INT)")

    def insert_and_read(n):
        db.sql("INSERT INTO t VALUES (?)", [n])
        return db.sql("SELECT n FROM t WHERE n = ?", [n]).fetchall()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(insert_and_read, range(12))) == [[(n,)] for n in range(12)]
    assert versions("t") == 13


@pytest.mark.parametrize(
    "call",
    [
        f"db.sql('INSERT INTO t {ENDLESS} WHERE value % 999 = 0')",
        f"db.sql('SELECT max(value) FROM ({ENDLESS})').fetchall()",
        f"db.execute('{ENDLESS} WHERE value % 2 = 2').fetchone()",
        f"pyarrow.table(db.sql('{ENDLESS} WHERE value % 2 = 2'))",
        f"dl.write_dataset(db.sql('{ENDLESS} WHERE value % 999 = 0'), 't.lance', 'append')",
    ],
)
def test_ctrl_c_cancels_and_leaves_no_version(python, call):
    # The signal comes from a Python thread, which could not run if the call held the GIL.
    printed = python(f"""
        import os, pyarrow, signal, threading
        db = dl.connect()
        db.sql("CREATE TABLE t (value BIGINT)")
        threading.Timer(0.7, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            {call}
        except (KeyboardInterrupt, pyarrow.ArrowInvalid) as error:
            assert "KeyboardInterrupt" in repr(error)
            print(db.sql("SELECT count(*) FROM lance_versions('t')").fetchall())
    """)
    assert printed == "[(1,)]\n"


def test_a_long_statement_shows_progress_and_clears_it(python):
    printed = python("""
        import pyarrow as pa, sys, threading
        shown = threading.Event()

        class Screen:
            def write(self, text):
                sys.stdout.write(text)
                if "rows written" in text:
                    shown.set()
            def flush(self):
                pass

        def batches():
            while not shown.wait(0.05):
                yield pa.record_batch({"n": range(8192)})

        sys.stderr = Screen()
        rows = pa.RecordBatchReader.from_batches(pa.schema({"n": pa.int64()}), batches())
        dl.connect(progress=True).sql("CREATE TABLE t AS SELECT * FROM rows")
    """)
    *lines, last = filter(None, printed.split("\r"))
    assert " s, " in lines[-1] and last == " " * len(lines[-1].rstrip())


def test_fork(python):
    printed = python(f"""
        import os, warnings
        warnings.simplefilter("ignore")

        def in_child(*calls):
            if os.fork() == 0:
                for call in calls:
                    try:
                        print(call(), flush=True)
                    except dl.InterfaceError as error:
                        print("spawn" in str(error), flush=True)
                raise SystemExit
            assert os.wait()[1] == 0

        in_child(lambda: dl.connect().sql("SELECT 1").fetchall())
        db = dl.connect()
        result, cursor = db.sql("SELECT 1"), db.execute("{ENDLESS} WHERE value % 2 = 0")
        in_child(dl.connect, lambda: db.sql("SELECT 1"), result.fetchall, cursor.fetchone)
        print(result.fetchall(), cursor.fetchone()[0] % 2)
    """)
    assert printed == "[(1,)]\n" + "True\n" * 4 + "[(1,)] 0\n"


def test_exit_while_a_python_stream_is_being_read(python):
    printed = python("""
        import itertools, pyarrow as pa
        batches = (pa.record_batch({"n": range(8192)}) for _ in itertools.count())
        rows = pa.RecordBatchReader.from_batches(pa.schema({"n": pa.int64()}), batches)
        cursor = dl.connect().execute("SELECT n FROM rows WHERE n % 2 = 0")
        print(len(cursor.fetchone()))
    """)
    assert printed == "1\n"


@pytest.mark.parametrize("query", ["SELECT 1", f"SELECT max(value) FROM ({ENDLESS})"])
def test_exit_while_daemon_threads_run_queries(python, query):
    printed = python(f"""
        import threading, time
        db = dl.connect()

        def work():
            while True:
                db.sql("{query}").fetchall()

        for _ in range(2):
            threading.Thread(target=work, daemon=True).start()
        time.sleep(0.3)
        print("done")
    """)
    assert printed == "done\n"


def test_the_package_has_the_shell(tmp_path):
    shell = [sys.executable, "-m", "datafusion_lance", "--format=csv", "-q"]
    done = subprocess.run([*shell, "-c", "SELECT 1 AS a; SELEC"], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout) == (1, b"a\n1\n")

    with subprocess.Popen([*shell, "-c", ENDLESS], cwd=tmp_path, stdout=subprocess.PIPE) as running:
        assert running.stdout.readline() == b"value\n"
        time.sleep(0.2)
        running.send_signal(2)
        running.stdout.read()
    assert running.returncode == 130
