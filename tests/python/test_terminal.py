"""The shell on a pseudo-terminal, read through a terminal emulator."""

import contextlib
import os
import time

import pexpect
import pyte
import pytest

# The child of the fork runs another program at once.
pytestmark = pytest.mark.filterwarnings("ignore:lance is not fork-safe")

ENDLESS = "SELECT value FROM range(9000000000000)"
UP, CTRL_C, CTRL_D = "\x1b[A", "\x03", "\x04"


class Terminal:
    def __init__(self, db, *arguments):
        environment = os.environ | {"TERM": "xterm", "HOME": str(db.path)}
        environment.pop("LANCE_SQL_HISTORY", None)
        self.screen = pyte.Screen(120, 100)
        self.stream = pyte.ByteStream(self.screen)
        self.raw = b""
        self.process = pexpect.spawn(
            "lance-sql", list(arguments), cwd=db.path, env=environment, dimensions=(100, 120)
        )

    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip()

    def wait_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition(self.text()):
            assert time.monotonic() < deadline, self.text()
            with contextlib.suppress(pexpect.TIMEOUT):
                output = self.process.read_nonblocking(1 << 16, timeout=0.1)
                self.raw += output
                self.stream.feed(output)

    def type(self, keys, then):
        self.process.send(keys)
        self.wait_until(lambda text: then in text)

    def run(self, keys, then):
        """Types, and waits for `then` and for the next prompt."""
        self.process.send(keys)
        self.wait_until(lambda text: then in text and text.endswith("lance>"))

    def exit_code(self):
        self.process.expect(pexpect.EOF, timeout=60)
        self.process.close()
        return self.process.exitstatus


@pytest.fixture
def start(db):
    terminals = []

    def start_one(*arguments):
        terminals.append(Terminal(db, *arguments))
        if "-c" not in arguments:
            terminals[-1].run("", then="for help")
        return terminals[-1]

    yield start_one
    for terminal in terminals:
        terminal.process.close(force=True)


def test_statements_span_lines_and_errors_keep_the_shell(start):
    shell = start()
    shell.run("SELECT 'a;\r' AS text, 6 *\r7 AS answer;\r", then="| a;\\n | 42     |")
    assert "1 row in " in shell.text()
    shell.run("SELECT nope;\r", then="Error: ")
    shell.run("SELECT * FROM range(50);\r", then="the first 40 are shown")
    shell.process.send(CTRL_D)
    assert shell.exit_code() == 0


def test_backslash_commands(db, start):
    db.sql("CREATE TABLE people (age INT)")
    shell = start()
    shell.run("help\r", then="list the tables")
    shell.run("\\?\r", then="skipped\nlance> \\?\nA statement")
    shell.run("\\d\r", then="| people | table |")
    shell.run("\\d people\r", then="| age         | Int32")
    shell.run("\\y\r", then="\\y is not a command")
    shell.process.send("\\q\r")
    assert shell.exit_code() == 0


def test_tab_completes_keywords_columns_tables_and_paths(db, start):
    db.sql('CREATE TABLE people (surname TEXT, "Home Town" TEXT)')
    (db.path / "visits.csv").write_text("n\n5\n")
    shell = start()
    shell.type("SEL\t", then="SELECT")
    shell.type(" surn\t", then="SELECT surname")
    shell.type(", ho\t", then='surname, "Home Town"')
    shell.type(" FROM pe\t", then="FROM people")
    shell.type(", 'vis\t", then="'visits.csv")
    shell.run("';\r", then="0 rows")


def test_history_lasts_and_keeps_no_secret(db, start):
    shell = start()
    shell.run("SELECT 40 + 2;\r", then="| 42")
    shell.run("SELECT 'OPTIONS (secret_access_key hunter2)', 98 + 1;\r", then="| 99")
    shell.process.send("\\q\r")
    assert shell.exit_code() == 0
    assert "hunter2" not in (db.path / ".lance_sql_history").read_text()
    start().run(UP + UP + "\r", then="| 42")


def test_history_tells_a_credential_from_a_column(db, start):
    harmless = "SELECT 'options' AS secret_key, 40 + 2 AS token;"
    shell = start()
    shell.run(harmless + "\r", then="| 42")
    shell.run("CREATE TABLE t (a INT) WITH (aws_secret_access_key = 'hunter2');\r", then="Done")
    shell.run("\\d mem://key:hunter2@bucket/t.lance\r", then="Error")
    shell.process.send("\\q\r")
    assert shell.exit_code() == 0
    history = (db.path / ".lance_sql_history").read_text()
    assert harmless in history
    assert "hunter2" not in history


def test_ctrl_c_cancels_a_write_that_shows_progress(db, start):
    db.sql("CREATE TABLE t (value BIGINT)")
    shell = start()
    shell.type(f"INSERT INTO t {ENDLESS};\r", then="rows written")
    shell.run(CTRL_C, then="Cancelled.")
    assert "rows written" not in shell.text()
    shell.type("SELECT 'half typed", then="half typed")
    shell.run(CTRL_C, then="half typed")
    shell.run("SELECT count(*) AS versions FROM lance_versions('t');\r", then="| 1        |")
    shell.wait_until(lambda _: not list((db.path / "t.lance").glob("data/*")))


def test_ctrl_c_cancels_an_index_build_that_shows_progress(db, start):
    db.sql("CREATE TABLE t AS SELECT value * 7919 % 1000003 AS k FROM range(3000000)")
    shell = start()
    shell.type("CREATE INDEX k ON t (k);\r", then="iB read")
    shell.run(CTRL_C, then="Cancelled.")
    shell.run("SELECT count(*) AS versions FROM lance_versions('t');\r", then="| 1        |")


def test_ctrl_c_ends_a_script_and_leaves_nothing(db, start):
    script = start("-c", f"CREATE TABLE t AS {ENDLESS}; CREATE TABLE later (a INT)")
    script.wait_until(lambda text: "rows written" in text)
    script.process.send(CTRL_C)
    assert script.exit_code() == 130
    assert [path for path in db.path.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("output_format", ["table", "csv", "tsv", "json"])
def test_data_cannot_control_the_terminal(start, output_format):
    shell = start("--format", output_format)
    shell.run("SELECT chr(27) || ']0;title' || chr(7) || chr(155) AS v;\r", then="1 row")
    assert b"\x1b]0;" not in shell.raw and "\x9b".encode() not in shell.raw


def test_tables_fit_the_terminal(start):
    terminal = start()
    terminal.run("SELECT 1 AS n, repeat('日', 200) AS text;\r", then="1 row")
    assert f"| 1 | {'日' * 55}…  |" in terminal.raw.decode()
    assert "+---+" + "-" * 114 + "+" in terminal.text().splitlines()

    columns = ", ".join(f"'{n:020}' AS c{n}" for n in range(9))
    terminal.run(f"SELECT {columns};\r", then="5 of 9 columns fit")
    assert f"| {4:020} | … |" in terminal.text()
    terminal.run("\\x\r", then="Expanded display is on.")
    terminal.run(f"SELECT {columns};\r", then=f"c8 | {8:020}")
    terminal.run("\\format arrow\r", then="send the output to a file or a pipe")
