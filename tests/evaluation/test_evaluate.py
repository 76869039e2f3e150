"""The evaluation job and its tools, on real checkpoints."""

import json
import math
import shutil
from pathlib import Path

import pytest

from knover.commands.corpus import turns_of
from knover.data.batching import sample
from knover.data.formats.base import Reading
from knover.data.rows import RowReader
from knover.evaluation.leakage import mark_overlaps, overlap_counts
from knover.evaluation.rows import RowMaker, number_dialogues, read_rows
from tests.support import (
    CORPORA,
    EXAMPLE,
    evaluation,
    job_sh,
    needs_corpora,
    output_rows,
    run,
    write,
    write_conf,
    write_rows,
)

DECODING = {"num_samples": 3, "max_dec_len": 8}


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "test.tsv", 21, "test.tsv")


def rows_of(folder):
    return read_rows(Path(folder) / "evaluation_rows.jsonl")


def scores(model, path):
    run("infer", init_params=model, infer_file=path, do_generation=False, save_path="scores").ok()
    return [float(row[0]) for row in output_rows("scores")]


def test_bits_per_byte_is_the_scored_loss_over_the_bytes(trained, data, backend):
    model = trained["UnifiedTransformer"]
    run("evaluate", init_params=model, eval_file=data, backend=backend).ok()
    size = sum(len(line.split("\t")[1].encode()) for line in data.read_text().splitlines()[1:])
    found = evaluation("output")
    assert found["bits_per_byte"] == pytest.approx(sum(scores(model, data)) / math.log(2) / size, rel=1e-5)
    assert found["intervals"]["bits_per_byte"][0] < found["bits_per_byte"] < found["intervals"]["bits_per_byte"][1]
    openings = [line for line in data.read_text().splitlines()[1:] if "[SEP]" not in line]
    assert (found["dialogues_num"], found.get("notes")) == (len(openings), None)


def test_what_weakens_it_is_said(trained):
    data = write(Path("a.tsv"), "src\ttgt\nHi.\tCafé 你好\nHello.\t" + "the " * 50 + "\n")
    out = run("evaluate", init_params=trained["Plato"], eval_file=data, max_tgt_len=20).ok().out
    assert [row.bytes for row in rows_of("output")] == [12, len("the " * 19) - 1]
    lossy, cut, latent = evaluation("output")["notes"]
    assert "changed 1 of the 2" in lossy and "max_tgt_len" in cut and "Plato" in latent and latent in out


def test_platos_marginal_is_a_mean_of_probabilities(trained):
    """With one token in the reply, the probabilities of all possible replies add up to 1."""
    data = write(Path("a.txt"), "".join(f"1 50 2 1 {token};0 0 0 1 1;0 1 2 3 4\n" for token in range(2, 1001)))
    options = {"data_format": "numerical", "marginal_likelihood": True, "batch_size": 500}
    run("evaluate", init_params=trained["Plato"], eval_file=data, **options).ok()
    assert 0.98 < sum(math.exp(-row.marginal_nats) for row in rows_of("output")) <= 1


@pytest.mark.parametrize("model", ["UnifiedTransformer", "Plato"])
def test_evaluation_writes_the_replies_of_inference_and_a_file_of_them_scores_the_same(trained, data, model):
    options = {"init_params": trained[model], "nsp_init_params": trained["NSPModel"], "ranking_score": "nsp_score"}
    run("evaluate", **options, **DECODING, eval_file=data, generation_metrics=True, save_path="live").ok()
    fields = "data_id,response,candidates"
    run("infer", **options, **DECODING, infer_file=data, output_name=fields).ok()
    assert [row.response for row in rows_of("live")] == [row[1] for row in output_rows("output")]
    assert {"decode_score", "nsp_score", "consensus_score"} <= set(json.loads(output_rows("output")[0][2])[0])
    run("score_replies", eval_file=data, replies_file="output/inference_output.txt", output_name=fields).ok()
    live, saved = evaluation("live"), evaluation("output")
    for name in ("bleu", "chrf", "f1", "unfinished_rate", "baselines", "selection", "signatures"):
        assert live[name] == saved[name]
    assert set(live["baselines"]) == {"generic_reply", "random_reference", "references"}
    assert live["selection"]["nsp_score"]["f1"]["after"] == live["f1"] <= live["selection"]["oracle"]["f1"]["after"]


