"""The commands and programs in the manual run as written."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    "groups": "device 2: 10000 events",
    "query": "fragments=1/2",
    "search": "black tea",
    "workers": "version 1 has 4 fragments",
}


@pytest.mark.parametrize("page", ["README.md", "docs/shell.md"])
def test_shell_commands(page, tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    command = ["bash", "-eo", "pipefail", "-c", "".join(blocks)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "tea" in done.stdout


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("examples/*.rs")))
def test_example(name):
    program = Path(shutil.which("lance-sql")).parent / "examples" / name
    assert EXAMPLES[name] in subprocess.check_output([program], text=True)


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]*)?\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
