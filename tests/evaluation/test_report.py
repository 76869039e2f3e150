import json
from pathlib import Path

from knover.evaluation.runs import open_runs
from tests.support import job_sh, run, write, write_conf

HOSTILE = (
    """<img src=x onerror="document.title='hacked'"></td><script>document.title='hacked'</script> &amp; {{ 7*7 }}"""
)


def test_the_report_in_a_browser(training, tmp_path, page):
    data = write(Path("test.tsv"), f"src\ttgt\n{HOSTILE}\t{HOSTILE}\nTea?\tYes.\n")
    run("train", **training, validation_steps=3).ok()
    options = {"generation_metrics": True, "context_ablation": True, "num_samples": 2, "max_dec_len": 4}
    options |= {"eval_file": data, "overlap_with": data}
    run("evaluate", init_params="out/best", **options, save_path="out/evaluation").ok()
    run("score_replies", eval_file=data, replies_file=write(Path("r.txt"), f"{HOSTILE}\nNo.\n"), save_path="<b>").ok()
    write(Path("out/self_chat.json"), json.dumps([["Hi!", HOSTILE]]))
    job_sh(write_conf(tmp_path / "r.conf", "report", folder="local", runs="out,<b>")).ok()

    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    assert len(requested) == 1
    assert page.title() == "out, <b>: knover report"
    assert page.locator("img, script").count() == 0
    assert page.locator(".text").all_text_contents().count(HOSTILE) == 4
    assert page.locator("h3").all_text_contents() == [
        "Is <b> better than out?",
        "Would a trivial reply do as well?",
        "Is the score leakage?",
        "Does it use its context?",
        "What does ranking buy?",
        "Would a trivial reply do as well?",
    ]
    curves = page.locator("svg[aria-label^=lm_loss] polyline")
    assert [len(curve.get_attribute("points").split()) for curve in curves.all()] == [6, 2]
    assert curves.first.bounding_box()["width"] > 200
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_run_that_is_still_training(tmp_path):
    write(Path("a/metrics.jsonl"), '{"step": 1, "split": "train", "lm_loss": 2.0, "lr": null}\n{"step": 2, "spl')
    run("report", runs="a").ok()
    assert "<circle" in Path("report.html").read_text()
    run("report", runs=".").refused("metrics.jsonl")


def test_an_evaluation_gets_the_curves_of_its_own_model_only(training, trained):
    run("train", **training | {"save_path": "my run"}).ok()
    for name, model in {"own": "my run/latest", "other": trained["Plato"]}.items():
        run("evaluate", init_params=model, eval_file="valid.tsv", save_path=f"my run/{name}").ok()
    Path("my run").rename("moved")
    assert [bool(found.curves) for found in open_runs("moved/own,moved/other")] == [True, False]
