"""The default length budgets of pretrained models."""

import pytest

from tests.pretrained.oracle import our_replies, save_tiny, their_replies, write_chats
from tests.support import plan, run

LONG_CHAT = [["Hello there. " * 400]]


@pytest.fixture
def model(tmp_path):
    return save_tiny(tmp_path / "model", "llama", changes={"max_position_embeddings": 8192})


def budgets(job, **options):
    records = plan(job, **options).options.records
    return records.max_src_len, records.max_knowledge_len, records.max_tgt_len


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (4096, 2048, 2048)),
        ({"max_src_len": 7000}, (7000, 0, 1192)),
        ({"max_seq_len": 4096}, (2048, 1024, 1024)),
        ({"max_seq_len": 1024}, (512, 0, 512)),
        ({"max_seq_len": 300}, (150, 0, 150)),
        ({"sample_packing": True}, (1024, 512, 512)),
    ],
    ids=str,
)
def test_they_follow_the_positions_and_make_room_for_what_is_set(options, expected, model, tmp_path):
    rows = write_chats(tmp_path / "rows.tsv", [["Hi!"]])
    assert budgets("train", init_params=model, train_file=rows, do_eval=False, **options) == expected


def test_a_long_reply_gets_its_room(model):
    assert budgets("interact", init_params=model, max_dec_len=5000) == (3192, 0, 5000)


def test_a_fine_tune_on_short_rows_can_be_asked_a_long_question(model, tmp_path):
    rows = write_chats(tmp_path / "rows.tsv", [["Hi!"]])
    short = {"max_src_len": 40, "max_knowledge_len": 0, "max_tgt_len": 20}
    run("train", init_params=model, train_file=rows, do_eval=False, max_steps=1, lr=0, **short, save_path="out").ok()
    assert budgets("evaluate", init_params="out/latest", eval_file=rows) == (40, 0, 20)
    assert budgets("run_server", init_params="out/latest") == (6144, 0, 2048)

    question = write_chats(tmp_path / "question.tsv", LONG_CHAT)
    (example,) = plan("infer", init_params="out/latest", infer_file=question).data
    assert 1800 < len(example.record) < 6144
    (reply,) = our_replies("out/latest", question, 30)
    assert [reply["response_token_ids"]] == their_replies(model, LONG_CHAT, 30, eos_token_id=[0, 2])
