"""Ranks that divide the tokenizing, here as threads, against one process."""

import json
import logging
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from knover.common.errors import UserError
from knover.config.data_options import BatchOptions, RecordOptions, TokenizerOptions
from knover.data.builders.knover_style import KnoverBuilder
from knover.data.dataset import DataSet
from knover.data.dialogue import RowError
from knover.data.formats.base import Reading
from knover.data.negatives import draw_wrong_replies
from knover.data.prefetch import prepared_ahead
from knover.data.sharing import Sharing
from knover.data.stream import BatchStream, Position
from knover.data.tokenizers.base import load_tokenizer
from tests.support import EXAMPLE, TOKENIZER, write

tokenizer = load_tokenizer(TokenizerOptions(**{name: str(path) for name, path in TOKENIZER.items()}))
RECORDS = RecordOptions(max_src_len=24, max_tgt_len=12)


def on_ranks(count, work, chunk_size=16):
    """Each rank's result, or its UserError. What the ranks exchange is pickled, as it is between processes."""
    barrier, sent = threading.Barrier(count, timeout=20), [b""] * count

    def run(rank):
        def gather(value):
            sent[rank] = pickle.dumps(value)
            barrier.wait()
            values = list(map(pickle.loads, sent))
            barrier.wait()
            return values

        try:
            return work(Sharing(rank, count, gather, chunk_size))
        except UserError as error:
            return error

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(run, range(count)))


class Job:
    """One rank's view of the data. It notes the replies of the rows that it tokenizes."""

    def __init__(self, paths, sharing=None, one_pass=False, skip_bad_rows=False, keeps_text=False, **batching):
        self.built = built = []

        class Builder(KnoverBuilder):
            def build(self, dialogue):
                built.append(dialogue.reply.content)
                if dialogue.reply.content == "unusable":
                    raise RowError("only tokenizing shows this.")
                if dialogue.reply.content == "fatal":
                    raise UserError("the template is broken")
                return super().build(dialogue)

        teachable = Builder(tokenizer, RECORDS).teachable_replies if one_pass else None
        reading = Reading(skip_bad_rows=skip_bad_rows, teachable_replies=teachable)
        data = DataSet(paths, reading, tokenizer, RECORDS, make_builder=Builder, keeps_text=keeps_text)
        self.stream = BatchStream(data, BatchOptions(**batching), 1, with_wrong_replies, True, sharing)

    def read(self, start=Position()):  # noqa: B008
        self.batches = []
        for batch in self.stream.epoch(start):
            self.batches.append((batch.examples, batch.position_after))
        return self


def with_wrong_replies(pool, rng):
    draw_wrong_replies(pool, tokenizer.eos_id, rng)
    return pool


def table(path, replies):
    return write(path, "src\ttgt\n" + "".join(f"Hello there\t{reply}\n" for reply in replies))


@settings(max_examples=12)
@given(st.integers(2, 4), st.integers(1, 90), st.sampled_from([0, 7, 50]), st.booleans(), st.integers(0, 9))
def test_every_rank_gets_one_processs_batches_from_any_position(ranks, chunk_size, pool, in_tokens, skipped):
    paths = [EXAMPLE / "valid.tsv", EXAMPLE / "test.tsv"]
    options = {"sort_pool_size": pool, "neg_pool_size": 20, "in_tokens": in_tokens, "batch_size": 9 + 90 * in_tokens}
    start = list(islice(Job(paths, **options).stream.epoch(Position()), skipped + 1))[-1].position_after
    alone = Job(paths, **options).read(start)
    jobs = on_ranks(ranks, lambda sharing: Job(paths, sharing, **options).read(start), chunk_size)
    assert all(job.batches == alone.batches for job in jobs)
    assert sorted(reply for job in jobs for reply in job.built) == sorted(alone.built)


@pytest.mark.parametrize("one_pass", [False, True])
def test_each_rank_tokenizes_its_share_of_conversations(one_pass, tmp_path):
    def conversation(number):
        roles = ["user", "assistant"] * 3
        return {"messages": [{"role": role, "content": f"turn {number} {place}"} for place, role in enumerate(roles)]}

    paths = [write(tmp_path / "chats.jsonl", "".join(json.dumps(conversation(n)) + "\n" for n in range(120)))]
    options = {"one_pass": one_pass, "keeps_text": True, "batch_size": 5}
    alone = Job(paths, **options).read()
    assert any(example.dialogue.taught for examples, _ in alone.batches for example in examples) == one_pass
    jobs = on_ranks(4, lambda sharing: Job(paths, sharing, **options).read())
    assert all(job.batches == alone.batches for job in jobs)
    assert sum(len(job.built) for job in jobs) == len(alone.built)
    assert [len(job.built) for job in jobs] == [pytest.approx(len(alone.built) / 4, abs=3)] * 4


def test_each_rank_reports_the_whole_file_as_one_process_does(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("knover"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("knover"), "propagate", False)
    caplog.set_level(logging.INFO, "knover")
    replies = ["fine"] * 9 + ["unusable", "a\tcell too many"] + ["long " * 30] * 20 + ["unusable"]
    paths = [table(tmp_path / "rows.tsv", replies)]
    alone = Job(paths, skip_bad_rows=True).read()
    expected = caplog.messages
    assert [sum(word in line for line in expected) for word in ("Skipping", "20 had their reply cut")] == [3, 1]
    caplog.clear()
    jobs = on_ranks(3, lambda sharing: Job(paths, sharing, skip_bad_rows=True).read())
    assert all(job.batches == alone.batches for job in jobs)
    threads = {record.thread for record in caplog.records}
    logs = [[record.getMessage() for record in caplog.records if record.thread == thread] for thread in threads]
    assert logs == [expected] * 3


@pytest.mark.parametrize("fault", ["unusable", "fatal", "a\tcell too many"])
def test_a_fault_stops_every_rank_where_it_stops_one_process(fault, tmp_path):
    paths = [table(tmp_path / "rows.tsv", [*map(str, range(43)), fault, "later"])]

    def read(sharing):
        job = Job(paths, sharing, sort_pool_size=20, neg_pool_size=20, batch_size=5)
        with pytest.raises(UserError) as raised:
            job.read()
        return job.batches, raised.value.problems

    expected = read(None)
    assert len(expected[0]) == 8
    assert on_ranks(3, read) == [expected] * 3


def test_ranks_with_different_files_are_told_so(tmp_path):
    paths = [table(tmp_path / f"{rows}.tsv", ["fine"] * rows) for rows in (16, 17)]
    errors = on_ranks(2, lambda sharing: Job([paths[sharing.rank]], sharing).read())
    assert all("The ranks read different rows" in str(error) for error in errors)


def test_items_are_fetched_here_and_prepared_ahead_and_an_error_waits_for_its_turn():
    def items():
        yield from (threading.current_thread() for _ in range(3))
        raise UserError("a bad row")

    seen, here = [], threading.current_thread()
    with pytest.raises(UserError, match="a bad row"):
        seen.extend(prepared_ahead(items(), lambda fetcher: (fetcher is here, threading.current_thread() is here)))
    assert seen == [(True, False)] * 3
