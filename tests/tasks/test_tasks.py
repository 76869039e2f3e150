import numpy as np
import pytest

from knover.commands.building import build_task
from tests.support import (
    EXAMPLE,
    MODELS,
    NO_DROPOUT,
    figures,
    metrics,
    output_rows,
    plan,
    run,
    write,
    write_architecture,
)

ANSWERS = {"Is it red?": "It is a fire.", "Is it blue?": "That is the sea.", "Is it green?": "We need a garden."}


@pytest.mark.parametrize("model", MODELS)
def test_evaluation_does_not_depend_on_the_batch_size(model, trained):
    results = []
    for batching in ({"batch_size": 1}, {"batch_size": 33}, {"batch_size": 500, "in_tokens": True}):
        run("evaluate", init_params=trained[model], eval_file=EXAMPLE / "valid.tsv", **batching).ok()
        results.append(figures("output"))
    assert results[0]["examples_num"] == (140 if model == "NSPModel" else 70)
    assert results[1] == pytest.approx(results[0], rel=1e-4)
    assert results[2] == pytest.approx(results[0], rel=1e-4)


def test_platos_three_stages_learn_a_small_task_to_the_end(training, tmp_path):
    rows = write(tmp_path / "rows.tsv", "src\ttgt\n" + "".join(f"{src}\t{tgt}\n" for src, tgt in ANSWERS.items()) * 4)
    shape = write_architecture(tmp_path / "model.json", hidden_size=32, **NO_DROPOUT)
    common = {"train_file": rows, "valid_file": rows, "batch_size": 24, "lr": 0.005, "max_grad_norm": 1}
    run("train", **training | common | {"config_path": shape, "max_steps": 80, "save_path": "first"}).ok()
    second = run(
        "train", model="Plato", init_params="first/latest", use_nsp=True, max_steps=150, save_path="plato", **common
    ).ok()
    assert "starting fresh: latent.embedding" in second.out
    run(
        "train", model="NSPModel", init_params="first/latest", use_mlm=False, max_steps=250, save_path="nsp", **common
    ).ok()

    assert metrics("first", "valid")[-1]["acc"] == 1
    assert metrics("nsp", "valid")[-1]["nsp_acc"] == 1
    assert metrics("plato", "valid")[-1]["nsp_acc"] > 0.9
    reranking = {"nsp_init_params": "nsp/latest", "ranking_score": "nsp_score", "topk": 1}
    run("infer", init_params="plato/latest", infer_file=rows, **reranking).ok()
    assert [row[0] for row in output_rows("output")] == list(ANSWERS.values()) * 4


def nsp_examples(training, content, tmp_path, **options):
    job = plan(
        "train", **training | {"model": "NSPModel", "train_file": write(tmp_path / "rows.tsv", content)} | options
    )
    task = build_task(job)
    return task, [example for batch in task.stream(job.data, shuffled=False) for example in batch]


@pytest.mark.parametrize(("mix", "classes"), [(False, [1, 0, 1]), (True, [1, 0, 0, 1, 0])])
def test_labelled_rows_get_negatives_only_on_request(mix, classes, training, tmp_path):
    content = "src\ttgt\tlabel\nA\tYes\t1\nB\tNo\t0\nC\tMaybe\t1\n"
    task, examples = nsp_examples(training, content, tmp_path, mix_negative_sample=mix)
    assert list(task.batch(examples, for_training=True).classes) == classes


def test_plain_rows_get_one_negative_each_with_the_same_context(training, tmp_path):
    _, examples = nsp_examples(training, (EXAMPLE / "valid.tsv").read_text(), tmp_path)
    right, wrong = ([example.record for example in examples[start::2]] for start in (0, 1))
    assert sorted(record.reply_ids for record in wrong) == sorted(record.reply_ids for record in right)
    for own, other in zip(right, wrong, strict=True):
        assert other.reply_ids != own.reply_ids
        assert other.with_reply(own.reply_ids) == own


def test_masking_has_its_rates(training, tmp_path):
    task, examples = nsp_examples(training, (EXAMPLE / "train.tsv").read_text(), tmp_path)
    batch = task.batch(examples, for_training=True)
    original = np.concatenate([example.record.token_ids for example in examples])
    fed = batch.sequences.token_ids[batch.label_places]
    assert not np.isin(batch.label_ids, [1, 2]).any()
    assert (np.delete(original, batch.label_places) == np.delete(batch.sequences.token_ids, batch.label_places)).all()
    assert len(fed) / (~np.isin(original, [1, 2])).sum() == pytest.approx(0.15, abs=0.005)
    assert (fed == 1000).mean() == pytest.approx(0.8, abs=0.01)
    assert (fed == batch.label_ids).mean() == pytest.approx(0.1, abs=0.01)
