"""The constants, constructors and type objects that DB-API 2.0 requires of a module."""

import datetime

apilevel = "2.0"
# Threads may share a connection, but not a cursor.
threadsafety = 2
paramstyle = "qmark"

Date = datetime.date
Time = datetime.time
Timestamp = datetime.datetime
Binary = bytes


def DateFromTicks(ticks: float) -> datetime.date:
    """The local date at `ticks` seconds after the epoch."""
    return Date.fromtimestamp(ticks)


def TimeFromTicks(ticks: float) -> datetime.time:
    """The local time of day at `ticks` seconds after the epoch."""
    return Timestamp.fromtimestamp(ticks).time()


def TimestampFromTicks(ticks: float) -> datetime.datetime:
    """The local date and time at `ticks` seconds after the epoch."""
    return Timestamp.fromtimestamp(ticks)


class _TypeGroup:
    """Equal to each type in `Cursor.description` whose name starts with one of `prefixes`."""

    def __init__(self, *prefixes: str) -> None:
        self._prefixes = prefixes

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, str) and other.startswith(self._prefixes))

    def __hash__(self) -> int:
        return hash(self._prefixes)


STRING = _TypeGroup("Utf8", "LargeUtf8")
BINARY = _TypeGroup("Binary", "LargeBinary", "FixedSizeBinary")
NUMBER = _TypeGroup("Int8", "Int16", "Int32", "Int64", "UInt", "Float", "Decimal")
DATETIME = _TypeGroup("Date", "Time")
ROWID = _TypeGroup()
