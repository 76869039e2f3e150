"""The confs of package/kag and package/diamante, through job.sh."""

import numpy as np
import pytest

from tests.support import EXAMPLE, ROOT, evaluation, job_sh, metrics, output_rows, run_conf, write

KAG, DIAMANTE = ROOT / "package" / "kag", ROOT / "package" / "diamante"


def cells(name):
    return [line.split("\t") for line in (EXAMPLE / name).read_text().splitlines()[1:]]


def test_no_conf_is_left_out():
    common = {"train", "evaluate", "infer", "score"}
    assert {path.stem for path in KAG.glob("*.conf")} == common | {"generator", "infer_selection"}
    assert {path.stem for path in DIAMANTE.glob("*.conf")} == common | {"interact"}


@pytest.mark.slow
def test_joint_training_learns_to_select_and_every_mode_runs(tmp_path):
    run_conf(KAG / "generator.conf").ok()
    # The right fact is each row's first. Here it is the last, so its place cannot be what is learnt.
    lines = [
        f"{src}\t{' [SEP] '.join(facts.split(' [SEP] ')[::-1])}\t{tgt}\n" for src, facts, tgt in cells("kag_train.tsv")
    ]
    rows = write(tmp_path / "train.tsv", "src\tknowledge\ttgt\n" + "".join(lines))
    run_conf(KAG / "train.conf", lr=0, max_steps=1, save_path="untrained").ok()
    assert metrics("untrained", "valid")[-1]["select_acc"] < 0.5
    assert "warning" not in run_conf(KAG / "train.conf", train_file=rows).ok().err
    run_conf(KAG / "evaluate.conf", do_kag_training=True, eval_file=EXAMPLE / "kag_valid.tsv").ok()
    assert evaluation("output/kag/evaluation")["select_acc"] > 0.9

    assert "warning" not in job_sh(KAG / "infer_selection.conf", src_save_name="my questions").ok().err
    queries, facts = (np.load(f"output/kag/selection/{name}.npy") for name in ("my questions", "doc_emb"))
    chosen = [cells("kag_facts.tsv")[index][0] for index in (queries @ facts.T).argmax(axis=1)]
    test = cells("kag_test.tsv")
    assert np.mean([fact.split()[1] == row[1].split()[1] for fact, row in zip(chosen, test, strict=True)]) > 0.9

    for name in ("evaluate", "infer", "score"):
        assert "warning" not in run_conf(KAG / f"{name}.conf").ok().err
    assert evaluation("output/kag/evaluation")["ppl"] < 1.5
    assert output_rows("output/kag/inference") == [row[2:] for row in test]
    assert [row[2] for row in output_rows("output/kag/scores")] == [row[2] for row in test]


def test_the_selection_script_of_knovers_project_is_ours(tmp_path):
    conf = write(tmp_path / "a.conf", "job_script=./projects/PLATO-KAG/wow/infer_selection.sh\nsrc_infer_file=a.tsv\n")
    job_sh(conf).refused("is Knover's", "needs src_infer_file and knowledge_infer_file")
    job_sh(conf, knowledge_infer_file="b.tsv", src_save_name="doc_emb").refused("are the same")


def test_diamantes_confs(trained):
    run_conf(DIAMANTE / "train.conf", init_params=trained["UnifiedTransformer"], max_steps=20, lr=0.01).ok()
    run_conf(DIAMANTE / "evaluate.conf").ok()
    assert evaluation("output/diamante/evaluation")["ranking_loss"] == pytest.approx(
        metrics("output/diamante/model", "valid")[-1]["ranking_loss"], rel=1e-4
    )
    short = {"max_dec_len": 3, "num_samples": 2}
    run_conf(DIAMANTE / "infer.conf", **short).ok()
    run_conf(DIAMANTE / "score.conf").ok()
    assert len(output_rows("output/diamante/inference")) == 70
    assert all(0 < float(score) < 1 for score, _ in output_rows("output/diamante/scores"))
    assert "[Bot]: " in run_conf(DIAMANTE / "interact.conf", stdin="Hi!\n", **short).ok().out
