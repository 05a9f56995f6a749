"""Python's tables, as the engine reads them. No package is imported to recognise one."""

from __future__ import annotations

import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sized
from types import FrameType
from typing import Any

from . import _native
from ._provider import LanceTableProvider
from ._result import Result, Rows, require
from .errors import DataError, ProgrammingError


def _is(value: object, module: str, *classes: str) -> bool:
    found = (getattr(sys.modules.get(module), name, None) for name in classes)
    return any(isinstance(kind, type) and isinstance(value, kind) for kind in found)


def as_source(value: Any) -> _native.Source | None:
    """`None` if `value` is no kind of table."""
    if isinstance(value, Result):
        return _native.Source.query(value._query)
    if isinstance(value, LanceTableProvider):
        return _native.Source.lance(value._table)
    if _is(value, "pandas", "DataFrame"):
        return _native.Source.memory(_from_pandas(value))
    if _is(value, "polars", "LazyFrame"):
        return _from_polars(value.collect())
    if _is(value, "polars", "DataFrame"):
        return _from_polars(value)
    if isinstance(value, Rows) or _is(value, "pyarrow", "Table", "RecordBatch"):
        return _native.Source.memory(value)
    if _is(value, "lancedb.table", "LanceTable"):
        if _is_in_memory(value):
            return _native.Source.memory(value.to_arrow())
        return _stored(value if value.current_branch() is None else value.to_lance())
    # Default scan options may hold a filter, which only pylance can apply.
    if _is(value, "lance", "LanceDataset") and not (
        _is_in_memory(value) or getattr(value, "_default_scan_options", None)
    ):
        _check_still_at_its_path(value)
        return _stored(value)
    if _is(value, "pyarrow.dataset", "Dataset"):
        return _native.Source.stream(_Scans(value), _native.ReadHistory(restarts=True))
    if _is(value, "duckdb", "DuckDBPyRelation") or _is(value, "datafusion", "DataFrame"):
        return _native.Source.stream(value, _native.ReadHistory(restarts=True))
    if hasattr(value, "__arrow_c_stream__") and not isinstance(value, type):
        return _stream(value)
    return None


def require_source(value: object) -> _native.Source:
    """Like `as_source`, with an error in place of `None`."""
    source = as_source(value)
    if source is None:
        raise ProgrammingError(
            f"{type(value).__name__} is not a table; give a pandas, Polars or pyarrow table, "
            "or any object with __arrow_c_stream__"
        )
    return source


def _from_pandas(frame: Any) -> object:
    pa = require("pyarrow")
    # While this copy lives, pandas 3 copies a column before it changes it.
    frame = frame.copy(deep=False)
    # An index without a name is only what is left of earlier row numbers.
    unnamed = [level for level, name in enumerate(frame.index.names) if name is None]
    is_named = len(unnamed) < frame.index.nlevels
    if is_named and unnamed:
        frame.index = frame.index.droplevel(unnamed)
    try:
        table = pa.Table.from_pandas(frame, preserve_index=is_named)
    except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
        raise DataError(f"cannot read the pandas frame: {error}") from error
    columns = [
        pa.chunked_array([_holding(chunk, frame) for chunk in column.chunks], column.type)
        for column in table.columns
    ]
    return pa.Table.from_arrays(columns, schema=table.schema.remove_metadata())


def _holding(array: Any, owner: object) -> Any:
    """`array`, with `owner` kept alive by the memory that it may share with numpy."""
    pa = require("pyarrow")
    if pa.types.is_dictionary(array.type):
        codes, is_ordered = _holding(array.indices, owner), array.type.ordered
        return pa.DictionaryArray.from_arrays(
            codes, array.dictionary, ordered=is_ordered, safe=False
        )
    if len(array) == 0 or pa.types.is_null(array.type) or not pa.types.is_primitive(array.type):
        return array
    nulls, values = array.buffers()
    held = pa.foreign_buffer(values.address, values.size, base=(values, owner))
    return pa.Array.from_buffers(array.type, len(array), [nulls, held], offset=array.offset)