def test_consensus_as_a_ranking_score_is_the_choice_that_is_worked_out_afterwards(trained, data):
    options = {"init_params": trained["UnifiedTransformer"], "ranking_score": "consensus_score", "num_samples": 5}
    run("evaluate", **options, eval_file=data, generation_metrics=True).ok()
    found = evaluation("output")
    assert found["selection"]["consensus_score"]["f1"]["after"] == pytest.approx(found["f1"])
    run("infer", **options, infer_file=data).ok()
    assert [[row.response] for row in rows_of("output")] == output_rows("output")


def test_an_altered_context_scores_as_the_same_row_in_a_file_would(trained):
    model, header = trained["UnifiedTransformer"], "src\tknowledge\ttgt\n"
    data = write(Path("a.tsv"), f"{header}Hi. [SEP] Tea?\tI like tea.\tYes.\nGo.\tI run.\tNo.\n")
    run("evaluate", init_params=model, eval_file=data, max_knowledge_len=16, context_ablation=True).ok()
    first, second = rows_of("output")
    by_hand = write(Path("b.tsv"), f"{header}Tea?\tI like tea.\tYes.\nGo.\tI like tea.\tYes.\n")
    run("infer", init_params=model, infer_file=by_hand, max_knowledge_len=16, do_generation=False).ok()
    expected = [float(row[0]) for row in output_rows("output")]
    expected += scores(model, write(Path("c.tsv"), "src\ttgt\nHi. [SEP] Tea?\tYes.\n"))
    found = [first.altered_nats[kind] for kind in ("last_turn_only", "swapped", "no_knowledge")]
    assert found == pytest.approx(expected, rel=1e-5)
    assert set(second.altered_nats) == {"no_history", "swapped", "no_knowledge"}
    change = evaluation("output")["context_use"]["last_turn_only"]["difference"]["value"]
    assert change == pytest.approx((expected[0] - first.nats) / math.log(2) / 4, abs=1e-4)


def test_a_reranker_meets_nine_distractors_that_depend_on_the_seed_alone(trained, data):
    for name, options in {"a": {}, "b": {"batch_size": 3, "probe_rows": 7}, "c": {"random_seed": 2}}.items():
        run("evaluate", init_params=trained["NSPModel"], eval_file=data, save_path=name, **options).ok()
    first, sampled, reseeded = (rows_of(name)[sample(range(21), 7)[1]].distractor_scores for name in "abc")
    assert len(first) == 9 and first == pytest.approx(sampled, abs=1e-5) and first != reseeded
    assert evaluation("b")["rows_measured"] == {"ranking": 7}
    assert {"accuracy", "auc", "r10_at_1", "mrr"} <= set(evaluation("a"))
    run("infer", init_params=trained["NSPModel"], infer_file=data).ok()
    expected = [float(row[0]) for row in output_rows("output")]
    assert [row.pair_score for row in rows_of("a")] == pytest.approx(expected, abs=1e-5)


def test_too_few_replies_to_rank(trained):
    run("evaluate", init_params=trained["NSPModel"], eval_file=write_rows(Path("a.tsv"), 4)).ok()
    assert "r10_at_1" not in evaluation("output") and "need 10" in evaluation("output")["notes"][0]


def test_a_sample_of_the_rows_keeps_their_dialogues(trained, data):
    for name, most in (("all", 0), ("some", 7)):
        run("evaluate", init_params=trained["Plato"], eval_file=data, max_eval_rows=most, save_path=name).ok()
    assert evaluation("some")["examples_num"] == 7
    assert [row.data_id for row in rows_of("some")] == sample(range(21), 7)
    for sampled in rows_of("some"):
        row = rows_of("all")[sampled.data_id]
        assert (sampled.dialogue, sampled.nats) == (row.dialogue, pytest.approx(row.nats))


