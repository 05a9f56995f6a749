"""Each search gives the rows of a brute-force model, and those of pylance on the same index."""

import json
import math
import random

import lance
import pyarrow as pa
import pytest
from conftest import Database
from lance.query import (
    BooleanQuery,
    BoostQuery,
    FullTextOperator,
    MatchQuery,
    MultiMatchQuery,
    Occur,
    PhraseQuery,
)

# Each is its own stem, and several are one edit apart.
WORDS = "cat cot cut dog dig fox box whale".split()
ROWS, COVERED, DIMENSION = 600, 400, 8
AND = FullTextOperator.AND


def vector(rng):
    return [rng.randint(-999, 999) / 256 for _ in range(DIMENSION)]


def make_rows():
    rng = random.Random(7)
    rows = []
    for id in range(ROWS):
        # Only the rows that come after the index of `partly` have a bat.
        words = WORDS + ["bat"] * (id >= COVERED)
        title, body = (" ".join(rng.choices(words, k=rng.randint(1, most))) for most in (3, 12))
        many = [vector(rng) for _ in range(rng.randint(1, 4))]
        rows.append({"id": id, "title": title, "body": body, "v": vector(rng), "many": many})
    return rows


DATA = make_rows()


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """`plain` has no index, those of `partly` lack some rows, and those of `whole` have all."""
    db = Database(tmp_path_factory.mktemp("search"))
    floats = pa.list_(pa.float32(), DIMENSION)
    text = [("title", pa.string()), ("body", pa.string())]
    schema = pa.schema([("id", pa.int64()), *text, ("v", floats), ("many", pa.list_(floats))])
    rows = pa.Table.from_pylist(DATA, schema)
    for name, covered in [("plain", ROWS), ("partly", COVERED), ("whole", ROWS)]:
        dataset = lance.write_dataset(rows[:covered], db.table(name), max_rows_per_file=250)
        if name != "plain":
            for column in ("title", "body"):
                dataset.create_scalar_index(column, "INVERTED", with_position=True)
            dataset.create_index("v", "IVF_HNSW_SQ", num_partitions=2)
            dataset.create_index("many", "IVF_FLAT", metric="cosine", num_partitions=4)
        if covered < ROWS:
            lance.write_dataset(rows[covered:], db.table(name), mode="append")
    return db


def bm25(column, groups, keeps):
    """Scores by id. `groups` has the terms that count as each word of the query."""
    texts = [row[column].split() for row in DATA]
    average = sum(map(len, texts)) / ROWS
    terms = [term for group in groups for term in group]
    having = {term: sum(term in text for text in texts) for term in terms}

    def score(text, term):
        rarity = math.log((ROWS - having[term] + 0.5) / (having[term] + 0.5) + 1)
        count = text.count(term)
        return rarity * count * 2.2 / (count + 1.2 * (0.25 + 0.75 * len(text) / average))

    return {id: sum(score(t, term) for term in terms) for id, t in enumerate(texts) if keeps(t)}


def words(column, query, combine=any, edits=0):
    def near(word):
        alike = [term for term in [*WORDS, "bat"] if len(term) == len(word)]
        return [
            term for term in alike if sum(a != b for a, b in zip(term, word, strict=True)) <= edits
        ]

    groups = [near(word) for word in query.split()]
    return bm25(column, groups, lambda text: combine(set(g) & set(text) for g in groups))


def phrase(column, query, slop=0):
    def starts_at(text, at, rest):
        later = range(at + 1, at + 2 + slop)
        return text[at : at + 1] == rest[:1] and (
            len(rest) == 1 or any(starts_at(text, next, rest[1:]) for next in later)
        )

    wanted = query.split()
    groups = [[word] for word in wanted]
    return bm25(column, groups, lambda t: any(starts_at(t, at, wanted) for at in range(len(t))))


def best(*weighted):
    ids = {id for scores, _ in weighted for id in scores}
    return {id: max(scores.get(id, 0) * boost for scores, boost in weighted) for id in ids}


