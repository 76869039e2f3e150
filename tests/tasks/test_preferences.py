"""DPO, KTO and reward models: the data that they take, their reference, and the exactness of their runs."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import knover
from knover.commands.building import build_task
from tests.support import (
    EXAMPLE,
    evaluation,
    job_sh,
    metrics,
    output_rows,
    plan,
    run,
    same_bits,
    weights,
    write,
    write_conf,
)

QUESTIONS = [line.split("\t")[0].split(" [SEP] ")[-1] for line in (EXAMPLE / "test.tsv").read_text().splitlines()[1:13]]
GOOD, BAD = "Yes, I would love that.", "No."
TASKS = ("DPO", "KTO", "RewardModeling")
STEPS = {"in_tokens": False, "batch_size": 4, "lr": 0.003, "max_steps": 4, "log_steps": 1, "save_path": "out"}


def jsonl(path, records):
    return write(Path(path), "".join(json.dumps(record) + "\n" for record in records))


def pairs(path="pairs.jsonl"):
    return jsonl(path, ({"prompt": text, "chosen": GOOD, "rejected": BAD} for text in QUESTIONS))


def thumbs(*rows, path="thumbs.jsonl"):
    return jsonl(path, ({"prompt": prompt, "completion": reply, "label": label} for prompt, reply, label in rows))


@pytest.fixture
def start(trained):
    return trained["UnifiedTransformer"]


@pytest.fixture
def preferring(start):
    return {"init_params": start, "train_file": pairs(), "valid_file": pairs(), **STEPS}


def texts_of(options):
    """Each batch's replies, with whether they are good."""
    found = plan("train", **options | {"sort_pool_size": 0, "batch_size": 100, "save_path": "unused"})
    task = build_task(found)
    [examples] = task.stream(found.data, shuffled=False)
    batch = task.batch(examples, for_training=True)
    replies = np.split(batch.label_ids, np.cumsum(batch.reply_lengths)[:-1])
    return [(task.tokenizer.decode(ids[:-1].tolist()), good) for ids, good in zip(replies, batch.is_good, strict=True)]


@pytest.mark.parametrize("task", TASKS)
def test_training_moves_toward_the_chosen_replies(task, preferring):
    run("train", **preferring | {"task": task, "max_steps": 12}).ok()
    first, last = metrics("out")[0], metrics("out", "valid")[-1]
    if task != "RewardModeling":  # at first the model is its reference
        assert first["loss"] == pytest.approx({"DPO": math.log(2), "KTO": 0.5}[task], abs=1e-5)
        assert last["chosen_reward"] > 0 > last["rejected_reward"]
    assert last["loss"] < first["loss"]
    before, after = (knover.load(path) for path in (preferring["init_params"], "out/latest"))
    gap_before, gap_after = (bot.score("Tea?", GOOD) - bot.score("Tea?", BAD) for bot in (before, after))
    assert gap_after > max(gap_before, 0) if task == "RewardModeling" else gap_after > gap_before + 1


def test_thumbs_on_one_context_become_pairs_and_pairs_become_thumbs(preferring):
    rows = [("a", "yes", True), ("b", "alone", True), ("a", "no", False), ("a", "never", False)]
    found = texts_of(preferring | {"task": "DPO", "train_file": thumbs(*rows)})
    assert sorted(found) == [("never", False), ("no", False), ("yes", True), ("yes", True)]
    err = run("train", **preferring | {"task": "DPO", "train_file": thumbs(*rows), "max_steps": 3}).ok().err
    assert err.count("1 row has thumbs, but no reply with the opposite thumbs") == 1
    assert texts_of(preferring | {"task": "KTO"}) == [(GOOD, True), (BAD, False)] * len(QUESTIONS)


def test_only_the_rated_replies_of_a_conversation_are_learnt(preferring):
    turns = ["hi", "hello", "tea?", "yes", "milk?", "never"]
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
    messages[3]["label"], messages[5]["label"] = True, False
    options = preferring | {"task": "KTO", "train_file": jsonl("chat.jsonl", [{"messages": messages}])}
    assert texts_of(options) == [("yes", True), ("never", False)]
    assert "1 reply is not rated" in run("train", **options).ok().out


@pytest.mark.parametrize("task", TASKS)
def test_data_without_preferences_is_refused(task, preferring):
    for option in ("train_file", "valid_file"):
        outcome = run("train", **preferring | {"task": task, option: EXAMPLE / "test.tsv"})
        outcome.refused("test.tsv", "a chosen and a rejected reply")
        assert "[train]" not in outcome.out


def test_wrong_confs(preferring, trained, training):
    run("train", **preferring | {"task": "DPO", "init_params": trained["Plato"]}).refused("model=UnifiedTransformer")
    run("train", **training | {"task": "KTO", "train_file": pairs()}).refused("Set init_params")
    run("train", **preferring, task="DPO", eval_metric="acc").refused("no metric 'acc'", "reward_acc")
    assert "preference_beta does not apply" in run("train", **preferring, preference_beta=1, dry_run=True).ok().out