@pytest.mark.parametrize("most", [20, 50, 100])
def test_a_sample_does_not_fall_in_step_with_alternating_labels(most):
    chosen = sample(range(200), most)
    assert len(set(chosen)) == most
    assert 0.25 < sum(index % 2 for index in chosen) / most < 0.75
    assert set(sample(range(200), 10)) < set(chosen)


def test_a_system_turn_is_knowledge_and_not_history(trained):
    turns = [("system", "I like tea."), ("user", "Tea?"), ("assistant", "Yes."), ("user", "Now?"), ("assistant", "No.")]
    data = write(Path("a.jsonl"), json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}))
    run("evaluate", init_params=trained["UnifiedTransformer"], eval_file=data, context_ablation=True).ok()
    first, second = rows_of("output")
    assert first.knowledge == ["I like tea."]
    assert "last_turn_only" not in first.altered_nats
    same = write(Path("b.tsv"), "src\ttgt\nI like tea. [SEP] Now?\tNo.\nTea? [SEP] Yes. [SEP] Now?\tNo.\n")
    found = [second.altered_nats[kind] for kind in ("last_turn_only", "no_knowledge")]
    assert found == pytest.approx(scores(trained["UnifiedTransformer"], same), rel=1e-4)


def test_a_comparison_says_how_many_rows_both_answered(trained, data):
    for rows in (5, 9):
        options = {"generation_metrics": True, "max_dec_len": 3, "probe_rows": rows, "save_path": f"of_{rows}"}
        run("evaluate", init_params=trained["UnifiedTransformer"], eval_file=data, **options).ok()
    assert "21 rows in common. Both measured generation on 5 of them." in run("compare", runs="of_5,of_9").ok().out


def test_two_ranks_find_what_one_does(trained, data, tmp_path):
    options = {"init_params": trained["UnifiedTransformer"], "eval_file": data, "in_tokens": False, "batch_size": 4}
    options |= {"generation_metrics": True, "context_ablation": True, **DECODING}
    run("evaluate", **options, save_path="one").ok()
    job_sh(write_conf(tmp_path / "a.conf", "evaluate", **options), nproc_per_node=2, save_path="two").ok()
    assert evaluation("one") == evaluation("two")


def test_without_overlap_one_line_takes_the_place_of_the_leakage_table():
    options = {"eval_file": write(Path("test.txt"), "Tea? __eou__ Yes. __eou__\n")}
    options |= {"replies_file": write(Path("replies.txt"), "No.\n")}
    out = run("score_replies", **options, overlap_with=write(Path("train.txt"), "Hi. __eou__ Hey. __eou__\n")).ok().out
    assert "None of these dialogues overlaps" in out and "leakage?" not in out
    out = run("score_replies", **options, overlap_with="test.txt").ok().out
    assert "None of these dialogues overlaps" not in out and "an exchange from 1 of 1 dialogue," in out


def test_leakage():
    write(Path("train.txt"), "Hello there. __eou__ How are you? __eou__ Fine. __eou__\n")
    test = "HELLO there __eou__ how are you __eou__ Bad. __eou__\nTea? __eou__ Fine! __eou__\n"
    replies = write(Path("replies.txt"), "\ufefffine\r\nSomething new\r\n\r\n\r\n")
    run("score_replies", eval_file=write(Path("test.txt"), test), replies_file=replies, overlap_with="train.txt").ok()
    leakage = evaluation("output")["leakage"]
    assert {name: count for name, count in leakage.items() if isinstance(count, int)} == {
        "overlapping_dialogues": 1,
        "repeated_dialogues": 0,
        "repeated_rows": 1,
        "repeated_last_exchanges": 1,
        "dialogues_without_overlap": 1,
        "rows_without_overlap": 1,
        "copied_replies": 1,
    }
    assert (leakage["without_overlap"]["length"]["value"], leakage["only_overlap"]["length"]["value"]) == (0, 1.5)
    assert evaluation("output")["baselines"]["references"]["copied_rate"]["value"] == pytest.approx(2 / 3)


