"""ORDER BY a distance, deferred queries and kNN joins, against brute force and pylance."""

import lance
import numpy as np
import pyarrow as pa
import pytest

ROWS, QUERIES, DIMENSION, K = 1200, 12, 16, 5
ORDERS = {
    "l2": "array_distance(v, {})",
    "cosine": "cosine_distance(v, {})",
    "dot": "inner_product(v, {}) DESC",
}
WORDS = [f"w{number}" for number in range(40)]


def more_vectors(count):
    numbers = np.random.default_rng(count).normal(size=count * DIMENSION).astype(np.float32)
    return pa.FixedSizeListArray.from_arrays(numbers, DIMENSION)


def write(db, name, count, seed):
    """Writes a table of random vectors and words, and returns the vectors."""
    random = np.random.default_rng(seed)
    vectors = random.normal(size=(count, DIMENSION)).astype(np.float32)
    words = [" ".join(random.choice(WORDS, random.integers(1, 9))) for _ in range(count)]
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), DIMENSION)
    table = pa.table({"id": range(count), "v": column, "body": words})
    lance.write_dataset(table, db.table(name), max_rows_per_file=500)
    return vectors


@pytest.fixture
def data(db):
    return write(db, "docs", ROWS, 1), write(db, "queries", QUERIES, 2)


def ids(rows):
    return [row["id"] for row in rows]


def joined(db, call, where="true"):
    """The rows that each query finds, best first."""
    order = "_score DESC" if "fts" in call else "_distance"
    rows = db.sql(
        f"SELECT q.id AS query, n.* EXCEPT (v) FROM queries q, LATERAL {call} n"
        f" WHERE {where} ORDER BY {order}"
    )
    return [[row for row in rows if row["query"] == at] for at in range(QUERIES)]


def in_every_form(db, query, metric, where="true", settings=""):
    """The ids that each form of a search finds for `query`, the first of the table of queries."""
    forms = [
        f"SELECT id FROM docs WHERE {where} ORDER BY {ORDERS[metric]} LIMIT {K}",
        f"SELECT id FROM lance_vector_search(docs, v, {{}}, {K}, distance_type => '{metric}')"
        f" WHERE {where}",
    ]
    for form in forms:
        yield ids(db.sql(settings + form.format(query.tolist())))
        yield ids(db.sql(settings + form.format("(SELECT v FROM queries WHERE id = 0)")))
        prepared = f"PREPARE p AS {form.format('$1')}; EXECUTE p({query.tolist()})"
        yield ids(db.sql(settings + prepared))


@pytest.mark.parametrize("metric", ORDERS)
def test_without_an_index_each_form_equals_brute_force(db, data, metric):
    vectors, queries = (array.astype(np.float64) for array in data)
    products = queries @ vectors.T
    distances = {
        "l2": ((queries[:, None] - vectors) ** 2).sum(axis=2),
        "cosine": -products / np.linalg.norm(vectors, axis=1),
        "dot": -products,
    }[metric]
    expected = [[at for at in np.argsort(row) if at % 3][:K] for row in distances]

    call = f"lance_vector_search(docs, v, q.v, {K}, distance_type => '{metric}')"
    assert [ids(rows) for rows in joined(db, call, "n.id % 3 > 0")] == expected
    for found in in_every_form(db, data[1][0], metric, "id % 3 > 0"):
        assert found == expected[0]


@pytest.mark.parametrize(
    ("kind", "metric", "appends"),
    [
        ("IVF_PQ", "l2", False),
        ("IVF_PQ", "cosine", True),
        ("IVF_SQ", "cosine", False),
        ("IVF_FLAT", "dot", True),
        ("IVF_RQ", "l2", False),
        ("IVF_HNSW_SQ", "l2", False),
    ],
)
def test_on_an_index_each_form_finds_the_rows_of_pylance(db, data, kind, metric, appends):
    queries = data[1]
    dataset = lance.dataset(db.table("docs"))
    more = {"num_sub_vectors": 4} if kind == "IVF_PQ" else {}
    dataset.create_index("v", kind, metric=metric, num_partitions=6, **more)
    dataset.delete("id % 7 = 0")
    if appends:
        dataset.insert(dataset.take(range(0, 900, 3)).set_column(1, "v", more_vectors(300)))
        dataset.optimize.optimize_indices(num_indices_to_merge=0)
        dataset.insert(dataset.take(range(1, 900, 9)).set_column(1, "v", more_vectors(100)))

    def theirs(query, where=None, **options):
        nearest = {"column": "v", "q": query, "k": K, **options}
        return dataset.to_table(nearest=nearest, filter=where, prefilter=True).to_pylist()

    for options, where in [
        ({}, None),
        ({"nprobes": 2}, None),
        ({"nprobes": 2, "refine_factor": 3}, None),
        ({"nprobes": 2}, "id > 600"),
        ({"nprobes": 2, "ef": 40}, None),
    ]:
        arguments = "".join(f", {name} => {value}" for name, value in options.items())
        call = f"lance_vector_search(docs, v, q.v, {K}{arguments})"
        found = joined(db, call, f"n.{where}" if where else "true")
        for rows, query in zip(found, queries, strict=True):
            expected = theirs(query, where, **options)
            assert sorted(ids(rows)) == sorted(ids(expected)), options
            distances = [row["_distance"] for row in expected]
            assert [row["_distance"] for row in rows] == pytest.approx(distances, rel=1e-4)

    # Halfway between two distances, so that rounding decides nothing.
    distances = [row["_distance"] for row in theirs(queries[0], nprobes=2)]
    lower, upper = (distances[0] + distances[1]) / 2, (distances[3] + distances[4]) / 2
    bounds = f"nprobes => 2, lower_bound => {lower}, upper_bound => {upper}"
    found = joined(db, f"lance_vector_search(docs, v, q.v, {K}, {bounds})")
    for rows, query in zip(found, queries, strict=True):
        expected = theirs(query, nprobes=2, distance_range=(lower, upper))
        assert sorted(ids(rows)) == sorted(ids(expected))

    approximate = "SET lance.approximate_search = true; "
    for found in in_every_form(db, queries[0], metric, settings=approximate):
        assert sorted(found) == sorted(ids(theirs(queries[0])))


def test_a_text_join_finds_the_rows_of_pylance_with_and_without_an_index(db, data):
    call = f"lance_fts(docs, body, q.body, {ROWS})"
    unindexed = joined(db, call)
    dataset = lance.dataset(db.table("docs"))
    dataset.create_scalar_index("body", "INVERTED")
    texts = lance.dataset(db.table("queries")).to_table()["body"].to_pylist()
    docs = dataset.to_table(columns=["id", "body"]).to_pylist()

    for text, without, indexed in zip(texts, unindexed, joined(db, call), strict=True):
        matching = [doc for doc in docs if set(doc["body"].split()) & set(text.split())]
        assert sorted(ids(without)) == ids(matching)
        expected = dataset.to_table(full_text_query=text, limit=ROWS).to_pylist()
        scores = {row["id"]: row["_score"] for row in expected}
        assert {row["id"]: row["_score"] for row in indexed} == pytest.approx(scores, rel=1e-4)
