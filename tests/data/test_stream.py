from collections import Counter
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from knover.common.errors import UserError
from knover.config.data_options import BatchOptions, RecordOptions, TokenizerOptions
from knover.data.batching import batches
from knover.data.builders.knover_style import KnoverBuilder
from knover.data.dataset import DataSet, Example
from knover.data.dialogue import Dialogue
from knover.data.formats.base import Reading
from knover.data.message import Message, messages_of_texts
from knover.data.negatives import draw_wrong_replies
from knover.data.prefetch import prefetched
from knover.data.record import Record
from knover.data.stream import BatchStream, Position
from knover.data.tokenizers.base import load_tokenizer
from tests.support import EXAMPLE, TOKENIZER

tokenizer = load_tokenizer(TokenizerOptions(**{name: str(path) for name, path in TOKENIZER.items()}))
FILES = [EXAMPLE / "valid.tsv", EXAMPLE / "test.tsv"]
ROWS = 140


def doubled(pool, rng):
    return [example for example in pool for _ in range(rng.integers(1, 3))]


def stream(augment=None, seed=1, **options):
    return BatchStream(
        DataSet(FILES, Reading(), tokenizer, RecordOptions()), BatchOptions(**options), seed, augment, True
    )


def ids(placed_batches):
    return [[example.data_id for example in batch.examples] for batch in placed_batches]


batchings = st.one_of(
    st.fixed_dictionaries({"batch_size": st.integers(1, 30)}),
    st.fixed_dictionaries({"in_tokens": st.just(True), "batch_size": st.integers(1, 900)}),
)
pools = st.fixed_dictionaries(
    {name: st.sampled_from([0, 7, 50, 500]) for name in ("sort_pool_size", "shuffle_pool_size")}
)


@given(batchings, pools, st.sampled_from([None, doubled]), st.data())
def test_an_epoch_has_every_row_and_can_be_entered_after_any_batch(batching, pool_sizes, augment, data):
    options = {**batching, **pool_sizes, "neg_pool_size": 33}
    epoch = list(stream(augment, **options).epoch(Position(epoch=2)))
    seen = Counter(data_id for batch in ids(epoch) for data_id in batch)
    assert sorted(seen) == list(range(ROWS))
    assert augment or set(seen.values()) == {1}
    done = data.draw(st.integers(1, len(epoch)))
    rest = list(stream(augment, **options).epoch(epoch[done - 1].position_after))
    assert [batch.examples for batch in rest] == [batch.examples for batch in epoch[done:]]


def test_resuming_tokenizes_only_the_rest(monkeypatch):
    position = list(stream(batch_size=5, sort_pool_size=20).epoch(Position()))[-2].position_after
    built, build = [], KnoverBuilder.build
    monkeypatch.setattr(KnoverBuilder, "build", lambda self, dialogue: built.append(1) or build(self, dialogue))
    assert len(list(stream(batch_size=5, sort_pool_size=20).epoch(position))) == 1
    assert len(built) == 20


def test_without_pools_rows_keep_their_order():
    found = ids(stream(batch_size=3, sort_pool_size=0).epoch(Position()))
    assert found == [list(range(start, min(start + 3, ROWS))) for start in range(0, ROWS, 3)]


