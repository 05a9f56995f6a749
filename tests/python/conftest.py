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

    def run(self, statements, *arguments):
        command = ["lance-sql", "-q", "--format=ndjson", *arguments, "-c", statements]
        return subprocess.run(command, cwd=self.path, capture_output=True, text=True, timeout=300)

    def sql(self, statements, *arguments):
        """The rows that the statements print, as dictionaries."""
        done = self.run(statements, *arguments)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    def error(self, statements):
        """The message with which the statements are refused."""
        done = self.run(statements)
        assert done.returncode == 1, done.stderr
        assert "panicked" not in done.stderr
        return done.stderr


@pytest.fixture
def db(tmp_path):
    return Database(tmp_path)
