"""The commands and programs in the manual run as written."""

import os
import re
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    "groups": "device 2: 10000 events",
    "query": "fragments=1/2",
    "search": "black tea",
    "workers": "version 1 has 4 fragments",
}


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def on_the_test_server(db, sql):
    """An example that opens a table on S3, aimed at one that this makes on the test server."""
    s3 = {name.removeprefix("TEST_S3_"): value for name, value in os.environ.items()}
    table = f"'s3://{s3['BUCKET']}/{uuid.uuid4()}.lance'"
    for written, real in [
        ("'s3://bucket/t.lance'", table),
        ("aws_region 'eu-west-1'", f"aws_region '{s3['REGION']}'"),
        ("OPTIONS (", f"OPTIONS (aws_endpoint '{s3['ENDPOINT']}', allow_http 'true', "),
        ("access_key_id '..'", f"access_key_id '{s3['ACCESS_KEY']}'"),
        ("secret_access_key '..'", f"secret_access_key '{s3['SECRET_KEY']}'"),
    ]:
        assert sql.count(written) == 1, sql
        sql = sql.replace(written, real)
    db.sql(sql.replace("STORED AS", "(id INT) STORED AS"))
    return sql


@pytest.mark.parametrize(
    "sql",
    [
        pytest.param(sql, id=f"{page.name}-{number}")
        for page in sorted(ROOT.glob("docs/*.md"))
        # The examples of the SQL pages run with the sqllogictest files.
        if page.name != "sql.md"
        for number, sql in enumerate(blocks(page, "sql"), 1)
    ],
)
def test_sql_example(db, sql):
    db.sql(on_the_test_server(db, sql) if "://" in sql else sql)


@pytest.mark.parametrize("page", ["README.md", "docs/shell.md"])
def test_shell_commands(page, tmp_path):
    command = ["bash", "-eo", "pipefail", "-c", "".join(blocks(page, "sh"))]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "tea" in done.stdout


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("examples/*.rs")))
def test_example(name):
    program = Path(shutil.which("lance-sql")).parent / "examples" / name
    assert EXAMPLES[name] in subprocess.check_output([program], text=True)


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]*)?\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