def _from_polars(frame: Any) -> _native.Source:
    pl = require("polars")
    types = [leaf for dtype in frame.dtypes for leaf in _polars_leaves(dtype)]
    if pl.Object in types:
        # Polars would export the objects' addresses.
        raise DataError("cannot read the Polars frame: a column has the type Object")
    if pl.Null in types:
        # Polars exports this type with a buffer that only pyarrow tolerates.
        require("pyarrow")
        frame = frame.to_arrow()
    try:
        return _native.Source.memory(frame)
    except ValueError as error:
        raise DataError(f"cannot read the Polars frame: {error}") from error


def _polars_leaves(dtype: Any) -> Iterator[Any]:
    if hasattr(dtype, "fields"):
        for field in dtype.fields:
            yield from _polars_leaves(field.dtype)
    elif hasattr(dtype, "inner"):
        yield from _polars_leaves(dtype.inner)
    else:
        yield dtype


def _is_in_memory(table: Any) -> bool:
    return str(table.uri).startswith(("memory:", "shared-memory:"))


def _check_still_at_its_path(dataset: Any) -> None:
    """pylance tells a relative path as it was given, and the current folder may have changed."""
    path, version = str(dataset.uri), dataset.version
    if ":" in path or os.path.isabs(path):
        return
    try:
        found = require("lance").dataset(path, version=version)
        both = [each.read_transaction(version) for each in (dataset, found)]
    except (OSError, ValueError):
        # Our own open reports what is wrong.
        return
    if len({getattr(transaction, "uuid", None) for transaction in both}) > 1:
        raise ProgrammingError(
            f"{path} is now another table than the pylance dataset that was opened there; "
            "open it by an absolute path"
        )


def _stored(table: Any) -> _native.Source:
    """Our own scan of the version that a pylance dataset or a LanceDB table is at."""
    options = table.latest_storage_options()
    return _native.Source.lance(
        LanceTableProvider(table.uri, version=table.version, storage_options=options)._table
    )


class _Scans:
    """A pyarrow dataset, as a stream that starts again for each read."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._dataset.scanner().to_reader().__arrow_c_stream__(requested_schema)


class _StrongReference:
    """Stands in for a weak reference to an object that takes none."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __call__(self) -> object:
        # The two are this one and the argument.
        return self._value if sys.getrefcount(self._value) > 2 else None


# By the id of each stream that is alive. They are shared by all connections.
_histories: dict[int, tuple[Callable[[], object], _native.ReadHistory]] = {}
_histories_lock = threading.Lock()


def _stream(value: object) -> _native.Source:
    with _histories_lock:
        for key in [key for key, (reference, _) in _histories.items() if reference() is None]:
            del _histories[key]
        if id(value) not in _histories:
            reference: Callable[[], object]
            try:
                reference = weakref.ref(value)
            except TypeError:
                reference = _StrongReference(value)
            # An object that knows its length holds its rows.
            history = _native.ReadHistory(restarts=isinstance(value, Sized))
            _histories[id(value)] = (reference, history)
        history = _histories[id(value)][1]
    try:
        return _native.Source.stream(value, history)
    except ValueError as error:
        raise ProgrammingError(f"cannot read {type(value).__name__} as a table: {error}") from error


# A string, a quoted name, a comment or a word.
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|--.*|/\*[\s\S]*?\*/|\w+""")


class Variables:
    """The tables among the variables of the code that runs a statement, while it is planned."""

    def __init__(self, caller: FrameType, statement: str) -> None:
        self._caller: FrameType | None = caller
        self._statement = statement

    def __enter__(self) -> Variables:
        return self

    def __exit__(self, *exception: object) -> None:
        # A result keeps `find`, and must not keep all of those variables alive.
        self._caller = None

    def find(self, name: str) -> _native.Source | None:
        """SQL reads a name in lower case, so without an exact match another case will do."""
        caller = self._caller
        if caller is None:
            return None
        variables = {**caller.f_globals, **caller.f_locals}
        others = [other for other in variables if other != name and str(other).lower() == name]
        exact = as_source(variables.get(name))
        if exact is not None and others:
            # `FROM DF` arrives as `df`, and must not read that variable in place of `DF`.
            written = set(_TOKEN.findall(self._statement))
            others = [] if f'"{name}"' in written else [o for o in others if o in written]
        sources = {other: as_source(variables[other]) for other in others} | {name: exact}
        tables = [other for other, source in sources.items() if source is not None]
        if len(tables) > 1:
            raise ProgrammingError(
                f"{name} could be the variable {' or '.join(tables)}; write it in double quotes"
            )
        return sources[tables[0]] if tables else None