@pytest.mark.parametrize("task", TASKS)
def test_accumulating_and_resuming_change_nothing(task, preferring):
    options = preferring | {"task": task, "sort_pool_size": 0, "dropout": 0}
    run("train", **options | {"save_path": "whole"}).ok()
    run("train", **options | {"save_path": "halves", "batch_size": 2, "gradient_accumulation_steps": 2}).ok()
    for split in ("train", "valid"):
        for whole, halves in zip(metrics("whole", split), metrics("halves", split), strict=True):
            for name in {"loss", "grad_norm", "kl"} & whole.keys():
                assert halves[name] == pytest.approx(whole[name], abs=2e-4)

    run("train", **options | {"max_steps": 2}).ok()
    run("train", **options, resume_training=True).ok()
    assert same_bits("whole/latest", "out/latest")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "more"),
    [
        ("DPO", {}),
        ("KTO", {"lora_rank": 2}),
        ("KTO", {"use_sharding": True, "shard_weights": True}),
        ("DPO", {"mp_degree": 2}),
    ],
)
def test_two_ranks_equal_one(task, more, preferring):
    options = preferring | {"task": task, "batch_size": 5, "log_dir": "log", "lora_rank": more.get("lora_rank", 0)}
    batches_in_a_step = 1 if "mp_degree" in more else 2
    run("train", **options | {"save_path": "one"}, gradient_accumulation_steps=batches_in_a_step).ok()
    job_sh(write_conf(Path("job.conf"), "train", folder="distributed", **options | more), nproc_per_node=2).ok()
    for split in ("train", "valid"):
        assert [line["loss"] for line in metrics("out", split)] == pytest.approx(
            [line["loss"] for line in metrics("one", split)], abs=2e-4
        )


@pytest.mark.parametrize("task", ["DPO", "KTO"])
def test_with_lora_the_reference_is_the_same_model_with_its_adapters_off(task, preferring):
    options = preferring | {"task": task, "lora_rank": 2, "lr": 0.03}
    assert plan("train", **options).reference is None
    run("train", **options).ok()
    evaluating = {"task": task, "init_params": "out/latest", "eval_file": pairs()}
    assert plan("evaluate", **evaluating).reference  # evaluation merges the adapters, and so loads the reference
    run("evaluate", **evaluating).ok()
    validated = metrics("out", "valid")[-1]
    assert abs(validated["chosen_reward"]) > 0.01
    for name in ("loss", "chosen_reward", "rejected_reward", "lm_loss"):
        assert evaluation("output")[name] == pytest.approx(validated[name], abs=1e-4)


def test_from_a_lora_checkpoint_the_reference_keeps_its_adapters(preferring):
    run("train", **preferring | {"lora_rank": 2, "lr": 0.03, "save_path": "tuned"}).ok()
    run("train", **preferring | {"task": "DPO", "init_params": "tuned/latest"}).ok()
    assert metrics("out")[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert all(".lora_" in name for name in weights("out/latest"))


def test_a_reference_that_was_replaced_is_noticed(preferring, start):
    shutil.copytree(start, "start")
    options = preferring | {"task": "DPO", "init_params": "start"}
    run("train", **options).ok()
    shutil.rmtree("start")
    shutil.copytree("out/latest", "start")
    run("train", **options | {"max_steps": 6}, resume_training=True).refused("no longer has the weights")
    run("train", **options | {"max_steps": 6}, resume_training=True, reference_params=start).ok()


def test_a_tuned_model_is_compared_with_its_base_on_held_out_pairs(preferring, start):
    run("train", **preferring | {"task": "DPO", "max_steps": 40, "lr": 0.01, "sft_weight": 1}).ok()
    for name, model in (("base", start), ("tuned", "out/latest")):
        run("evaluate", task="DPO", init_params=model, eval_file=pairs(), save_path=name).ok()
    bot = knover.load(start)
    ranked_right = np.mean([bot.score(text, GOOD) > bot.score(text, BAD) for text in QUESTIONS])
    assert evaluation("base")["pair_accuracy"] == pytest.approx(ranked_right)
    assert "reward_accuracy" not in evaluation("base")
    assert evaluation("tuned")["reward_accuracy"] == evaluation("tuned")["pair_accuracy"] == 1
    lines = run("compare", runs="base,tuned").ok().out.splitlines()
    assert any("pair_accuracy" in line and line.endswith("better") for line in lines)
    assert any("bits_per_byte" in line for line in lines)


def test_a_reward_model_reranks(preferring, start):
    run("train", **preferring, task="RewardModeling").ok()
    replying = {"init_params": start, "infer_file": pairs(), "num_samples": 3, "max_dec_len": 5}
    run("infer", **replying, nsp_init_params="out/latest", ranking_score="nsp_score", output_name="candidates").ok()
    reward_model, tokenizer = knover.load("out/latest"), plan("infer", **replying).tokenizer
    compared = 0
    for question, (cell,) in zip(QUESTIONS, output_rows("output"), strict=True):
        for candidate in json.loads(cell):
            text, ids = candidate["response"], candidate["response_token_ids"]
            if ids[:-1] == tokenizer.encode(text) or ids == tokenizer.encode(text):  # or the reranker saw other pieces
                assert reward_model.score(question, text) == pytest.approx(candidate["nsp_score"], abs=1e-4)
                compared += 1
    assert compared > 3
