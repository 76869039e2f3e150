"""DPO's and KTO's losses and gradients against those of TRL's trainers, on tiny models."""

import dataclasses

import numpy as np
import paddle
import pytest

import knover
from knover.checkpoint.opening import open_checkpoint
from knover.commands.building import build_task
from tests.pretrained import oracle
from tests.pretrained.oracle import torch, transformers
from tests.support import ROOT, evaluation, plan, run, run_conf
from tests.tasks.test_preferences import BAD, GOOD, QUESTIONS, STEPS, pairs, thumbs

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    policy, reference = (oracle.save_tiny(folder / name, "llama") for name in ("policy", "reference"))
    model = oracle.load(reference)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.03 * torch.randn_like(weight)
    model.save_pretrained(reference)
    return policy, reference


def ours(models, rotate=False, **options):
    """The examples of one batch, its loss, and each weight's gradient."""
    found = plan("train", init_params=models[0], reference_params=models[1], do_eval=False, **STEPS, **options)
    task = build_task(found)
    examples = next(iter(task.stream(found.data, shuffled=False)))
    if rotate:  # TRL gives each context the reply of the row before it
        examples = [
            dataclasses.replace(example, wrong_reply_ids=examples[index - 1].record.reply_ids)
            for index, example in enumerate(examples)
        ]
    batch = task.batch(examples, for_training=True)
    task.begin_step([batch], 1)
    task.model.train()
    terms = task.loss(batch)
    loss = paddle.add_n([term.weight * term.total / batch.counts[term.per] for term in terms.values() if term.weight])
    loss.backward()
    return examples, float(loss), {name: weight.grad.numpy() for name, weight in task.model.trainable().items()}


def theirs(models, trainer_class, config, text_rows, token_rows):
    """The trainer's loss on these token ids, and its gradients under our names."""
    model, tokenizer = oracle.load(models[0]), transformers.AutoTokenizer.from_pretrained(models[0])
    trainer = trainer_class(
        model,
        ref_model=oracle.load(models[1]),
        args=config,
        train_dataset=datasets.Dataset.from_list(text_rows),
        processing_class=tokenizer,
    )
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(token_rows))
    loss.backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_(weight.grad)
    model.save_pretrained("gradients")
    tokenizer.save_pretrained("gradients")
    return float(loss.detach()), open_checkpoint("init_params", "gradients")


def prompt_ids(example):
    return example.record.token_ids[: example.record.reply_start + 1]


def assert_same(loss, grads, their_loss, their_grads):
    assert loss == pytest.approx(their_loss, rel=1e-4)
    assert grads.keys() == their_grads.shapes.keys()
    for name, grad in grads.items():
        assert np.abs(grad - their_grads.weight(name)).max() < 1e-3 * np.abs(grad).max(), name


ON_A_CPU = {"output_dir": "trl", "use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}


@pytest.mark.parametrize("loss_type", ["sigmoid", "hinge", "ipo"])
def test_dpo(models, loss_type):
    examples, loss, grads = ours(models, task="DPO", train_file=pairs(), dpo_loss_type=loss_type, preference_beta=0.3)
    rows = [
        {
            "prompt_ids": prompt_ids(pair),
            "chosen_ids": pair.record.reply_ids,
            "rejected_ids": pair.rejected[0].reply_ids,
        }
        for pair in examples
    ]
    config = trl.DPOConfig(beta=0.3, loss_type=[loss_type], **ON_A_CPU)
    texts = [{"prompt": "a", "chosen": "b", "rejected": "c"}]
    assert_same(loss, grads, *theirs(models, trl.DPOTrainer, config, texts, rows))


@pytest.mark.parametrize("order", [1, -1], ids=["one way round", "the other"])  # the KL estimate is above 0 in one
def test_kto(models, order):
    replies = [(GOOD, True), (BAD, False), ("Perhaps next week, then.", True), ("Go away.", False)]
    data = thumbs(*((text, *reply) for text, reply in zip(QUESTIONS, replies, strict=False)))
    weights = {"kto_desirable_weight": 0.7, "kto_undesirable_weight": 1.5}
    examples, loss, grads = ours(models[::order], rotate=True, task="KTO", train_file=data, **weights)
    rows = [
        {
            "prompt_ids": prompt_ids(example),
            "completion_ids": example.record.reply_ids,
            "KL_completion_ids": example.wrong_reply_ids,
            "label": bool(example.label),
        }
        for example in examples
    ]
    config = trl.KTOConfig(desirable_weight=0.7, undesirable_weight=1.5, **ON_A_CPU)
    texts = [{"prompt": "a", "completion": "b", "label": label} for label in (True, False)]
    assert_same(loss, grads, *theirs(models[::order], trl.KTOTrainer, config, texts, rows))


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_reward_model_starts_from_a_chat_model_or_an_encoder(family, tmp_path):
    base = oracle.save_tiny(tmp_path / "base", family)
    steps = STEPS | {"max_steps": 15, "lr": 0.01, "lora_rank": 2, "dropout": 0}
    run("train", task="RewardModeling", init_params=base, train_file=pairs(), do_eval=False, **steps).ok()
    scores = [
        [knover.load("out/latest", backend=backend).score(QUESTIONS[0], reply) for reply in (GOOD, BAD)]
        for backend in ("paddle", "onnx")
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)
    assert scores[0][0] > scores[0][1]
    generator = knover.load(
        oracle.save_tiny(tmp_path / "chat", "llama"), nsp_init_params="out/latest", ranking_score="nsp_score"
    )
    best, *_, worst = generator.candidates("Tea?", num_samples=3, max_dec_len=4)
    assert best.nsp_score != worst.nsp_score


@pytest.mark.parametrize("task", ["KTO", "DPO"])
def test_the_documented_path_from_thumbs_to_a_comparison(models, task):
    confs = ROOT / "package" / "chat"
    assert "warning" not in run_conf(confs / "preferences.conf", task=task, init_params=models[0], lr=0.01).ok().err
    run_conf(confs / "evaluate_preferences.conf", max_dec_len=4).ok()
    run_conf(confs / "evaluate_preferences.conf", max_dec_len=4, init_params=models[0], save_path="base").ok()
    assert evaluation("output/chat/preferences/evaluation")["reward_accuracy"] > 0.8
    comparison = run("compare", runs="base,tuned:output/chat/preferences").ok().out
    for metric in ("pair_accuracy", "bits_per_byte", "length"):
        assert metric in comparison
