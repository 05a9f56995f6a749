"""The `lance-sql` command."""

import signal
import sys

from . import _native


def main() -> int:
    """Run the shell on this process's arguments, and return its exit code."""
    # The shell handles Ctrl-C itself. Python's handler would raise KeyboardInterrupt at the end.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.shell(["lance-sql", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
