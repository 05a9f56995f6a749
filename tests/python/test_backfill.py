"""pylance reads the columns that an UPDATE rewrote, and no index keeps their old values."""

import lance
import pyarrow as pa
import pytest
from test_index_upkeep import ADD, APPEND, KINDS, create, old_rows

CHANGE = "UPDATE t SET s = 'new', l = ['new'], v = [9, 9] WHERE id"


@pytest.mark.parametrize("stable_row_ids", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_an_index_on_a_rewritten_column(db, kind, stable_row_ids):
    create(db, kind, stable_row_ids)
    db.sql(f"{CHANGE} < 3")
    fragments = lance.dataset(db.table("t")).get_fragments()
    assert [fragment.fragment_id for fragment in fragments] == [0, 1]
    assert old_rows(db, kind) == ([3], [3])
    db.sql(f"{ADD}; {APPEND}")
    assert old_rows(db, kind) == ([3, 4], [3, 4])
    # Compaction remaps the index for the fragments that it still covers.
    db.sql(f"{ADD.replace('4', '5')}; {APPEND}; {CHANGE} IN (4, 5); OPTIMIZE t; {APPEND}")
    assert old_rows(db, kind) == ([3], [3])


@pytest.mark.parametrize("version", ["legacy", "2.0", "2.1", "2.2"])
def test_pylance_goes_on_from_a_backfill(db, version):
    schema = pa.schema([pa.field("id", pa.int64(), False), ("n", pa.int64()), ("s", pa.string())])
    rows = [{"id": n, "n": n, "s": f"row {n}"} for n in range(40)]
    table = pa.Table.from_pylist(rows, schema)
    lance.write_dataset(table, db.table("t"), max_rows_per_file=20, data_storage_version=version)
    db.sql("DELETE FROM t WHERE id = 0; UPDATE t SET n = -n WHERE id <= 20")
    expected = [{**row, "n": -row["n"] if row["id"] <= 20 else row["n"]} for row in rows[1:]]

    dataset = lance.dataset(db.table("t"))
    dataset.validate()
    assert dataset.to_table().sort_by("id").to_pylist() == expected
    dataset.optimize.compact_files()
    assert lance.dataset(db.table("t")).to_table().sort_by("id").to_pylist() == expected
    assert db.sql("SELECT * FROM t ORDER BY id") == expected
