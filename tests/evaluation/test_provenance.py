"""What compare and the report say about the runs themselves."""

from pathlib import Path

from tests.support import run, write


def test_differing_settings_replaced_weights_and_missing_parts_are_named(training):
    run("train", **training).ok()
    evaluating = {"init_params": "out/latest", "eval_file": training["valid_file"]}
    run("evaluate", **evaluating, save_path="short", max_src_len=16).ok()
    run("evaluate", **evaluating, save_path="long").ok()
    outcome = run("compare", runs="short,long").ok()
    [settings] = [part for part in outcome.out.split("\n\n") if "How do the evaluations differ?" in part]
    differing = [line.split() for line in settings.splitlines() if line.startswith("  ")]
    assert differing == [["setting", "short", "long"], ["max_src_len", "16", "128"]]
    assert "was evaluated on only" in outcome.err
    assert "replaced" not in outcome.err

    run("train", **training | {"max_steps": 7}, resume_training=True).ok()
    assert "long is an evaluation of weights that have since been replaced" in run("compare", runs="short,long").err
    run("report", runs="out,short,long").ok()
    page = Path("report.html").read_text()
    for words in ("out has no evaluation", "no training curves for short, long", "since been replaced", "max_src_len"):
        assert words in page


def test_on_a_phone_a_verdict_stays_by_its_metric_and_a_reply_by_its_context(tmp_path, page):
    lines = "".join(f"question {n}\tthe answer is {n}\tfact {n}\n" for n in range(40))
    rows = write(Path("rows.tsv"), "src\ttgt\tknowledge\n" + lines)
    for name, reply in (("old", "no"), ("new", "the answer is")):
        run("score_replies", eval_file=rows, replies_file=write(Path("r.txt"), f"{reply}\n" * 40), save_path=name).ok()
    run("report", runs="old,new").ok()
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto((tmp_path / "report.html").as_uri())
    assert "Is new better than old? It is clearly better in " in page.locator("#summary").inner_text()
    assert page.locator("dt").all_text_contents()[:3] == ["bleu", "chrf", "f1"]
    assert page.locator(".knowledge").first.inner_text() == "fact 0"
    for cell in (page.get_by_role("cell", name="better", exact=True).first, page.locator("td[data-name=new]").first):
        box = cell.bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= 390
