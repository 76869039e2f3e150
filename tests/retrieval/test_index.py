"""The index and its cache, and what a search makes of a conversation."""

import sqlite3
import zlib
from contextlib import closing

import numpy as np
import pytest

from knover.config.document_options import DocumentOptions
from knover.data.live import chat_dialogue
from knover.retrieval import cache, index
from knover.retrieval.cache import IndexCache
from knover.retrieval.corpus import read_passages
from knover.retrieval.lexical import LexicalIndex
from knover.retrieval.retriever import Retriever, split_ids
from knover.retrieval.search import PassageReranker
from tests.support import EXAMPLE, write

FAQ = EXAMPLE / "faq.csv"
CHINESE = """产品,问题,答案
清风水壶,保修多久？,两年内免费维修。
清风水壶,怎么清洗？,每月用白醋煮一次。
旋风搅拌机,保修多久？,电机保修五年。
旋风搅拌机,怎么清洗？,杯子可以放进洗碗机。
,可以退货吗？,三十天内全额退款。
"""


class CountingEncoder:
    """A bag of hashed words, which notes the passages that it is given."""

    uses_cosine, reads_conversations = True, False

    def __init__(self, fingerprint="one", fails_after=None):
        self.fingerprint, self.fails_after, self.seen = fingerprint, fails_after, []

    def embed(self, texts, kind="text"):
        if kind == "passage":
            if self.fails_after is not None and len(self.seen) >= self.fails_after:
                raise KeyboardInterrupt
            self.seen += texts
        vectors = np.zeros((len(texts), 64), np.float32)
        for row, text in enumerate(texts):
            np.add.at(vectors[row], [zlib.crc32(word.encode()) % 64 for word in text.lower().split()], 1)
        return vectors


def retriever(path, encoder=None, reranker=None, **options):
    options = DocumentOptions(documents=str(path), **options)
    with closing(IndexCache()) as store:
        return Retriever(index.build_index(read_passages(options, store), encoder, store), options, reranker)


def found(retriever, *turns):
    return [source["id"] for source in retriever.sources(chat_dialogue(turns, ""))]


def embedded(path, **encoder):
    encoder = CountingEncoder(**encoder)
    return retriever(path, encoder).index.dense.vectors, encoder.seen


@pytest.fixture(autouse=True)
def _with_an_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KNOVER_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("turns", "best"),
    [
        (["How long is the cord of the Brisk Blender?"], "brisk-cord"),
        (["Any ideas?", "The Kestrel Toaster.", "Nice.", "Yes.", "Hm.", "Well?", "Any warranty?"], "kestrel-warranty"),
        (["I have an Aero Kettle.", "Good.", "And a Brisk Blender.", "Good.", "How do I clean it?"], "brisk-cleaning"),
        (["I have a Brisk Blender.", "Good.", "And an Aero Kettle.", "Good.", "How do I clean it?"], "aero-cleaning"),
        (["i like the kestral toaster", "Good.", "what's the price"], "kestrel-price"),
        (["The Kestrel Toaster?", "Yes.", "ok umm great so d'you happen to know the price"], "kestrel-price"),
        (["I like the Kestrel.", "Good.", "What's the price?"], "kestrel-price"),
        (["What is the price of the Aero Kettle?", "39 euros.", "And the Brisk Blender?"], "brisk-price"),
        (["I have an Aero Kettle.", "Good.", "Can I return an order for a refund?"], "returns"),
    ],
)
def test_a_search_follows_the_conversation(turns, best):
    assert found(retriever(FAQ), *turns)[0] == best


def test_when_nothing_fits_nothing_is_found():
    assert found(retriever(FAQ), "I have an Aero Kettle.", "Good.", "Who wrote Hamlet?") == []
    assert len(found(retriever(FAQ, min_relevance=0, max_passages=4), "Who wrote Hamlet?")) == 4


def test_chinese(tmp_path):
    search = retriever(write(tmp_path / "f.csv", CHINESE), document_fields="section=产品")
    assert found(search, "我想买旋风搅拌机", "好的。", "它保修几年？")[0] == "f.csv#3"
    assert found(search, "我想买清风水壶", "好的。", "平时怎么清洗呢")[0] == "f.csv#2"
    assert found(search, "我想买清风水壶", "好的。", "我要退货")[0] == "f.csv#5"
    assert found(search, "今天天气真好") == []


