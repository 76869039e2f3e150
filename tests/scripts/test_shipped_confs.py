"""Every shipped conf through job.sh, shortened by overrides."""

import json
import shlex

from tests.support import ROOT, evaluation, job_sh, output_rows, shell, write_architecture

PACKAGE = ROOT / "package"
SHORT = {"max_steps": 3, "warmup_steps": 1, "max_dec_len": 4, "num_turn": 1}
QUICKSTART = ("train", "nsp_train", "infer", "self_chat", "interact")
OTHER_DEMOS = (
    "plato_train",
    "evaluate",
    "plato_evaluate",
    "nsp_evaluate",
    "plato_infer",
    "nsp_infer",
    "score",
    "plato_interact",
    "plato_self_chat",
)
LARGE = ("24L_train", "24L_evaluate", "24L_infer", "24L_interact", "self_chat")


def test_no_conf_is_left_out():
    assert {path.stem for path in PACKAGE.glob("demo/*.conf")} == {"quickstart", *QUICKSTART, *OTHER_DEMOS}
    assert {path.stem for path in PACKAGE.glob("dialog_en/*.conf")} == set(LARGE)


def test_the_demos(tmp_path):
    out = job_sh(PACKAGE / "demo" / "quickstart.conf", save_path="my demo", **SHORT).ok().out
    assert '"Hi!"' in out
    assert "[Bot]: " in shell(*shlex.split(out.splitlines()[-1]), stdin="Hi!\n").ok().out
    for name in OTHER_DEMOS:
        outcome = job_sh(PACKAGE / "demo" / f"{name}.conf", stdin="Hi!\n", demo_dir="my demo", **SHORT).ok()
        assert "warning" not in outcome.err
    demo = tmp_path / "my demo"
    assert {len(output_rows(demo / name)) for name in ("inference", "plato_inference", "nsp_inference", "scores")} == {
        70
    }
    assert "bow_loss" in evaluation(demo / "plato_evaluation")


def test_the_24_layer_confs_in_a_row_on_a_small_model(tmp_path):
    keys = json.loads((PACKAGE / "dialog_en" / "24L.json").read_text()) | {"hidden_size": 16, "num_hidden_layers": 1}
    small = write_architecture(tmp_path / "small.json", **keys)
    outcomes = [
        job_sh(PACKAGE / "dialog_en" / f"{name}.conf", stdin="Hi!\n", config_path=small, max_dec_len=3).ok()
        for name in LARGE
    ]
    assert evaluation("output")["examples_num"] == len(output_rows("output")) == 70
    assert "[Bot]: " in outcomes[3].out
    assert len(json.loads(outcomes[4].out)) == 2
