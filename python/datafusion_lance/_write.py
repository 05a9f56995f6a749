"""Writes outside SQL: in one step, or staged in many processes and committed once."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Literal

from . import _native
from ._options import Location, Options, OptionValue, as_text
from ._progress import progress_line
from ._sources import require_source

Mode = Literal["create", "append", "overwrite"]


def write_dataset(
    data: object,
    uri: Location,
    mode: Mode = "create",
    *,
    storage_options: Options | None = None,
    transaction_properties: Mapping[str, str] | None = None,
    **options: OptionValue,
) -> int:
    """Write `data` as one new version of the dataset at `uri`, and return that version.

    Args:
        data: Anything that `Connection.register` takes.
        uri: A path or an object store's URL.
        mode: `create` fails if the dataset exists. `append` and `overwrite` create it if need be.
        storage_options: How to reach an object store.
        transaction_properties: Values to record with the version.
        options: Table options as SQL spells them, such as `partitioned_by="region"` or
            `max_rows_per_file=500_000`.
    """
    writer = _writer(uri, mode, storage_options, transaction_properties, options)
    return writer.write(require_source(data))


def stage(
    data: object,
    uri: Location,
    mode: Mode = "create",
    *,
    storage_options: Options | None = None,
    transaction_properties: Mapping[str, str] | None = None,
    **options: OptionValue,
) -> Transaction:
    """Write the files that `write_dataset` would, and leave it to `commit` to publish them."""
    writer = _writer(uri, mode, storage_options, transaction_properties, options)
    return Transaction(writer.stage(require_source(data)))


def commit(
    transactions: Transaction | Iterable[Transaction],
    uri: Location,
    *,
    storage_options: Options | None = None,
) -> int:
    """Publish `transactions` as one version, with their rows in this order, and return it.

    They must have one mode and one schema. However often a transaction is committed, its rows are
    added once. After an error its files are still staged: commit it again, or `abort` it.
    """
    given = [transactions] if isinstance(transactions, Transaction) else transactions
    staged = [transaction._staged for transaction in given]
    return _native.commit(os.fspath(uri), staged, as_text(storage_options, "storage."))


def abort(
    transaction: Transaction, uri: Location, *, storage_options: Options | None = None
) -> None:
    """Remove the files of `transaction`. It is an error if it has been committed."""
    _native.abort(os.fspath(uri), transaction._staged, as_text(storage_options, "storage."))


class Transaction:
    """Rows that `stage` wrote and no reader sees yet. It pickles, and holds no credentials."""

    def __init__(self, staged: _native.Transaction) -> None:
        self._staged = staged

    @property
    def id(self) -> str:
        """Its unique id."""
        return self._staged.id()

    @property
    def num_rows(self) -> int:
        """The number of rows staged."""
        return self._staged.num_rows()

    @property
    def read_version(self) -> int:
        """The version of the table when the rows were staged, or 0 if there was no table."""
        return self._staged.read_version()

    def to_bytes(self) -> bytes:
        """The bytes that `Transaction::to_bytes` gives in Rust."""
        return self._staged.to_bytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> Transaction:
        """Read what `to_bytes` wrote."""
        return cls(_native.Transaction(data))

    def __getstate__(self) -> bytes:
        return self.to_bytes()

    def __setstate__(self, state: bytes) -> None:
        self._staged = _native.Transaction(state)

    def __repr__(self) -> str:
        return f"Transaction(id={self.id!r}, num_rows={self.num_rows})"


# Pickles name the class by its module, so they must name one that will stay.
Transaction.__module__ = "datafusion_lance"


def _writer(
    uri: Location,
    mode: Mode,
    storage_options: Options | None,
    properties: Mapping[str, str] | None,
    options: Options,
) -> _native.Writer:
    texts = {
        **as_text(options),
        **as_text(storage_options, "storage."),
        **as_text(properties, "transaction_properties."),
    }
    return _native.Writer(os.fspath(uri), mode, texts, progress_line(None))