def boolean():
    must, should = words("body", "cat", edits=1), phrase("title", "dog fox")
    must_not = words("body", "whale box", all)
    return {id: score + should.get(id, 0) for id, score in must.items() if id not in must_not}


def demoted():
    negative = words("title", "dog")
    return {id: it - 0.25 * negative.get(id, 0) for id, it in words("body", "fox").items()}


def as_json(query):
    return f"'body', '{json.dumps(query)}', json => true"


# Our arguments, the model, and the query of pylance's.
TEXT = {
    "or": (
        "'body', 'cat bat cat'",
        lambda: words("body", "cat bat cat"),
        MatchQuery("cat bat cat", "body"),
    ),
    "and": (
        "'body', 'cat dog', operator => 'and'",
        lambda: words("body", "cat dog", all),
        MatchQuery("cat dog", "body", operator=AND),
    ),
    "fuzzy": (
        "'body', 'cat dug', fuzziness => 1",
        lambda: words("body", "cat dug", edits=1),
        MatchQuery("cat dug", "body", fuzziness=1),
    ),
    "fuzzy_and": (
        "'body', 'hat dug', fuzziness => 1, operator => 'and'",
        lambda: words("body", "hat dug", all, edits=1),
        MatchQuery("hat dug", "body", fuzziness=1, operator=AND),
    ),
    "phrase": (
        "'body', 'cat dog', phrase => true",
        lambda: phrase("body", "cat dog"),
        PhraseQuery("cat dog", "body"),
    ),
    "slop": (
        "'body', 'cat cat', phrase => true, slop => 2",
        lambda: phrase("body", "cat cat", 2),
        PhraseQuery("cat cat", "body", slop=2),
    ),
    # pylance loses some of these rows.
    "long_slop": (
        "'body', 'cat dog fox', phrase => true, slop => 2",
        lambda: phrase("body", "cat dog fox", 2),
        None,
    ),
    "columns": (
        "['title', 'body'], 'fox whale', boosts => [0.5, 2]",
        lambda: best((words("title", "fox whale"), 0.5), (words("body", "fox whale"), 2)),
        MultiMatchQuery("fox whale", ["title", "body"], boosts=[0.5, 2]),
    ),
    "boolean": (
        as_json(
            {
                "boolean": {
                    "must": [{"match": {"terms": "cat", "fuzziness": 1}}],
                    "should": [{"phrase": {"column": "title", "terms": "dog fox"}}],
                    "must_not": [{"match": {"terms": "whale box", "operator": "and"}}],
                }
            }
        ),
        boolean,
        BooleanQuery(
            [
                (Occur.MUST, MatchQuery("cat", "body", fuzziness=1)),
                (Occur.SHOULD, PhraseQuery("dog fox", "title")),
                (Occur.MUST_NOT, MatchQuery("whale box", "body", operator=AND)),
            ]
        ),
    ),
    "boost": (
        as_json(
            {
                "boost": {
                    "positive": {"match": {"terms": "fox"}},
                    "negative": {"match": {"column": "title", "terms": "dog"}},
                    "negative_boost": 0.25,
                }
            }
        ),
        demoted,
        BoostQuery(MatchQuery("fox", "body"), MatchQuery("dog", "title"), negative_boost=0.25),
    ),
}


def scores(rows, name):
    found = {row["id"]: row[name] for row in rows}
    assert len(found) == len(rows) > 0
    return found


