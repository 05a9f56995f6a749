"""The connection as a DB-API 2.0 driver."""

import datafusion_lance as dl
import pandas as pd
import pytest


def test_a_cursor(db):
    cursor = db.cursor()
    with pytest.raises(dl.ProgrammingError):
        cursor.fetchone()
    cursor.execute("CREATE TABLE t AS SELECT value AS n, 'a' AS s, now() AS at FROM range(20000)")
    assert (cursor.description, cursor.rowcount, cursor.fetchall()) == (None, -1, [])
    cursor.execute("SELECT * FROM t WHERE n >= ? ORDER BY n", (1,))
    assert db.execute("DELETE FROM t").rowcount == 20000
    columns = [column[:2] for column in cursor.description]
    assert columns == [("n", dl.NUMBER), ("s", dl.STRING), ("at", dl.DATETIME)]
    assert columns[0][1] != dl.STRING
    rows = [cursor.fetchone(), *cursor.fetchmany(), *cursor.fetchmany(9000), *cursor.fetchall()]
    assert [row[0] for row in rows] == list(range(1, 20000))
    assert (cursor.fetchone(), cursor.fetchall()) == (None, [])


def test_a_cursor_that_failed_does_not_seem_to_have_ended(db):
    cursor = db.execute("SELECT 1 / value FROM range(3)")
    for _ in range(2):
        with pytest.raises(dl.DataError):
            cursor.fetchall()


def test_executemany_of_an_insert_is_one_version(db, versions):
    db.sql("CREATE TABLE t (n INT, s VARCHAR)")
    rows = [(n, None if n % 3 else str(n)) for n in range(-1500, 1500)]
    assert db.executemany("INSERT INTO t VALUES (?, ?)", iter(rows)).rowcount == 3000
    assert db.executemany("INSERT INTO t VALUES (?, ?)", []).rowcount == 0
    assert db.sql("SELECT * FROM t ORDER BY n").fetchall() == rows
    with pytest.raises(dl.DataError):
        db.executemany("INSERT INTO t VALUES (?, ?)", [(1, "a"), ("one", "b")])
    assert versions("t") == 2

    sets = [{"n": n} for n in range(2000, 2100)]
    assert db.executemany("INSERT INTO t (n) SELECT $n + value FROM range(2)", sets).rowcount == 200
    assert db.executemany("INSERT INTO t VALUES (1, 'a')", [(), ()]).rowcount == 2
    assert versions("t") == 4


def test_executemany_of_other_statements_runs_each(db):
    db.sql("CREATE TABLE t AS SELECT 1 AS n")
    assert db.executemany("UPDATE t SET n = n * ?", [[2], [3]]).rowcount == 2
    assert db.execute("SELECT * FROM t").fetchall() == [(6,)]
    with pytest.raises(dl.ProgrammingError, match="one set"):
        db.executemany("SELECT ?", [[1], [2]])


def test_rollback_does_not_pretend(db):
    db.sql("CREATE TABLE t AS SELECT 1 AS n")
    with pytest.raises(dl.NotSupportedError, match="nothing to roll back"):
        db.rollback()
    db.commit()
    assert db.execute("SELECT * FROM t").fetchall() == [(1,)]


def test_closing(db):
    with db.cursor() as closed:
        closed.execute("SELECT 1")
    with pytest.raises(dl.InterfaceError, match="cursor is closed"):
        closed.fetchall()
    cursor = db.execute("SELECT 1")
    db.close()
    for use in [cursor.fetchone, db.cursor, db.commit, lambda: db.sql("SELECT 1")]:
        with pytest.raises(dl.InterfaceError, match="connection is closed"):
            use()


@pytest.mark.filterwarnings("ignore:pandas only supports SQLAlchemy")
def test_pandas_read_sql(db):
    query = "SELECT value AS n, 'a' AS s FROM range(5) WHERE value > ? ORDER BY n"
    assert pd.read_sql(query, db, params=[2]).to_dict("list") == {"n": [3, 4], "s": ["a", "a"]}
    assert [len(chunk) for chunk in pd.read_sql(query, db, params=[1], chunksize=2)] == [2, 1]
