"""How fast documents are searched and indexed, and how well the development sets are searched.

python -m tools.benchmark.retrieval search     # 100,000 passages, beside a 64-token reply
python -m tools.benchmark.retrieval indexing   # 200 and 2,000 passages, with the real encoder
python -m tools.benchmark.retrieval quality    # the model-written sets of retrieval_cases.py

Embedding 100,000 passages takes too long for a benchmark, so `search` gives them random vectors. A search multiplies
by every vector, and so takes as long with any. All else is real: the file, the splitting, the two lexical indexes, the
cache, embedding the queries, and fitting the passages to the budget.
"""

import argparse
import copy
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import knover
from knover.common.paths import BUNDLED
from knover.config.document_options import ENGLISH_ENCODER, DocumentOptions
from knover.data.live import chat_dialogue
from knover.retrieval.base import Encoder, TextKind
from knover.retrieval.cache import IndexCache
from knover.retrieval.corpus import read_passages
from knover.retrieval.index import build_index
from knover.retrieval.retriever import Retriever
from knover.runtime import device
from tools.benchmark.retrieval_cases import Case, docs_cases, shop_cases, shop_entries

GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WORDS_PER_PASSAGE, _PASSAGES_PER_TITLE, _VOCABULARY_SIZE = 50, 20, 60_000


def with_random_passage_vectors(encoder: Any) -> Any:
    """A copy that still embeds queries."""
    rng, stand_in = np.random.default_rng(0), copy.copy(encoder)

    def embed(texts: Sequence[str], kind: TextKind = "text") -> Any:
        if kind == "passage":
            return rng.standard_normal((len(texts), encoder.size), np.float32)
        return encoder.embed(texts, kind)

    stand_in.embed = embed
    return stand_in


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


class Time(NamedTuple):
    """In seconds. On a busy machine, only the CPU time means anything."""

    clock: float
    cpu: float

    def __str__(self) -> str:
        return f"{self.clock:.3f} s ({self.cpu:.3f} s of CPU)"

    def ratio_to(self, other: "Time") -> str:
        return f"  ratio {self.clock / other.clock:.3f} ({self.cpu / other.cpu:.3f} in CPU time)"


def timed(work: Callable[[], object]) -> Time:
    clock, cpu = time.perf_counter(), time.process_time()
    work()
    return Time(time.perf_counter() - clock, time.process_time() - cpu)


def median(times: Sequence[Time]) -> Time:
    return Time(*(statistics.median(values) for values in zip(*times, strict=True)))


def indexing_time(count: int, encoder: Encoder, folder: Path, name: str) -> Time:
    """From a file to its index, with an empty cache."""
    documents = write_entries(folder / f"{name}.jsonl", generated_entries(count))
    return timed(partial(open_retriever, documents, encoder, folder / f"{name}.sqlite"))


def measure_search(encoder: Encoder, folder: Path, passages: int) -> None:
    stand_in = with_random_passage_vectors(encoder)
    indexing_time(100, stand_in, folder, "warm-up")
    small = indexing_time(passages // 10, stand_in, folder, "small")
    large = indexing_time(passages, stand_in, folder, "large")
    print(f"Indexing {passages // 10:,} passages, all but embedding them: {small}")
    print(f"Indexing {passages:,}: {large}\n{large.ratio_to(small)}")
    began = time.perf_counter()
    retriever = open_retriever(folder / "large.jsonl", stand_in, folder / "large.sqlite")
    print(f"Opening that index from the cache: {time.perf_counter() - began:.1f} s")

    bot = knover.load(GENERATOR, topk=1, ignore_eos=True, max_dec_len=64)
    cases = shop_cases(shop_entries(), 40)[:40]
    builder = bot._task.new_builder()
    search = median([timed(partial(retriever.ground, chat_dialogue(case.turns, ""), builder)) for case in cases])
    reply = median([timed(partial(bot.reply, case.turns)) for case in cases[:4]][1:])
    print(f"A search, the median of {len(cases)}: {search}")
    print(f"A 64-token reply from {GENERATOR}, without passages: {reply}\n{search.ratio_to(reply)}")


def measure_indexing(encoder: Encoder, folder: Path, passages: int) -> None:
    """The small size runs before and after the large one."""
    indexing_time(50, encoder, folder, "warm-up")
    before = indexing_time(passages // 10, encoder, folder, "before")
    large = indexing_time(passages, encoder, folder, "large")
    small = median([before, indexing_time(passages // 10, encoder, folder, "after")])
    print(f"Indexing {passages // 10:,} passages: {small}\nIndexing {passages:,}: {large}\n{large.ratio_to(small)}")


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
            measure_indexing(encoder, folder, arguments.passages or 2000)
        else:
            entries = shop_entries()
            shop = open_retriever(write_entries(folder / "shop.jsonl", entries), encoder, None)
            measure_quality("The shop", shop, shop_cases(entries, 240))
            measure_quality("The docs", open_retriever(BUNDLED / "docs", encoder, None), docs_cases())


if __name__ == "__main__":
    main()
