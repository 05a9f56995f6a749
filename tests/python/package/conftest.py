"""Tests of the `datafusion_lance` package. `./dev test-services` puts it on PYTHONPATH."""

import subprocess
import sys
import textwrap

import datafusion_lance as dl
import pytest


@pytest.fixture
def db(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with dl.connect(tmp_path) as connection:
        yield connection


@pytest.fixture
def versions(db):
    """Counts the versions of a table."""
    return lambda table: db.sql("SELECT count(*) FROM lance_versions(?)", [table]).fetchall()[0][0]


@pytest.fixture
def python(tmp_path):
    """Runs a program in an interpreter of its own, and gives what it printed."""

    def run(program):
        program = "import datafusion_lance as dl\n" + textwrap.dedent(program)
        done = subprocess.run(
            [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, timeout=120
        )
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode() + done.stderr.decode()

    return run
