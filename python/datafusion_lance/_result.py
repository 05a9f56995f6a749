"""The results of statements."""

from __future__ import annotations

import importlib
import shutil
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from . import _native
from ._html import html_table
from .errors import DataError, NotSupportedError

if TYPE_CHECKING:
    import pandas
    import polars
    import pyarrow

Row = tuple[Any, ...]
_Item = TypeVar("_Item")

_SHOWN_ROWS = 20


def require(package: str) -> Any:
    """Import one of the optional packages."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"this needs {package}: pip install {package}") from error


class _Table:
    """The forms that rows can be had in."""

    def _collect(self, *, keeps_views: bool, limit: int | None = None) -> _native.Batches:
        raise NotImplementedError

    def _header(self) -> _native.Batches:
        raise NotImplementedError

    @property
    def columns(self) -> list[str]:
        """The names of the columns. A name that repeats gets a number: `id`, `id_1`."""
        return [name for name, _ in self._header().columns()]

    def fetchall(self) -> list[Row]:
        """All rows, as tuples. It needs no other package."""
        return self._collect(keeps_views=True).tuples()

    def to_arrow(self) -> pyarrow.Table:
        """All rows, as a pyarrow table."""
        return require("pyarrow").table(Rows(self._collect(keeps_views=False)))

    def to_pandas(self) -> pandas.DataFrame:
        """All rows, as a pandas frame. Integers with NULLs stay integers. It needs pyarrow too."""
        pd, pa = require("pandas"), require("pyarrow")
        table = self.to_arrow()
        integers = {}
        for at, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
            if column.null_count and pa.types.is_integer(column.type):
                sign = "U" if pa.types.is_unsigned_integer(column.type) else ""
                nullable = pd.api.types.pandas_dtype(f"{sign}Int{column.type.bit_width}")
                integers[name] = nullable.__from_arrow__(column)
                table = table.set_column(at, name, pa.nulls(len(column), pa.float32()))
            elif column.type == pa.time64("ns"):
                # Python's times have no nanoseconds, and pyarrow refuses to drop them.
                table = table.set_column(at, name, column.cast(pa.time64("us"), safe=False))
        # By default, pyarrow makes floats of the integers in a list with NULLs, which rounds them.
        frame: pandas.DataFrame = table.to_pandas(integer_object_nulls=True)
        for name, values in integers.items():
            frame[name] = values
        return frame

    def to_polars(self) -> polars.DataFrame:
        """All rows, as a Polars frame."""
        for name, kind in self._header().columns():
            # Polars panics on this type.
            if "Decimal256(" in kind:
                raise NotSupportedError(
                    f"Polars has no type for {name}, which is {kind}; "
                    "cast it to a DECIMAL of up to 38 digits"
                )
        frame: polars.DataFrame = require("polars").DataFrame(Rows(self._collect(keeps_views=True)))
        return frame

    def show(self, max_rows: int = _SHOWN_ROWS) -> None:
        """Print the first rows as a table that fits the terminal."""
        print(_as_text(self._first(max_rows), max_rows))

    def _first(self, rows: int) -> _native.Batches:
        # One more tells whether there are more.
        return self._collect(keeps_views=True, limit=rows + 1)

    def __repr__(self) -> str:
        return _as_text(self._first(_SHOWN_ROWS), _SHOWN_ROWS)

    def _repr_html_(self) -> str:
        return html_table(self._first(_SHOWN_ROWS), _SHOWN_ROWS)

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        # A notebook wants both forms. This runs the query once for them.
        rows = self._first(_SHOWN_ROWS)
        return {
            "text/plain": _as_text(rows, _SHOWN_ROWS),
            "text/html": html_table(rows, _SHOWN_ROWS),
        }


def _as_text(rows: _native.Batches, max_rows: int) -> str:
    if not rows.columns():
        return "Done"
    width = shutil.get_terminal_size(fallback=(0, 0)).columns
    return rows.table_text(max_rows, width or None).rstrip("\n")


class Rows(_Table):
    """Rows in memory, such as one group of `Result.group_by_stream`."""

    def __init__(self, batches: _native.Batches) -> None:
        self._batches = batches

    def _collect(self, *, keeps_views: bool, limit: int | None = None) -> _native.Batches:
        return self._batches

    def _header(self) -> _native.Batches:
        return self._batches

    def __len__(self) -> int:
        return len(self._batches)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """The rows, for any library that takes the Arrow PyCapsule interface."""
        return self._batches.capsule()


class Result(_Table):
    """What `Connection.sql` returns.

    A query runs each time its rows are asked for, on the tables as they are then. Any other
    statement has run already, and this holds its answer.

    Attributes:
        rowcount: The rows that the statement wrote, updated or deleted, or else -1.
    """

    def __init__(self, query: _native.Query, rows_changed: int | None) -> None:
        self._query = query
        self.rowcount = -1 if rows_changed is None else rows_changed

    def _collect(self, *, keeps_views: bool, limit: int | None = None) -> _native.Batches:
        return self._query.collect(keeps_views, limit)

    def _header(self) -> _native.Batches:
        return self._query.columns()

    def to_reader(self, batch_size: int | None = None) -> pyarrow.RecordBatchReader:
        """Run the query in bounded memory. Without `ORDER BY`, batches come in any order.

        Args:
            batch_size: The rows in each batch but the last. By default, sizes vary.
        """
        pa = require("pyarrow")
        if batch_size is not None and batch_size < 1:
            raise ValueError("batch_size must be at least 1")
        stream = self._query.stream()
        schema = pa.table(Rows(stream.columns())).schema
        # Through Python rather than a capsule, so that errors keep their classes.
        tables: Iterator[pyarrow.Table] = map(pa.table, map(Rows, iter(stream.next, None)))
        if batch_size is not None:
            tables = _resized(tables, batch_size)
        batches = (batch for table in tables for batch in table.to_batches())
        return pa.RecordBatchReader.from_batches(schema, _Unbroken(batches))

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Run the query in bounded memory, for any library that takes Arrow's PyCapsules."""
        return self._query.stream().capsule()

    def group_by_stream(self, *columns: str) -> Iterator[tuple[Row, Rows]]:
        """Yield each distinct value of `columns`, with its rows without those columns.

        The rows must be sorted by `columns`, by `ORDER BY` or in storage. A key that comes out of
        order is an error. One group is in memory at a time.
        """
        groups = self._query.groups(list(columns))
        return _Unbroken((key, Rows(rows)) for key, rows in iter(groups.next, None))


class _Unbroken(Generic[_Item]):
    """Keeps failing after an error, where a generator would go on as if it had reached its end."""

    def __init__(self, items: Iterator[_Item]) -> None:
        self._items: Iterator[_Item] | None = items

    def __iter__(self) -> _Unbroken[_Item]:
        return self

    def __next__(self) -> _Item:
        if self._items is None:
            raise DataError("the query has failed or was cancelled; run it again")
        try:
            return next(self._items)
        except StopIteration:
            raise
        except BaseException:
            self._items = None
            raise


def _resized(tables: Iterator[pyarrow.Table], size: int) -> Iterator[pyarrow.Table]:
    pa = require("pyarrow")
    waiting = None
    for table in tables:
        waiting = table if waiting is None else pa.concat_tables([waiting, table])
        while waiting.num_rows >= size:
            yield waiting.slice(0, size).combine_chunks()
            waiting = waiting.slice(size)
    if waiting is not None and waiting.num_rows:
        yield waiting.combine_chunks()
