"""How fast documents are searched and indexed, and how well the development sets are searched.

python -m tools.benchmark.retrieval search     # 100,000 passages, beside a 64-token reply
python -m tools.benchmark.retrieval indexing   # 400 and 4,000 passages, with the real encoder
python -m tools.benchmark.retrieval quality    # the model-written sets of retrieval_cases.py

Embedding 100,000 passages takes too long for a benchmark, so `search` gives them random vectors. A search multiplies
by every vector, and so takes as long with any. All else is real: the file, the splitting, the two lexical indexes, the
cache, embedding the queries, and fitting the passages to the budget.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import knover
from knover.common.paths import BUNDLED
from knover.config.document_options import ENGLISH_ENCODER, DocumentOptions
from knover.data.live import chat_dialogue
from knover.retrieval.base import Encoder, TextKind, Vectors
from knover.retrieval.cache import IndexCache
from knover.retrieval.corpus import read_passages
from knover.retrieval.index import build_index
from knover.retrieval.retriever import Retriever
from knover.runtime import device
from tools.benchmark.retrieval_cases import Case, docs_cases, shop_cases, shop_entries

GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WORDS_PER_PASSAGE, _PASSAGES_PER_TITLE, _VOCABULARY_SIZE = 50, 20, 60_000


class RandomPassageVectors:
    """Embeds queries with a real encoder."""

    fingerprint, uses_cosine, reads_conversations = "random", True, False

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._size = encoder.embed([""]).shape[1]
        self._rng = np.random.default_rng(0)

    def embed(self, texts: Sequence[str], kind: TextKind = "text") -> Vectors:
        if kind == "passage":
            return self._rng.standard_normal((len(texts), self._size), np.float32)
        return self._encoder.embed(texts, kind)

    def embed_conversations(self, conversations: Sequence[Sequence[str]]) -> Vectors:
        return self._encoder.embed_conversations(conversations)


def write_entries(path: Path, entries: Sequence[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return path


def generated_entries(count: int) -> list[dict[str, Any]]:
    """Words follow Zipf's law. The commonest are those of the shop, so a question matches many passages."""
    rng = np.random.default_rng(count)
    shop = shop_entries()
    words = list(dict.fromkeys(word for entry in shop for word in entry["text"].lower().split() if word.isalpha()))
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words += ["".join(row) for row in letters[rng.integers(26, size=(_VOCABULARY_SIZE, 6))]]
    weights = 1 / np.arange(1, len(words) + 1)
    drawn = np.array(words)[rng.choice(len(words), (count, _WORDS_PER_PASSAGE), p=weights / weights.sum())]
    titles = list(dict.fromkeys(entry["title"] for entry in shop))
    titles += [f"{word} {titles[-1 - index % 50]}" for index, word in enumerate(words[-count // _PASSAGES_PER_TITLE :])]
    return [
        {"title": titles[index // _PASSAGES_PER_TITLE], "text": " ".join(row)}
        for index, row in enumerate(drawn.tolist())
    ]


def open_retriever(documents: Path, encoder: Encoder, cache_path: Path | None) -> Retriever:
    options = DocumentOptions(documents=str(documents))
    with closing(IndexCache(cache_path)) as cache:
        return Retriever(build_index(read_passages(options, cache), encoder, cache), options)


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def measure_search(encoder: Encoder, folder: Path, passages: int) -> None:
    seconds = {}
    open_retriever(write_entries(folder / "warm.jsonl", generated_entries(100)), encoder, folder / "warm")
    for count in (passages // 10, passages):
        documents = write_entries(folder / f"{count}.jsonl", generated_entries(count))
        build = partial(open_retriever, documents, RandomPassageVectors(encoder), folder / f"{count}.sqlite")
        seconds[count] = timed(build)[1]
        print(f"Indexing {count:,} passages, all but embedding them: {seconds[count]:.1f} s")
    print(f"  ratio {seconds[passages] / seconds[passages // 10]:.2f}")
    retriever, opening = timed(build)
    print(f"Opening that index from the cache: {opening:.1f} s")

    bot = knover.load(GENERATOR, topk=1, min_dec_len=64, max_dec_len=64)
    cases = shop_cases(shop_entries(), 40)[:40]
    builder = bot._task.new_builder()
    searches = [timed(partial(retriever.ground, chat_dialogue(case.turns, ""), builder))[1] for case in cases]
    replies = [timed(partial(bot.reply, case.turns))[1] for case in cases[:4]][1:]
    search, reply = statistics.median(searches), statistics.median(replies)
    print(f"A search: {1000 * search:.0f} ms (the median of {len(cases)}; the slowest took {1000 * max(searches):.0f})")
    print(f"A 64-token reply from {GENERATOR}, without passages: {1000 * reply:.0f} ms\n  ratio {search / reply:.3f}")


def measure_indexing(encoder: Encoder, folder: Path, passages: int) -> None:
    """From the file to an index, with an empty cache. The small size runs before and after the large one."""
    seconds = defaultdict(list)
    for run, count in enumerate((50, passages // 10, passages, passages // 10)):
        documents = write_entries(folder / f"{run}.jsonl", generated_entries(count))
        seconds[count].append(timed(partial(open_retriever, documents, encoder, folder / f"{run}.sqlite"))[1])
    small, large = statistics.mean(seconds[passages // 10]), seconds[passages][0]
    print(
        f"Indexing {passages // 10:,} passages: {small:.1f} s; {passages:,}: {large:.1f} s\n  ratio {large / small:.2f}"
    )


def measure_quality(name: str, retriever: Retriever, cases: Sequence[Case]) -> None:
    """For an off-topic turn, a result is right if it is empty."""
    is_right = defaultdict(list)
    for case in cases:
        sources = retriever.sources(chat_dialogue(case.turns, ""))
        is_first = any({source["id"], source["file"]} & set(case.document_ids) for source in sources[:1])
        is_right[case.kind].append(is_first if case.document_ids else not sources)
    print(f"{name}: the first source is right in")
    for kind, marks in is_right.items():
        print(f"  {sum(marks):3} of {len(marks):3}  {kind}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("search", "indexing", "quality"))
    parser.add_argument("--passages", type=int, help="the larger of the two sizes")
    arguments = parser.parse_args()
    device.start()
    from knover.retrieval.encoder import load_encoder  # it loads Paddle

    encoder = load_encoder(ENGLISH_ENCODER)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if arguments.what == "search":
            measure_search(encoder, folder, arguments.passages or 100_000)
        elif arguments.what == "indexing":
            measure_indexing(encoder, folder, arguments.passages or 4000)
        else:
            entries = shop_entries()
            shop = open_retriever(write_entries(folder / "shop.jsonl", entries), encoder, None)
            measure_quality("The shop", shop, shop_cases(entries, 240))
            measure_quality("The docs", open_retriever(BUNDLED / "docs", encoder, None), docs_cases())


if __name__ == "__main__":
    main()
