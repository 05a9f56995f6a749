"""Arguments as the engine takes them."""

import os
from collections.abc import Mapping

Location = str | os.PathLike[str]
OptionValue = str | int | bool
Options = Mapping[str, OptionValue]


def as_text(options: Options | None, prefix: str = "") -> dict[str, str]:
    """`options` as SQL spells them, each with `prefix` before its key."""
    texts = {}
    for key, value in (options or {}).items():
        if not isinstance(value, str | int):
            # The value is not shown: it may be a secret.
            raise TypeError(f"option {key} must be a str, an int or a bool")
        texts[prefix + key] = str(value).lower() if isinstance(value, bool) else str(value)
    return texts
