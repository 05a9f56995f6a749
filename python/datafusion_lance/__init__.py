"""SQL on Lance tables, with DataFusion as the engine.

    import datafusion_lance as dl

    db = dl.connect("shop")
    db.sql("CREATE TABLE sales AS SELECT * FROM 'sales.csv'")
    db.sql("SELECT * FROM sales WHERE price < ?", [4]).show()

The module is also a DB-API 2.0 driver.
"""

import atexit

from . import _native
from ._connection import Connection, connect
from ._cursor import Cursor
from ._dbapi import (
    BINARY,
    DATETIME,
    NUMBER,
    ROWID,
    STRING,
    Binary,
    Date,
    DateFromTicks,
    Time,
    TimeFromTicks,
    Timestamp,
    TimestampFromTicks,
    apilevel,
    paramstyle,
    threadsafety,
)
from ._provider import LanceTableProvider, ScanTask
from ._result import Result, Rows
from ._write import Transaction, abort, commit, stage, write_dataset
from .errors import (
    ConflictError,
    DatabaseError,
    DataError,
    Error,
    IntegrityError,
    InterfaceError,
    InternalError,
    NotSupportedError,
    OperationalError,
    OutcomeUnknownError,
    ProgrammingError,
    Warning,
)

__version__ = _native.VERSION

__all__ = [
    "BINARY",
    "DATETIME",
    "NUMBER",
    "ROWID",
    "STRING",
    "Binary",
    "ConflictError",
    "Connection",
    "Cursor",
    "DataError",
    "DatabaseError",
    "Date",
    "DateFromTicks",
    "Error",
    "IntegrityError",
    "InterfaceError",
    "InternalError",
    "LanceTableProvider",
    "NotSupportedError",
    "OperationalError",
    "OutcomeUnknownError",
    "ProgrammingError",
    "Result",
    "Rows",
    "ScanTask",
    "Time",
    "TimeFromTicks",
    "Timestamp",
    "TimestampFromTicks",
    "Transaction",
    "Warning",
    "abort",
    "apilevel",
    "commit",
    "connect",
    "paramstyle",
    "stage",
    "threadsafety",
    "write_dataset",
]

atexit.register(_native.stop_calling_python)