def close(expected):
    return pytest.approx(expected, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("table", ["plain", "partly", "whole"])
@pytest.mark.parametrize("case", TEXT)
def test_text_search_equals_brute_force(tables, case, table):
    arguments, model, _ = TEXT[case]
    search, expected = f"SELECT id, _score FROM lance_fts('{table}', {arguments})", model()
    assert scores(tables.sql(f"{search} LIMIT {ROWS}"), "_score") == close(expected)

    top = scores(tables.sql(f"{search} WHERE id % 3 > 0"), "_score")
    passing = {id: score for id, score in expected.items() if id % 3}
    assert top == close({id: passing[id] for id in top})
    assert list(top.values()) == close(sorted(passing.values(), reverse=True)[:10])


@pytest.mark.parametrize("case", [case for case in TEXT if TEXT[case][2] is not None])
def test_text_search_equals_pylance(tables, case):
    arguments, _, query = TEXT[case]
    dataset = lance.dataset(tables.table("whole"))
    theirs = dataset.to_table(["id", "_score"], full_text_query=query).to_pylist()
    ours = tables.sql(f"SELECT id, _score FROM lance_fts('whole', {arguments}, k => {ROWS})")
    assert scores(ours, "_score") == close(scores(theirs, "_score"))


RNG = random.Random(8)
ONE, MANY = vector(RNG), [vector(RNG) for _ in range(3)]


def l2(a, b):
    return math.dist(a, b) ** 2


def cosine(a, b):
    return 1 - sum(x * y for x, y in zip(a, b, strict=True)) / math.hypot(*a) / math.hypot(*b)


def nearest(distances, k, lower=0, upper=math.inf):
    within = [(id, it) for id, it in enumerate(distances) if lower <= it < upper]
    return dict(sorted(within, key=lambda row: row[1])[:k])


def search_vectors(db, table, arguments):
    rows = db.sql(f"SELECT id, _distance FROM lance_vector_search('{table}', {arguments})")
    return scores(rows, "_distance")


def test_vector_search_equals_brute_force(tables):
    single = [l2(ONE, row["v"]) for row in DATA]
    found = search_vectors(tables, "plain", f"'v', {ONE}, 99, lower_bound => 30, upper_bound => 40")
    assert found == close(nearest(single, 99, 30, 40))
    for name, distance in [("l2", l2), ("cosine", cosine)]:
        summed = [sum(min(distance(q, v) for v in row["many"]) for q in MANY) for row in DATA]
        lower = sum(sorted(summed)[19:21]) / 2
        arguments = f"'many', {MANY}, distance_type => '{name}'"
        assert search_vectors(tables, "plain", arguments) == close(nearest(summed, 10))
        for table in ("plain", "partly"):
            found = search_vectors(tables, table, f"{arguments}, lower_bound => {lower}")
            assert found == close(nearest(summed, 10, lower))


@pytest.mark.parametrize("table", ["partly", "whole"])
@pytest.mark.parametrize(
    ("column", "query", "ours", "theirs"),
    [
        ("v", ONE, "ef => 10", {"ef": 10}),
        ("v", ONE, "ef => 200", {"ef": 200}),
        (
            "v",
            ONE,
            "ef => 200, lower_bound => 30, upper_bound => 33",
            {"ef": 200, "distance_range": (30, 33)},
        ),
        ("many", MANY, "k => 10", {}),
        ("many", MANY, "refine_factor => 3", {"refine_factor": 3}),
    ],
)
def test_vector_search_equals_pylance(tables, table, column, query, ours, theirs):
    dataset = lance.dataset(tables.table(table))
    wanted = {"column": column, "q": query, "k": 10, **theirs}
    expected = dataset.to_table(["id", "_distance"], nearest=wanted).to_pylist()
    found = search_vectors(tables, table, f"'{column}', {query}, {ours}")
    assert found == close(scores(expected, "_distance"))


def test_hybrid_search_fuses_the_two_rankings(tables):
    by_vector = nearest([l2(ONE, row["v"]) for row in DATA], 30)
    by_text = sorted(phrase("body", "cat dog", 1).items(), key=lambda row: (-row[1], row[0]))[:30]
    fused = {}
    for weight, ids in [(0.6, list(by_vector)), (1.4, [id for id, _ in by_text])]:
        for rank, id in enumerate(ids, 1):
            fused[id] = fused.get(id, 0) + weight / (60 + rank)
    found = tables.sql(
        f"""SELECT id, _hybrid_score FROM lance_hybrid_search('plain', 'v', {ONE},
              'body', 'cat dog', phrase => true, slop => 1, alpha => 0.3, oversample_factor => 3)"""
    )
    expected = dict(sorted(fused.items(), key=lambda row: -row[1])[:10])
    assert scores(found, "_hybrid_score") == pytest.approx(expected)
