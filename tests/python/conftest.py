"""Tests that run `lance-sql` beside other programs. `./dev test-services` puts it on PATH."""

import json
import subprocess

import pytest


class Database:
    """A folder of Lance tables."""

    def __init__(self, path):
        self.path = path

    def table(self, name):
        return str(self.path / f"{name}.lance")

    def sql(self, statements, *arguments):
        """The rows that the statements print, as dictionaries."""
        command = ["lance-sql", "-q", "--format=ndjson", *arguments, "-c", statements]
        done = subprocess.run(command, cwd=self.path, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.fixture
def db(tmp_path):
    return Database(tmp_path)
