"""One Lance table, for a connection, for datafusion-python, or for work that you schedule."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from . import _native
from ._options import Location, Options, as_text
from .errors import NotSupportedError

_DATAFUSION_MAJOR = "54"


@dataclass(frozen=True)
class ScanTask:
    """What a scan would read of one fragment.

    Attributes:
        version: The version of the table that the fragment is in.
        fragment_id: Lance's id of the fragment.
        row_ranges: The start and end of each run of rows that may match, deleted ones included.
        num_rows: The rows in those ranges that are not deleted.
        num_bytes: Those ranges' share of the fragment's data files, over all columns.
        bounds: A lower and an upper bound for each column that is read and has statistics.
    """

    version: int
    fragment_id: int
    row_ranges: list[tuple[int, int]]
    num_rows: int
    num_bytes: int
    bounds: dict[str, tuple[Any, Any]]


class LanceTableProvider:
    """The Lance dataset at `uri`, as a table.

    `Connection.register` takes it, and so does `SessionContext.register_table` of
    datafusion-python 54. It keeps the columns that it was opened with.

    Args:
        uri: A path or an object store's URL.
        version: A version or a tag, which makes the table read-only. By default each query sees
            the latest version.
        fragments: Read only the fragments with these ids. Give a `version` too.
        storage_options: How to reach an object store.
    """

    def __init__(
        self,
        uri: Location,
        *,
        version: int | str | None = None,
        fragments: Iterable[int] | None = None,
        storage_options: Options | None = None,
    ) -> None:
        ids = None if fragments is None else list(fragments)
        self._table = _native.Table(os.fspath(uri), as_text(storage_options), version, ids)

    def scan_tasks(
        self,
        filter: str | None = None,
        *,
        columns: Sequence[str] | None = None,
        limit: int | None = None,
    ) -> list[ScanTask]:
        """What a scan would read, in storage order. No data file is opened.

        Args:
            filter: A SQL condition. The tasks' rows may match it: apply it when you read them.
            columns: The exact names of the columns to read. By default, all.
            limit: The most rows that are wanted.
        """
        return [ScanTask(**task) for task in self._table.scan_tasks(filter, columns, limit)]

    def __datafusion_table_provider__(self, session: Any = None) -> object:
        """The table for datafusion-python, which calls this."""
        # The host does not check, and the layouts of another major version crash the process.
        found = getattr(sys.modules.get("datafusion"), "__version__", "not imported")
        if found.partition(".")[0] != _DATAFUSION_MAJOR:
            raise NotSupportedError(
                f"LanceTableProvider needs datafusion {_DATAFUSION_MAJOR}, and datafusion is "
                f"{found}: pip install 'datafusion=={_DATAFUSION_MAJOR}.*', "
                "or use datafusion_lance.connect"
            )
        codec = getattr(session, "__datafusion_logical_extension_codec__", None)
        return self._table.export(session if codec is None else codec())