def test_shuffling_stays_within_pools_and_follows_seed_and_epoch():
    def order(seed, epoch):
        return [
            i
            for batch in ids(stream(seed=seed, sort_pool_size=0, shuffle_pool_size=20).epoch(Position(epoch)))
            for i in batch
        ]

    assert [data_id // 20 for data_id in order(1, 1)] == [place // 20 for place in range(ROWS)]
    assert order(1, 1) == order(1, 1)
    assert len({tuple(order(*key)) for key in [(1, 1), (1, 2), (2, 1)]}) == 3


@pytest.mark.parametrize(
    ("options", "is_grouped"),
    [({}, True), ({"group_by_length": False}, False), ({"group_by_length": True, "sort_pool_size": 0}, True)],
)
def test_group_by_length(options, is_grouped):
    lengths = [[len(example.record) for example in batch] for batch in stream(batch_size=5, **options)]
    padding = 1 - sum(map(sum, lengths)) / sum(len(batch) * max(batch) for batch in lengths)
    assert padding < 0.05 if is_grouped else padding > 0.2
    assert lengths != sorted(lengths)


@given(st.lists(st.integers(1, 30)), st.integers(1, 100))
def test_token_batches_are_as_full_as_the_budget_allows(lengths, budget):
    found = list(batches(lengths, BatchOptions(in_tokens=True, batch_size=budget), lambda length: length))
    assert [length for batch in found for length in batch] == lengths
    assert all(len(batch) == 1 or len(batch) * max(batch) <= budget for batch in found)
    assert all((len(a) + 1) * max(*a, b[0]) > budget for a, b in pairwise(found))


@given(st.lists(st.integers(5, 8), min_size=1, max_size=12), st.integers(0, 99))
def test_a_wrong_reply_is_never_the_right_one(replies, seed):
    pool = [
        Example(0, Record([1, 9, 2, 1, reply, 2], [0, 0, 0, 1, 1, 1], list(range(6)), None, 3)) for reply in replies
    ]
    draw_wrong_replies(pool, 2, np.random.default_rng(seed))
    for example in pool:
        assert example.wrong_reply_ids != example.record.reply_ids
        assert example.wrong_reply_ids[0] in (replies if len(set(replies)) > 1 else [9])


turns = st.lists(st.text(max_size=30), min_size=1, max_size=5).map(messages_of_texts)
record_options = st.builds(
    RecordOptions,
    max_src_len=st.integers(3, 20),
    max_tgt_len=st.integers(2, 20),
    max_knowledge_len=st.sampled_from([0, 2, 9]),
    truncate_first_turn=st.booleans(),
    knowledge_truncate=st.sampled_from(["left", "right"]),
    knowledge_position=st.sampled_from(["pre_src", "post_src"]),
    position_style=st.sampled_from(["continuous", "relative"]),
    use_role=st.just(True),
)


@given(turns, turns, st.text(max_size=30), record_options)
def test_any_text_fits_its_budgets(context, knowledge, reply, options):
    record = KnoverBuilder(tokenizer, options).build(Dialogue(context, Message("assistant", reply), knowledge))
    assert len(record) == len(record.type_ids) == len(record.pos_ids) == len(record.role_ids) <= options.total_budget
    assert max(record.pos_ids) < options.total_budget
    assert record.type_ids.count(2) <= options.max_knowledge_len
    assert record.type_ids.count(0) >= 2
    assert record.token_ids[record.reply_start - 1 : record.reply_start + 1] == [2, 1]


def test_a_rows_examples_share_a_batch():
    found = ids(
        stream(lambda pool, rng: [example for example in pool for _ in range(2)], batch_size=4).epoch(Position())
    )
    assert all(batch[0] == batch[1] != batch[2] == batch[3] for batch in found)


@given(
    st.lists(st.text(max_size=8) | st.sampled_from(["[SEP]", "Hello", "\u00a8", "ΟΔΟΣ", " ", "\u200b"])).map("".join),
    st.booleans(),
    st.booleans(),
)
def test_remembering_words_gives_the_ids_of_the_whole_text(text, normalises, lowers):
    assert (found := tokenizer_with(normalises, lowers)).encode(text) == [
        found.vocabulary.get(piece, 0) for piece in found.pieces(text)
    ]


@cache
def tokenizer_with(normalises, lowers):
    files = {name: str(path) for name, path in TOKENIZER.items()}
    specials = str(TOKENIZER["vocab_path"].with_name("specials.txt"))
    return load_tokenizer(
        TokenizerOptions(**files, specials_path=specials, do_normalization=normalises, do_lower_case=lowers)
    )


def test_prefetching_keeps_order_errors_and_one_item_of_lead():
    made = []

    def items():
        for number in range(4):
            made.append(number)
            yield number
        raise UserError("a bad row")

    ahead = prefetched(items())
    assert next(ahead) == 0
    ahead.close()
    assert made == [0, 1]
    seen = []
    with pytest.raises(UserError, match="a bad row"):
        seen.extend(prefetched(items()))
    assert seen == [0, 1, 2, 3]
