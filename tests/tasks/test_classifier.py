"""Classifier: Knover's arithmetic, labels as people write them, and every job from training to the report."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

import knover
from knover.data.record import Record
from tests.models.plain_numpy import PlainNetwork, log_softmax
from tests.support import (
    EXAMPLE,
    NO_DROPOUT,
    ROOT,
    TINY,
    TOKENIZER,
    evaluation,
    metrics,
    output_rows,
    plan,
    run,
    run_conf,
    same_bits,
    weights,
    write,
    write_architecture,
)

INTENTS = ["book_table", "cancel_booking", "complaint", "menu_question", "opening_hours"]
TRAIN, TEST = EXAMPLE / "intents_train.csv", EXAMPLE / "intents_test.csv"
COLUMNS = {"field_names": "src=Text,label=INTENT"}


def column(path, name):
    with path.open(newline="") as file:
        return [row[name] for row in csv.DictReader(file)]


def labelled(*labels, path="labelled.tsv"):
    return write(Path(path), "src\tlabel\n" + "".join(f"row {n}\t{label}\n" for n, label in enumerate(labels)))


@pytest.fixture
def classifying(training):
    options = training | {"model": "Classifier", "max_steps": 1, "train_file": labelled("yes", "no")}
    del options["valid_file"]
    return options | {"do_eval": False}


@pytest.fixture(scope="module")
def intents(tmp_path_factory):
    """A tiny model that has learnt the example's training file by heart."""
    folder = tmp_path_factory.mktemp("intents")
    config = write_architecture(folder / "tiny.json", **NO_DROPOUT)
    files = {"config_path": config, "train_file": TRAIN, "valid_file": TRAIN, "save_path": folder}
    steps = {"in_tokens": False, "batch_size": 20, "max_steps": 60, "lr": 0.01, "eval_metric": "macro_f1"}
    run("train", model="Classifier", **TOKENIZER, **files, **COLUMNS, **steps).ok()
    return folder / "latest"


def plain_probabilities(network, record, classes):
    first = network.encode(record, len(record), len(record))[0]
    pooled = np.tanh(network.dense(first, "pooled_fc", TINY["hidden_size"]))
    return np.exp(log_softmax(network.dense(pooled, "cls_fc", classes)))


@pytest.fixture
def knover_folder(tmp_path):
    """A three-class model in Knover's format, with roles, and the plain network that made it."""
    network = PlainNetwork(TINY)
    plain_probabilities(network, Record([1], [0], [0], [1], 0), 3)
    files = {"init_params": network.save(tmp_path / "knover"), "config_path": write_architecture(tmp_path / "a.json")}
    return network, {"model": "Classifier", "task": "Classification", "use_role": True, **TOKENIZER, **files}


@pytest.mark.parametrize("position_style", ["continuous", "relative"])
def test_a_knover_checkpoint_reads_the_context_and_then_the_knowledge(knover_folder, position_style, backend):
    network, options = knover_folder
    rows = write(
        Path("rows.tsv"), "src\tknowledge\ttgt\nhello there my friend [SEP] hi [SEP] how are you\ttea\tunread\n"
    )
    options |= {"infer_file": rows, "max_knowledge_len": 40, "knowledge_position": "pre_src", "backend": backend}
    tokenizer = plan("infer", **options).tokenizer
    bos, eos = [tokenizer.bos_id], [tokenizer.eos_id]
    hi, how, tea = (tokenizer.encode(text) + eos for text in ("hi", "how are you", "tea"))
    context = bos + hi + how  # the first turn would fit only in the room that the knowledge leaves
    tokens = context + bos + tea
    positions = range(len(tokens)) if position_style == "continuous" else range(9 + len(tokens) - 1, 8, -1)
    roles = [0] * (1 + len(hi)) + [1] * len(how) + [0] * (1 + len(tea))
    record = Record(tokens, [0] * len(context) + [2] * (1 + len(tea)), list(positions), roles, 0)

    lengths = {"max_src_len": len(context) + 1, "max_tgt_len": 9, "position_style": position_style}
    run("infer", **options, **lengths, output_name="data_id,score,label,probabilities").ok()
    [(data_id, score, label, probabilities)] = output_rows("output")
    expected = plain_probabilities(network, record, 3)
    assert (data_id, int(label)) == ("0", expected.argmax())
    assert float(score) == pytest.approx(expected[1], abs=1e-5)
    assert json.loads(probabilities) == pytest.approx(dict(zip("012", expected, strict=True)), abs=1e-5)


