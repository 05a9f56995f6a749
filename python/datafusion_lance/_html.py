"""Rows as a table in a notebook."""

import html

from . import _native

_MAX_CELL_LENGTH = 200


def html_table(rows: _native.Batches, max_rows: int) -> str:
    """The first `max_rows` of `rows`. Names and values are shown as text, never as markup."""
    names = [name for name, _ in rows.columns()]
    if not names:
        return "Done"
    if names == ["plan_type", "plan"]:
        return f"<pre>{html.escape(rows.table_text(max_rows, None))}</pre>"
    cells = rows.cells(max_rows)
    if len(rows) > max_rows:
        cells.append(["…"] * len(names))
    body = "".join(_row("td", row) for row in cells)
    # These classes keep MathJax from reading `$` in a value as a formula.
    start = '<table class="tex2jax_ignore mathjax_ignore">'
    return f"{start}<thead>{_row('th', names)}</thead><tbody>{body}</tbody></table>"


def _row(tag: str, cells: list[str]) -> str:
    shown = (c if len(c) <= _MAX_CELL_LENGTH else c[:_MAX_CELL_LENGTH] + "…" for c in cells)
    return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in shown) + "</tr>"
