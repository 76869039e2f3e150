import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import knover
from tests.support import ROOT, job_sh, losses, metrics, output_rows, run, shell, write, write_conf

PAGE = (ROOT / "docs" / "python.md").read_text()
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture(scope="module")
def bot(trained):
    return knover.load(trained["UnifiedTransformer"], min_dec_len=6)


def test_the_public_names_and_an_import_that_loads_nothing():
    assert knover.__all__ == ["Candidate", "Chatbot", "Prediction", "UserError", "load", "run"]
    assert all(getattr(knover, name).__doc__ for name in knover.__all__)
    methods = [name for name in dir(knover.Chatbot) if name[0] != "_"]
    assert methods == [
        "candidates",
        "classify",
        "embed",
        "reply",
        "reply_batch",
        "respond",
        "respond_batch",
        "score",
        "stream",
    ]
    code = "import sys; before = set(sys.modules); import knover; print(*set(sys.modules) - before)"
    assert set(shell(sys.executable, "-c", code, cwd=ROOT).ok().out.split()) <= {
        "knover",
        "importlib",
        "warnings",
        "importlib._bootstrap",
        "importlib._bootstrap_external",
    }


def test_loading_leaves_the_program_as_it_was(trained):
    code = f"""
import logging, os, threading, knover
del os.environ["OMP_NUM_THREADS"]
thread = threading.Thread(target=lambda: print(type(knover.load({str(trained["Plato"])!r}, latent_id=0).reply("Hi!"))))
thread.start(), thread.join()
print(os.environ.get("OMP_NUM_THREADS"), logging.getLogger().level, logging.getLogger().handlers)"""
    assert shell(sys.executable, "-c", code, PYTHONPATH=str(ROOT)).ok()[1:] == ("<class 'str'>\nNone 30 []\n", "")
    assert not list(Path().iterdir())


def test_the_three_ways_to_give_turns_and_to_get_a_reply(bot):
    reply = bot.reply("Hi!")
    assert reply == bot.reply(["Hi!"]) == bot.reply([{"role": "user", "content": "Hi!"}]) != bot.reply("Hi!", seed=1)
    pieces = list(bot.stream("Hi!"))
    assert len(pieces) > 3 and "".join(pieces) == reply == bot.candidates("Hi!")[0].text
    found = bot.candidates("Hi!", num_samples=4)
    assert [item.score for item in found] == sorted((item.score for item in found), reverse=True)
    assert list(bot.stream("Hi!", num_samples=4)) == [found[0].text]


def test_threads_and_open_streams_share_it(bot):
    expected, waiting = [bot.reply("Hi!", seed=seed) for seed in range(8)], bot.stream("Hi!", seed=0)
    first = next(waiting)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda seed: bot.reply("Hi!", seed=seed), range(8))) == expected
    assert first + "".join(waiting) == expected[0]


@pytest.mark.parametrize(("model", "sign"), [("UnifiedTransformer", -1), ("NSPModel", 1)])
def test_a_score_is_that_of_inference(trained, model, sign):
    rows = write(Path("a.tsv"), "src\ttgt\nHi! [SEP] Tea?\tYes, please.\n")
    run("infer", init_params=trained[model], infer_file=rows, do_generation=False).ok()
    expected = sign * float(output_rows("output")[0][0])
    assert knover.load(trained[model]).score(["Hi!", "Tea?"], "Yes, please.") == pytest.approx(expected, abs=1e-4)


def test_mistakes_and_cuts(bot, trained, caplog):
    for mistake, words in (
        (lambda: knover.load("./nowhere"), "does not exist"),
        (lambda: knover.load(trained["Plato"], topkk=1), "topk"),
        (lambda: knover.load(trained["NSPModel"]).reply("Hi!"), "reranker"),
        (lambda: knover.load(trained["Plato"], system_prompt=["a"]), "one value"),
        (lambda: bot.reply("the " * 30, max_total_len=20), "max_total_len=20 leaves none"),
        (lambda: bot.reply([]), "not empty"),
        (lambda: bot.reply("Hi!", stop=[2]), "stop must be"),
        (lambda: bot.score("Hi!", ["Yes."]), "reply must be one string"),
        (lambda: knover.load(None), "must be a path"),
        (lambda: bot.reply({"role": "assistant", "content": "Hi!"}), "user's"),
        (lambda: bot.reply("Hi!", persona=["a"]), "one string"),
        (lambda: knover.load(trained["Plato"], plugins="./missing.py"), "no file"),
        (lambda: bot.reply(["Hi!", 3]), "list of strings"),
        (lambda: bot.stream("Hi!", topkk=1), "Did you mean topk"),
        (lambda: bot.reply("Hi!", topk=0), "at least 1"),
        (lambda: bot.reply("Hi!", topp=0.5), "decoding_strategy"),
    ):
        with pytest.raises(knover.UserError, match=words):
            mistake()
    knover.api.logger.addHandler(caplog.handler)
    bot.reply("the " * 500)
    assert "saw only its end" in caplog.text


def test_a_persona_can_be_a_list(trained):
    personas = (["I cook.", "I sail."], "I cook. [SEP] I sail.", "")
    listed, joined, none = (knover.load(trained["Plato"], persona=item).score("Hi!", "Yes.") for item in personas)
    assert listed == joined != none


def test_run(training, tmp_path):
    conf = write_conf(tmp_path / "a.conf", "train", **training)
    knover.run(conf, max_steps=2, save_path=tmp_path / "my $run", use_recompute=True)
    assert len(losses("my $run")) == 2
    with pytest.raises(knover.UserError, match="batch_size"):
        knover.run(conf, batch_size=-1)


def test_the_first_example_of_the_page(trained):
    code = EXAMPLES[0].replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', repr(str(trained["UnifiedTransformer"])))
    assert len(shell(sys.executable, "-c", code, PYTHONPATH=str(ROOT)).ok().out.splitlines()) >= 6


def test_the_plugin_of_the_page(training, tmp_path):
    write(tmp_path / "my_parts.py", EXAMPLES[-1])
    own = {"plugins": "my_parts.py", "model": "Cautious", "task": "Shouting", "tokenizer": "NoDigits"}
    assert "do not apply" not in job_sh(write_conf(tmp_path / "a.conf", "train", **training | own)).ok().out
    line = metrics("out")[0]
    assert line["loss"] == pytest.approx(line["lm_loss"] + 0.01 * line["state_size"])
    rows = write(Path("a.tsv"), "src\nRoom 12\n")
    conf = write_conf(tmp_path / "b.conf", "infer", init_params="out/latest", infer_file=rows, task="Shouting")
    job_sh(conf, task="").refused("model=Cautious", "plugins")
    job_sh(conf, plugins="no_such.module").refused("no_such.module")
    job_sh(conf, plugins="my_parts").ok()
    code = "import knover, my_parts; print(knover.load('out/latest').reply('Room 00').upper())"
    assert shell(sys.executable, "-c", code, PYTHONPATH=str(ROOT)).ok().out == output_rows("output")[0][0] + "\n"
    run("train", yaml_config=write(Path("a.yaml"), "plugins: my_parts.py")).refused("never runs code")