def test_numerical_data_is_fed_as_it_stands_and_only_in_inference(knover_folder):
    network, options = knover_folder
    rows = write(Path("rows.txt"), "1 20 2 30 2;0 0 0 2 2;7 6 5 4 3;0 1 1 0 0\n")
    run("infer", **options, infer_file=rows, data_format="numerical", output_name="score").ok()
    record = Record([1, 20, 2, 30, 2], [0, 0, 0, 2, 2], [7, 6, 5, 4, 3], [0, 1, 1, 0, 0], 0)
    assert float(output_rows("output")[0][0]) == pytest.approx(plain_probabilities(network, record, 3)[1], abs=1e-5)
    run("evaluate", **options, eval_file=rows, data_format="numerical").refused("Numerical data has no labels")


def test_the_binary_metrics_are_of_the_whole_file_whatever_the_batch_size(classifying):
    truths = np.arange(40) % 3 == 0
    texts = column(TRAIN, "text")[:40]
    rows = write(
        Path("b.tsv"), "src\tlabel\n" + "".join(f"{a}\t{int(b)}\n" for a, b in zip(texts, truths, strict=True))
    )
    run("train", **classifying | {"train_file": rows, "max_steps": 12}).ok()
    run("infer", init_params="out/latest", infer_file=rows, output_name="score").ok()
    scores = np.array(output_rows("output"), float).ravel()
    predicted = scores > 0.5
    hits = (predicted & truths).sum()
    assert 0 < hits < predicted.sum() or 0 < hits < truths.sum()
    expected = {
        "cls_loss": -np.log(np.where(truths, scores, 1 - scores)).mean(),
        "cls_acc": (predicted == truths).mean(),
        "accuracy": (predicted == truths).mean(),
        "precision": hits / predicted.sum(),
        "recall": hits / truths.sum(),
        "f1": 2 * hits / (predicted.sum() + truths.sum()),
    }
    f1_of_class_0 = 2 * (~predicted & ~truths).sum() / ((~predicted).sum() + (~truths).sum())
    expected["macro_f1"] = (expected["f1"] + f1_of_class_0) / 2
    for batch_size in (3, 40):
        run("evaluate", init_params="out/latest", eval_file=rows, in_tokens=False, batch_size=batch_size).ok()
        assert {name: evaluation("output")[name] for name in expected} == pytest.approx(expected, abs=1e-5)
        assert evaluation("output")["baselines"]["majority_label"]["accuracy"]["value"] == pytest.approx(26 / 40)


@pytest.mark.parametrize(
    ("labels", "given", "num_classes", "label_names", "indices"),
    [
        (["yes", "no", " yes "], {}, 2, "no,yes", [1, 0, 1]),
        (["2", "0", "1.0"], {}, 3, "", [2, 0, 1]),
        (["1", "1"], {}, 2, "", [1, 1]),
        (["5", "1", "3"], {}, 6, "", [5, 1, 3]),
        (["404", "200"], {}, 2, "200,404", [1, 0]),
        (["1", "-1"], {}, 2, "-1,1", [1, 0]),
        (["food, drink", "退款"], {}, 2, "food, drink\n退款", [0, 1]),
        (["0", "6"], {"num_classes": 9}, 9, "", [0, 6]),
        (["bad", "2"], {"label_names": "good, bad, so so"}, 3, "good, bad, so so", [1, 2]),
    ],
)
def test_the_classes_come_from_the_training_file(classifying, labels, given, num_classes, label_names, indices):
    found = plan("train", **classifying | given | {"train_file": labelled(*labels)})
    assert (found.options["num_classes"], found.options["label_names"]) == (num_classes, label_names)
    assert [example.label for example in found.data] == indices


