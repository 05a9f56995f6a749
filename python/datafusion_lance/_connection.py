"""A connection to a folder of Lance tables."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from types import FrameType

from . import _native
from ._cursor import Cursor, Parameters
from ._options import Location, Options, as_text
from ._progress import progress_line
from ._result import Result
from ._sources import Variables, require_source
from .errors import InterfaceError, NotSupportedError, ProgrammingError


def connect(
    location: Location = ".",
    *,
    storage_options: Options | None = None,
    memory_limit: int | str | None = None,
    read_only: bool = False,
    progress: bool | None = None,
) -> Connection:
    """Open a folder or bucket prefix in which each `NAME.lance` is the table `NAME`.

    Args:
        location: A path, or a URL such as `s3://bucket/prefix`. The first write makes the folder.
        storage_options: How to reach an object store, such as `{"aws_region": "eu-west-1"}`.
        memory_limit: What queries may hold, in bytes or as in `"4G"`. Sorts and aggregates spill
            beyond it.
        read_only: Refuse the statements that create, change or drop anything.
        progress: Whether a long statement shows its progress on standard error. By default it does
            in a terminal or a notebook.
    """
    limit = None if memory_limit is None else str(memory_limit)
    options, line = as_text(storage_options), progress_line(progress)
    return Connection(_native.Session(os.fspath(location), options, limit, read_only, line))


class Connection:
    """A session that `connect` opened. Each statement commits by itself. Threads may share it."""

    def __init__(self, session: _native.Session) -> None:
        self._session: _native.Session | None = session

    def sql(self, statement: str, parameters: Parameters | None = None) -> Result:
        """Run one statement.

        A query is only planned, and runs when its rows are asked for. Any other statement has taken
        effect when this returns. A name that is no table may be a variable of the caller's: see
        `register` for the kinds.

        Args:
            statement: The SQL.
            parameters: A list of values for `?` or `$1`, or a dict for `$name`.
        """
        return self._run(statement, [() if parameters is None else parameters], sys._getframe(1))

    def register(self, name: str, table: object) -> None:
        """Make `table`, as it is now, a table of this connection. Nothing is stored.

        Args:
            name: Read in lower case, as in SQL, if it needs no quotes. It replaces a table that was
                registered under that name.
            table: A pandas, Polars or pyarrow table, any object with `__arrow_c_stream__`, a
                `Result`, a pylance dataset, a LanceDB table or a `LanceTableProvider`.
        """
        self._open_session().register(_folded(name), require_source(table))

    def unregister(self, name: str) -> None:
        """Undo `register`."""
        if not self._open_session().unregister(_folded(name)):
            raise ProgrammingError(f"no table '{name}' is registered")

    def cursor(self) -> Cursor:
        """A new DB-API cursor."""
        self._open_session()
        return Cursor(self)

    def execute(self, statement: str, parameters: Parameters | None = None) -> Cursor:
        """`Cursor.execute` on a new cursor."""
        sets = [() if parameters is None else parameters]
        return self.cursor()._run(statement, sets, sys._getframe(1))

    def executemany(self, statement: str, parameter_sets: Iterable[Parameters]) -> Cursor:
        """`Cursor.executemany` on a new cursor."""
        return self.cursor()._run(statement, parameter_sets, sys._getframe(1))

    @property
    def autocommit(self) -> bool:
        """Always true."""
        return True

    def commit(self) -> None:
        """Do nothing: each statement has committed already."""
        self._open_session()

    def rollback(self) -> None:
        """Raise `NotSupportedError`: each statement has committed already."""
        raise NotSupportedError(
            "each statement commits by itself, so there is nothing to roll back; "
            "RESTORE TABLE brings back an earlier version"
        )

    def close(self) -> None:
        """End the session, with its views and registered tables."""
        self._session = None

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_session(self) -> _native.Session:
        session = self._session
        if session is None:
            raise InterfaceError("the connection is closed")
        return session

    def _run(self, statement: str, sets: Iterable[Parameters], caller: FrameType) -> Result:
        with Variables(caller, statement) as variables:
            query, rows_changed = self._open_session().run(statement, sets, variables.find)
        return Result(query, rows_changed)


def _folded(name: str) -> str:
    return name.lower() if name.isascii() and name.isidentifier() else name
