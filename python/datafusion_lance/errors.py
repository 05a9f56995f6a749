"""The exceptions of DB-API 2.0, and two for commits. The package exports them too."""


class Warning(UserWarning):
    """A guess about a file that could surprise, such as its date format."""


class Error(Exception):
    """The base of every error here."""


class InterfaceError(Error):
    """A connection or a cursor was used after `close`, or in a forked process."""


class DatabaseError(Error):
    """The base of the errors that the engine reports."""


class DataError(DatabaseError):
    """A value is wrong: a failed cast, a division by zero, a NULL where none is allowed."""


class OperationalError(DatabaseError):
    """Storage failed, or the memory limit was reached."""


class ConflictError(OperationalError):
    """Another writer got in the way. Nothing was committed, so the write can be run again."""


class OutcomeUnknownError(OperationalError):
    """A commit may or may not have taken effect. Look at the table before running it again.

    A staged `Transaction` can safely be committed again.
    """


class IntegrityError(DatabaseError):
    """Required by DB-API. It is not raised, because Lance tables enforce no keys."""


class InternalError(DatabaseError):
    """A fault in the engine."""


class ProgrammingError(DatabaseError):
    """The statement is wrong: its syntax, a name, a type or its parameters."""


class NotSupportedError(DatabaseError):
    """The statement or the call is understood, and cannot be done."""
