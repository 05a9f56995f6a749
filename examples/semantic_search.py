"""Embeds the docstrings of Python's standard library, then indexes, searches and joins them in SQL.

    pip install huggingface_hub numpy onnxruntime pyarrow 'tokenizers>=1'    # and the wheel
    python examples/semantic_search.py [--texts 3000]

The model is sentence-transformers/all-MiniLM-L6-v2, in the ONNX form that Xenova publishes. The
first run downloads 90 MB from Hugging Face.
"""

import argparse
import ast
import itertools
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

import datafusion_lance as dl
import numpy as np
import onnxruntime
import pyarrow as pa
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Padding, Tokenizer, Truncation

MODEL = "Xenova/all-MiniLM-L6-v2"
QUESTIONS = ["turn bytes into printable text", "which day of the week is a date"]


class Embedder:
    """Turns texts into vectors of 384 floats, of length 1."""

    def __init__(self) -> None:
        self.tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
        self.model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))

    def __call__(self, texts: list[str]) -> NDArray[np.float32]:
        encoded = self.tokenizer.encode_batch(texts, padding=Padding(), truncation=Truncation(128))
        ids = np.array([text.ids for text in encoded], np.int64)
        mask = np.array([text.attention_mask for text in encoded], np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        sums = (self.model.run(None, inputs)[0] * mask[:, :, None]).sum(axis=1)
        return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True), np.float32)


def docstrings() -> Iterator[dict[str, str]]:
    """The first paragraph of the docstring of each function and class. No module is imported."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and (
                text := ast.get_docstring(node)
            ):
                summary = " ".join(text.split("\n\n")[0].split())
                yield {"module": path.stem, "name": node.name, "text": summary}


def embedded(texts: dl.Result, embed: Embedder) -> pa.RecordBatchReader:
    """`texts` with a column `vector`, computed a batch at a time."""
    reader = texts.to_reader(batch_size=64)
    vector = pa.field("vector", pa.list_(pa.float32(), 384))

    def with_vectors(batch: pa.RecordBatch) -> pa.RecordBatch:
        floats = embed(batch["text"].to_pylist()).ravel()
        return batch.append_column(vector, pa.FixedSizeListArray.from_arrays(floats, 384))

    schema = reader.schema.append(vector)
    return pa.RecordBatchReader.from_batches(schema, map(with_vectors, reader))


def explore(db: dl.Connection, count: int) -> None:
    embed = Embedder()
    db.register("texts", pa.Table.from_pylist(list(itertools.islice(docstrings(), count))))
    # Texts of like length make batches with little padding.
    db.register("vectors", embedded(db.sql("SELECT * FROM texts ORDER BY length(text)"), embed))
    db.sql("CREATE TABLE docs AS SELECT * FROM vectors")
    db.sql("CREATE INDEX ON docs USING IVF_FLAT (vector) WITH (num_partitions = 8)")
    db.sql("CREATE INDEX ON docs USING INVERTED (text)")
    db.sql("SELECT count(*) AS texts, count(DISTINCT module) AS modules FROM docs").show()

    print(f"Nearest to {QUESTIONS[0]!r}, with the size of each module:")
    nearest = """
        SELECT n.module, n.name, n.text, m.texts
        FROM lance_vector_search('docs', 'vector', $vector, k => 3) n
        JOIN (SELECT module, count(*) AS texts FROM docs GROUP BY module) m USING (module)
        ORDER BY n._distance"""
    db.sql(nearest, {"vector": embed(QUESTIONS[:1])[0]}).show()

    print("By words:")
    words = "SELECT module, name, text FROM lance_fts('docs', 'text', ?, k => 3)"
    db.sql(words, ["leap year"]).show()

    print("The best answers to each question:")
    db.register("questions", embedded(db.sql("SELECT unnest(?) AS text", [QUESTIONS]), embed))
    db.sql("""
        SELECT q.text AS question, n.module, n.name
        FROM questions q, LATERAL lance_vector_search('docs', 'vector', q.vector, k => 2) n
        ORDER BY question, n._distance""").show()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--texts", type=int, default=3000, help="how many docstrings to embed")
    with tempfile.TemporaryDirectory() as folder:
        explore(dl.connect(folder), parser.parse_args().texts)
