"""The cursor of DB-API 2.0."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

from . import _native
from ._result import Row
from .errors import InterfaceError, ProgrammingError

if TYPE_CHECKING:
    from ._connection import Connection

Parameters = Sequence[Any] | Mapping[str, Any]


class Cursor:
    """Runs statements, and gives the rows of the last one as tuples while its query runs.

    Attributes:
        connection: The connection that made it.
        description: For each column its name, its Arrow type as text, and five `None`. It is
            `None` after a statement that gives no rows.
        rowcount: The rows that the last statement wrote, updated or deleted, or else -1.
        arraysize: How many rows `fetchmany` gives by default.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.description: list[tuple[str, str, None, None, None, None, None]] | None = None
        self.rowcount = -1
        self.arraysize = 1
        self._rows: Iterator[Row] | None = None
        self._is_closed = False

    def execute(self, statement: str, parameters: Parameters | None = None) -> Cursor:
        """Run one statement, as `Connection.sql` does. A query sees the tables as they are now."""
        return self._run(statement, [() if parameters is None else parameters], sys._getframe(1))

    def executemany(self, statement: str, parameter_sets: Iterable[Parameters]) -> Cursor:
        """Run one statement with each set of parameters.

        An `INSERT` makes one version, with all of the rows or none. Any other statement commits for
        each set, and the first error ends it.
        """
        return self._run(statement, parameter_sets, sys._getframe(1))

    def fetchone(self) -> Row | None:
        """The next row, or `None` after the last."""
        return next(iter(self), None)

    def fetchmany(self, size: int | None = None) -> list[Row]:
        """The next `size` rows, or as many as are left."""
        return list(itertools.islice(self, self.arraysize if size is None else size))

    def fetchall(self) -> list[Row]:
        """The rows that are left."""
        return list(self)

    def __iter__(self) -> Iterator[Row]:
        self._check_open()
        if self._rows is None:
            raise ProgrammingError("there are no rows to fetch, because no statement has run")
        return self._rows

    def setinputsizes(self, sizes: object) -> None:
        """Do nothing, as DB-API allows."""

    def setoutputsize(self, size: int, column: int | None = None) -> None:
        """Do nothing, as DB-API allows."""

    def close(self) -> None:
        """Stop the query, if one is running."""
        self._rows, self._is_closed = None, True

    def __enter__(self) -> Cursor:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        self.connection._open_session()
        if self._is_closed:
            raise InterfaceError("the cursor is closed")

    def _run(self, statement: str, sets: Iterable[Parameters], caller: FrameType) -> Cursor:
        self._check_open()
        self._rows, self.description, self.rowcount = None, None, -1
        result = self.connection._run(statement, sets, caller)
        self.rowcount = result.rowcount
        if result.rowcount >= 0 or not result.columns:
            self._rows = iter(())
            return self
        stream = result._query.stream()
        unknown = (None, None, None, None, None)
        self.description = [(*column, *unknown) for column in stream.columns().columns()]
        self._rows = _StreamedRows(stream)
        return self


class _StreamedRows:
    """Not a generator: after an error, that would go on as if there were no more rows."""

    def __init__(self, stream: _native.Stream) -> None:
        self._stream = stream
        self._batch: _native.Batches | None = None
        self._rows: Iterator[Row] = iter(())

    def __iter__(self) -> _StreamedRows:
        return self

    def __next__(self) -> Row:
        while (row := next(self._rows, None)) is None:
            if self._batch is None:
                self._batch = self._stream.next()
            if self._batch is None:
                raise StopIteration
            self._rows, self._batch = iter(self._batch.tuples()), None
        return row
