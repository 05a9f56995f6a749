"""Indexes stay right, for us and for pylance, through updates and compaction."""

from pathlib import Path

import lance
import pytest

KINDS = {
    "BTREE": ("s", "s = 'old'"),
    "BITMAP": ("s", "s = 'old'"),
    "ZONEMAP": ("s", "s = 'old'"),
    "BLOOM_FILTER": ("s", "s = 'old'"),
    "NGRAM": ("s", "contains(s, 'old')"),
    "LABEL_LIST": ("l", "array_has_any(l, ['old'])"),
    "INVERTED": ("s", None),
    "IVF_FLAT": ("v", None),
}
# It sets every column, so that the rows move.
CHANGE = "UPDATE t SET id = abs(id), s = 'new', l = ['new'], v = [9, 9] WHERE id"
APPEND = "OPTIMIZE INDEXES ON t WITH (mode = 'append')"
ADD = "INSERT INTO t VALUES (4, 'old', ['old'], [0, 0])"
# Rows 1 and 2 are in one fragment and row 3 in another. With each history, the rows still 'old'.
HISTORIES = {
    "update": (f"{CHANGE} = 1; {APPEND}", [2, 3]),
    "update_of_a_whole_fragment": (f"{ADD}; {APPEND}; {CHANGE} < 3; OPTIMIZE INDEXES ON t", [3, 4]),
    "compaction_in_between": (f"{CHANGE} = 1; OPTIMIZE t; {APPEND}", [2, 3]),
    "retrain": (
        f"{ADD}; {APPEND}; {CHANGE} < 3; OPTIMIZE INDEXES ON t WITH (mode = 'retrain')",
        [3, 4],
    ),
    "merge": (
        "MERGE INTO t USING (VALUES (1), (4)) u (k) ON id = k"
        " WHEN MATCHED THEN UPDATE SET s = 'new', l = ['new'], v = [9, 9]"
        f" WHEN NOT MATCHED THEN INSERT VALUES (k, 'old', ['old'], [0, 0]); {APPEND}",
        [2, 3, 4],
    ),
}


def create(db, kind, stable_row_ids=True):
    options = "WITH (num_partitions = 1)" if kind == "IVF_FLAT" else ""
    db.sql(
        f"""CREATE TABLE t (id BIGINT, s TEXT, l TEXT[], v FLOAT[2])
              WITH (enable_stable_row_ids = {stable_row_ids});
            INSERT INTO t VALUES (1, 'old', ['old'], [0, 0]), (2, 'old', ['old'], [0, 0]);
            INSERT INTO t VALUES (3, 'old', ['old'], [0, 0]);
            CREATE INDEX i ON t ({KINDS[kind][0]}) USING {kind} {options}"""
    )


def old_rows(db, kind):
    """The ids of the rows that are 'old', as pylance finds them and as we do."""
    dataset = lance.dataset(db.table("t"))
    dataset.validate()
    if kind == "INVERTED":
        theirs = dataset.to_table(full_text_query="old").to_pylist()
        query = "lance_fts('t', 's', 'old')"
    elif kind == "IVF_FLAT":
        theirs = dataset.to_table(nearest={"column": "v", "q": [0.0, 0.0], "k": 9}).to_pylist()
        theirs = [row for row in theirs if row["_distance"] == 0]
        query = "(SELECT * FROM lance_vector_search('t', 'v', [0, 0], k => 9)) WHERE _distance = 0"
    else:
        theirs = dataset.to_table(filter=KINDS[kind][1]).to_pylist()
        query = f"t WHERE {KINDS[kind][1]}"
    ours = db.sql(f"SELECT id FROM {query}")
    return sorted(row["id"] for row in theirs), sorted(row["id"] for row in ours)


@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize("kind", KINDS)
def test_an_index_forgets_the_old_value_of_an_updated_row(db, kind, history):
    create(db, kind)
    statements, expected = HISTORIES[history]
    db.sql(statements)
    assert old_rows(db, kind) == (expected, expected)
    assert db.sql("SHOW INDEXES ON t")[0]["unindexed_rows"] == 0


def test_append_mode_adds_a_segment_for_new_rows(db):
    create(db, "BITMAP")
    db.sql(f"DELETE FROM t WHERE id = 1; {ADD}; {APPEND}")
    assert len(lance.dataset(db.table("t")).describe_indices()[0].segments) == 2
    assert old_rows(db, "BITMAP") == ([2, 3, 4], [2, 3, 4])


def test_a_deferred_remap_is_refused_with_stable_row_ids(db):
    create(db, "BITMAP")
    assert "defer_index_remap" in db.error("OPTIMIZE t WITH (defer_index_remap = true)")
    assert old_rows(db, "BITMAP") == ([1, 2, 3], [1, 2, 3])


@pytest.mark.parametrize("defer", [False, True])
def test_optimize_after_a_deferred_remap_joins_what_pylance_would(db, defer):
    create(db, "BTREE", stable_row_ids=False)
    db.sql(
        f"""OPTIMIZE t WITH (defer_index_remap = true); {ADD}; OPTIMIZE INDEXES ON t;
            OPTIMIZE t WITH (defer_index_remap = {defer})"""
    )
    assert len(lance.dataset(db.table("t")).get_fragments()) == 1
    assert old_rows(db, "BTREE") == ([1, 2, 3, 4], [1, 2, 3, 4])


@pytest.mark.parametrize("kind", ["BTREE", "BITMAP", "ZONEMAP", "BLOOM_FILTER", "NGRAM"])
def test_optimize_beside_an_index_of_pylance(db, kind):
    """A newer pylance writes indexes that our Lance cannot move, so their fragments may stay."""
    create(db, kind, stable_row_ids=False)
    db.sql("DROP INDEX i")
    lance.dataset(db.table("t")).create_scalar_index("s", kind.replace("_", ""))
    db.sql(f"{ADD}; {ADD.replace('4', '5')}; OPTIMIZE t")
    assert old_rows(db, kind) == ([1, 2, 3, 4, 5], [1, 2, 3, 4, 5])

    dataset = lance.dataset(db.table("t"))
    assert len(dataset.get_fragments()) <= 3
    assert [index.name for index in dataset.describe_indices()] == ["s_idx"]
    referenced = {
        file.path
        for version in dataset.versions()
        for fragment in dataset.checkout_version(version["version"]).get_fragments()
        for file in fragment.data_files()
    }
    assert {file.name for file in Path(db.table("t"), "data").iterdir()} == referenced


def test_an_index_of_pylance_on_stable_row_ids(db):
    """From release 15 it sets a flag that bars writers of release 14."""
    create(db, "BTREE")
    db.sql("DROP INDEX i")
    lance.dataset(db.table("t")).create_scalar_index("s", "BTREE")
    if lance.__version__.startswith("14."):
        db.sql(ADD)
        assert old_rows(db, "BTREE") == ([1, 2, 3, 4], [1, 2, 3, 4])
    else:
        assert "cannot be written by this version of Lance" in db.error(ADD)
        assert old_rows(db, "BTREE") == ([1, 2, 3], [1, 2, 3])