def test_a_file_whose_name_is_not_utf_8(tmp_path):
    write(tmp_path / "d" / "caf\udce9.txt", "We open at nine.")
    assert found(retriever(tmp_path / "d"), "When do you open?") == ["caf?.txt"]


def test_documents_without_titles_or_words(tmp_path):
    assert found(retriever(write(tmp_path / "f.jsonl", '{"text": "?!"}')), "Hello?") == []


def test_a_reranker_changes_the_order_and_is_told_the_subject():
    questions = set()

    def probabilities(dialogue, passages):
        questions.add(dialogue.context[-1].content)
        return [0.999 if "decibels, and it beeps" in passage.content else 0.001 for passage in passages]

    turns = ("I have an Aero Kettle.", "Good.", "Does the cord hum?")
    assert found(retriever(FAQ), *turns)[0] == "aero-cord"
    assert found(retriever(FAQ, reranker=PassageReranker(probabilities, False, 20)), *turns)[0] == "aero-noise"
    assert questions == {"Aero Kettle: Does the cord hum?"}


def test_the_stored_arrays_score_as_bm25s_does():
    import bm25s

    corpus = [["a", "b", "b"], ["b", "c"], ["d"], ["a", "a", "c", "e"]]
    theirs = bm25s.BM25(k1=1.2)
    theirs.index(corpus, show_progress=False)
    ours = LexicalIndex.from_bytes(LexicalIndex.build(corpus).to_bytes())
    np.testing.assert_allclose(ours.scores(["a", "b", "z"]), theirs.get_scores(["a", "b"]), rtol=1e-6)


def test_only_what_has_changed_is_embedded_again(tmp_path):
    write(tmp_path / "d" / "a.md", "# A\nOne.\n## B\nTwo.")
    write(tmp_path / "d" / "c.txt", "Three.")
    first, seen = embedded(tmp_path / "d")
    assert len(seen) == 3
    again, seen = embedded((tmp_path / "d").rename(tmp_path / "moved"))
    assert seen == [] and np.array_equal(first, again)
    write(tmp_path / "moved" / "a.md", "# A\nOne.\n## B\nTen.")
    (tmp_path / "moved" / "c.txt").unlink()
    vectors, seen = embedded(tmp_path / "moved")
    assert seen == ["A > B: Ten."] and len(vectors) == 2
    assert len(embedded(tmp_path / "moved", fingerprint="another encoder")[1]) == 2


def test_an_interrupted_job_keeps_what_it_had_embedded(monkeypatch):
    monkeypatch.setattr(index, "_PASSAGES_PER_WRITE", 5)
    with pytest.raises(KeyboardInterrupt):
        embedded(FAQ, fails_after=10)
    assert len(embedded(FAQ)[1]) == 8


def _change_values(path):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE entries SET value = zeroblob(length(value))")


def _change_columns(path):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("ALTER TABLE entries RENAME COLUMN checksum TO other")


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b"not a database" * 100),
        lambda path: path.write_bytes(path.read_bytes()[:9000]),
        lambda path: path.write_bytes(path.read_bytes()[:4096] + bytes(path.stat().st_size - 4096)),
        _change_values,
        _change_columns,
    ],
)
def test_a_damaged_cache_is_built_again(damage):
    sound, _ = embedded(FAQ)
    damage(cache.default_path())
    assert np.array_equal(embedded(FAQ)[0], sound)
    assert embedded(FAQ)[1] == []


def test_another_version_or_no_room_for_the_cache(tmp_path, monkeypatch):
    embedded(FAQ)
    monkeypatch.setattr(cache, "FORMAT_VERSION", cache.FORMAT_VERSION + 1)
    assert len(embedded(FAQ)[1]) == 18
    monkeypatch.setenv("KNOVER_CACHE", str(write(tmp_path / "a file", "")))
    assert len(embedded(FAQ)[1]) == 18


def test_a_full_cache_loses_its_older_half(monkeypatch):
    keys = [bytes([number]) for number in range(10)]
    with closing(IndexCache()) as store:
        store.put((key, b"value") for key in keys)
    monkeypatch.setattr(cache, "MAX_BYTES", 1)
    assert sorted(IndexCache().get(keys)) == keys[5:]


@pytest.mark.parametrize("cell", ['["a", 7]', "a, 7.0", "a;7", "['a', '7']", "a [SEP] 7"])
def test_document_ids_as_people_write_them(cell):
    assert split_ids(cell) == ["a", "7"]