@pytest.mark.parametrize(
    ("labels", "given", "words"),
    [
        (["0", "2"], {"num_classes": 2}, ["labelled.tsv, line 3", "from 0 to 1", "num_classes"]),
        (["yes", "", "no"], {}, ["labelled.tsv, line 3", "the label is empty"]),
        (["yes", "yes"], {}, ["Every row of train_file has the label 'yes'"]),
        (["a", "b", "c"], {"num_classes": 2}, ["num_classes is 2, but the data has 3 labels"]),
        (["good", "baad"], {"label_names": "good,bad"}, ["line 3", "Did you mean bad?"]),
        (["a", "b"], {"label_names": "a,b,a"}, ["each once"]),
        (["a", "b", "c"], {"eval_metric": "f1"}, ["no metric 'f1'", "macro_f1"]),
        ([f"id{n}" for n in range(10_001)], {}, ["more than 10,000 different labels", "field_names"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_wrong_labels_are_refused(classifying, labels, given, words):
    run("train", **classifying | given | {"train_file": labelled(*labels)}).refused(*words)


def test_likely_mistakes_are_warned_of(classifying):
    labels = ["Refund", "refund", *(f"order {n}" for n in range(20))]
    err = run("train", **classifying | {"train_file": labelled(*labels)}).ok().err
    assert "Refund and refund" in err
    assert "22 different labels in 22 rows" in err


def test_the_json_sets_num_classes_over_the_flag(classifying):
    write_architecture(classifying["config_path"], num_classes=4)
    run("train", **classifying | {"train_file": labelled(0, 1), "num_classes": 3}).ok()
    assert weights("out/latest")["cls_head.weight"].shape == (16, 4)


def test_the_names_are_kept_and_inference_needs_no_labels(intents):
    assert metrics(intents.parent, "valid")[-1]["macro_f1"] == 1
    texts = write(Path("texts.tsv"), "\n".join(["src", *column(TRAIN, "text")]))
    run("infer", init_params=intents, infer_file=texts).ok()
    assert [label for (label,) in output_rows("output")] == column(TRAIN, "intent")
    shuffled = ",".join(reversed(INTENTS))
    run("infer", init_params=intents, infer_file=texts, label_names=shuffled).refused("Unset label_names")
    run("infer", init_params=intents, infer_file=texts, label_names="a,b").refused("has 5 classes, not 2")


def test_python_classifies_as_the_inference_job_does(intents):
    run("infer", init_params=intents, infer_file=TEST, **COLUMNS, output_name="label,probabilities").ok()
    model = knover.load(intents)
    for text, (label, probabilities) in zip(column(TEST, "text"), output_rows("output"), strict=True):
        prediction = model.classify(text)
        assert prediction.label == label == next(iter(prediction.probabilities))
        assert prediction.probabilities == pytest.approx(json.loads(probabilities), abs=1e-5)
    with pytest.raises(knover.UserError, match="classify"):
        model.reply("Hi!")
    with pytest.raises(knover.UserError, match="classify"):
        model.score("Hi!", "Hello.")


def test_a_generator_does_not_classify(trained):
    with pytest.raises(knover.UserError, match="model=Classifier"):
        knover.load(trained["UnifiedTransformer"]).classify("Hi!")


def test_evaluation_and_the_report_show_confusions_and_leaked_rows(intents):
    first, second = column(TRAIN, "text")[:2]  # learnt as book_table and cancel_booking
    lines = [f"{first}\tcomplaint", f"{second}\tcancel_booking", f"{first.replace('?', '??')}\tcomplaint"]
    rows = write(Path("rows.tsv"), "\n".join(["text\tintent", *lines, "<b>Something new</b>\tmenu_question"]))
    out = run("evaluate", init_params=intents, eval_file=rows, overlap_with=TRAIN, **COLUMNS).ok().out
    found = evaluation("output")
    confusion = {"true_label": "complaint", "predicted_label": "book_table", "rows": 2, "share": 1.0, "example": first}
    assert found["confusions"][0] == confusion
    assert found["intervals"]["accuracy"][0] < found["accuracy"] < found["intervals"]["accuracy"][1]
    assert found["intervals"]["macro_f1"][0] < found["macro_f1"] < found["intervals"]["macro_f1"][1]
    assert found["leakage"]["rows_without_overlap"] == 1
    run("report", runs="output").ok()
    page = Path("report.html").read_text()
    for text in ("Which labels does it confuse?", "majority label", "macro_f1", "book_table"):
        assert text in out
        assert text in page
    assert "<b>Something" not in page


def test_training_on_keeps_the_classes_unless_the_file_has_new_ones(intents):
    on = {"init_params": intents, "max_steps": 1, "do_eval": False, "lr": 1e-9}
    run("train", **on, train_file=labelled("complaint", "book_table"), save_path="same").ok()
    assert weights("same/latest")["cls_head.weight"] == pytest.approx(weights(intents)["cls_head.weight"], abs=1e-6)
    assert "labels that" in run("train", **on, train_file=labelled("complaint", "praise"), save_path="new").ok().err
    assert set(knover.load("new/latest").classify("Hi!").probabilities) == {"complaint", "praise"}


def test_the_pooler_of_a_reranker_carries_over(trained):
    rows = labelled("a", "b", "c")
    start = trained["NSPModel"]
    run("train", task="Classification", init_params=start, train_file=rows, do_eval=False, max_steps=1, lr=1e-9).ok()
    before, after = weights(start), weights("output/latest")
    assert after["nsp_head.pooler.weight"] == pytest.approx(before["nsp_head.pooler.weight"], abs=1e-6)
    assert {name.partition(".")[0] for name in after} == {"transformer", "nsp_head", "cls_head"}
    assert "nsp_head.classifier.weight" not in after


def test_a_resumed_run_ends_as_an_unbroken_one(classifying):
    options = classifying | COLUMNS | {"train_file": TRAIN}
    run("train", **options | {"max_steps": 4, "save_path": "whole"}).ok()
    run("train", **options | {"max_steps": 2}).ok()
    run("train", **options | {"max_steps": 4, "init_checkpoint": "out/latest"}).ok()
    assert same_bits("whole/latest", "out/latest")


@pytest.mark.parametrize(
    ("family", "lora_rank"), [("bert", 0), ("cross-encoder", 2), ("roberta", 2), ("distilbert", 0)]
)
def test_the_shipped_confs_from_each_kind_of_encoder(family, lora_rank, tmp_path):
    oracle = pytest.importorskip("tests.pretrained.oracle")
    confs, base = ROOT / "package" / "classifier", oracle.save_tiny(tmp_path / "base", family)
    run_conf(confs / "train.conf", init_params=base, lora_rank=lora_rank, num_epochs=1).ok()
    for name in ("evaluate", "infer"):
        assert "warning" not in run_conf(confs / f"{name}.conf").ok().err
    predicted = [label for label, _ in output_rows("output/classifier/inference")]
    accuracy = np.mean(np.array(predicted) == column(TEST, "intent"))
    assert evaluation("output/classifier/evaluation")["accuracy"] == pytest.approx(accuracy)
    assert evaluation("output/classifier/evaluation")["loss"] == pytest.approx(
        metrics("output/classifier", "valid")[-1]["loss"], abs=1e-4
    )
