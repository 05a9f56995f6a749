"""The progress line of a long statement."""

import contextlib
import sys


class ProgressLine:
    """Draws a line on standard error in place of the last one, or clears it when given `None`."""

    def __init__(self) -> None:
        self._width = 0

    def __call__(self, text: str | None) -> None:
        padded = (text or "").ljust(self._width)
        self._width = len(text or "")
        # A stream that is closed or missing must not fail the statement.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stderr.write(f"\r{padded}\r")
            sys.stderr.flush()


def progress_line(is_wanted: bool | None) -> ProgressLine | None:
    """With `None`, there is a line only in a terminal or a notebook."""
    if is_wanted is None:
        is_wanted = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return ProgressLine() if is_wanted else None