@needs_corpora
@pytest.mark.parametrize(
    ("corpus", "split", "expected"),
    [
        ("dailydialog", "test", (1000, 149, 18.5, 24.1, 704, 4572)),
        ("dailydialog", "valid", (1000, 122, 16.5, 20.6, 758, 5115)),
        ("kdconv", "valid", (90, 0, 0, 0.6)),
        ("synthetic_persona_chat", "test", (150, 0, 2.4, 9.7)),
    ],
)
def test_the_known_overlap_of_real_corpora(corpus, split, expected):
    rows = list(RowReader([CORPORA / corpus / f"{split}.tsv.gz"], Reading()).read(RowMaker().make))
    number_dialogues(rows, range(len(rows)))
    mark_overlaps(rows, turns_of(RowReader([CORPORA / corpus / "train.tsv.gz"], Reading())))
    _, whole, repeated, last, *clean = overlap_counts(rows).values()
    shares = (round(100 * count / len(rows), 1) for count in (repeated, last))
    assert (len({row.dialogue for row in rows}), whole, *shares, *clean)[: len(expected)] == expected


@pytest.mark.parametrize(
    ("text", "fields", "words"),
    [
        ("one\n", "response", ["1 line,", "21 rows"]),
        ("a\t-1.0\n" * 21, "response", ["line 1", "output_name"]),
        ("1\ta\n" * 21, "data_id,response", ["line 1", "data_id 0"]),
        ("[]\n" * 21, "candidates", ["line 1", "candidates"]),
        ("a\n" * 21, "score", ["output_name"]),
    ],
)
def test_a_wrong_file_of_replies(data, text, fields, words):
    run("score_replies", eval_file=data, replies_file=write(Path("r.txt"), text), output_name=fields).refused(*words)


def test_compare(data, tmp_path):
    references = [line.split("\t")[1] for line in data.read_text().splitlines()[1:]]
    for name, replies in {"dull": ["I see."] * 21, "right": references}.items():
        run("score_replies", eval_file=data, replies_file=write(Path("r.txt"), "\n".join(replies)), save_path=name).ok()
    conf = write_conf(tmp_path / "c.conf", "compare", folder="local", runs="dull,new:right")
    line = next(line for line in job_sh(conf).ok().out.splitlines() if line.split()[:1] == ["bleu"])
    assert "100.0" in line and line.endswith("better")
    assert "worse" in run("compare", runs="right,dull").ok().out
    run("compare", runs="dull").refused("at least two")
    run("compare", runs="dull,nowhere").refused("nowhere")
    other = {"eval_file": EXAMPLE / "valid.tsv", "replies_file": write(Path("r.txt"), "a\n" * 70)}
    run("score_replies", **other, save_path="other").ok()
    run("compare", runs="dull,other").refused("one file")
    path = Path("right/evaluation_rows.jsonl")
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    run("compare", runs="dull,right").refused(path, "not whole")


def test_format_1_keeps_opening(tmp_path):
    for name in "ab":
        shutil.copytree(Path(__file__).parent / "format_1", tmp_path / name)
    row = rows_of("a")[0]
    assert (row.reference, row.nats, row.response, row.overlaps["dialogue"]) == ("Hello.", 4.0, "Hello there.", True)
    assert "no clear difference" in run("compare", runs="a,b").ok().out
    run("report", runs="a").ok()
    assert "What does ranking buy?" in Path("report.html").read_text()


def test_a_model_is_no_better_for_cutting_its_replies(trained, data):
    for name, most in (("whole", 128), ("cut", 14)):
        run(
            "evaluate", init_params=trained["UnifiedTransformer"], eval_file=data, max_tgt_len=most, save_path=name
        ).ok()
    out = run("compare", runs="whole,cut").ok().out
    before, after = next(line.split()[1:3] for line in out.splitlines() if "bits_per_byte" in line)
    assert before == after and "cut differently" in out
