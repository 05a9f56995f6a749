"""The Python in the manual and in `examples/` runs as written."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_page(python, page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert "| tea " in python("".join(blocks))


def test_semantic_search():
    command = [sys.executable, ROOT / "examples/semantic_search.py", "--texts=1000"]
    printed = subprocess.check_output(command, text=True)
    assert re.search(r"which day of the week is a date +\| \w+ +\| \w*weekday", printed), printed
