"""The tutorials' commands, as they are written. In place of the chat page, the test sends what the page sends."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.serving.servers import Server, messages
from tests.support import ROOT, environment, evaluation, metrics, restore_sigint, shell, until, write

pytestmark = pytest.mark.slow

UNKNOWN = "I don't know that. Please ask us in the shop."
# Each question, with words that a right answer has.
RATED = {
    "How much is the Brisk Blender?": "89",
    "How long is the warranty on the Otter Rice Cooker?": "four years",
    "How do I clean the Kestrel Toaster?": "crumb tray",
    "When do orders arrive?": "two working days",
    "How much does the Juniper Mixer hold?": "4.5",
    "Can I pay by bank transfer?": "bank transfer",
    "What is the price of the Pico Scale?": "17",
    "How many cups does the Nimbus Coffee Maker brew?": "ten cups",
    "Thanks!": "welcome",
    "Hello!": "help",
    "Do you sell microwaves?": UNKNOWN,
    "Who owns the shop?": UNKNOWN,
    "What colour is the Aero Kettle?": UNKNOWN,
    "Is there a car park?": UNKNOWN,
    "Where is the Pico Scale made?": UNKNOWN,
    "Do you have any jobs?": UNKNOWN,
    "Do you stock frying pans?": UNKNOWN,
    "What is your phone number?": UNKNOWN,
}
COMPARED = {
    "Do you sell fridges?": "don't know",
    "Can I bring my dog?": "don't know",
    "What colour is the Juniper Mixer?": "don't know",
    "Do you run cooking classes?": "don't know",
    "Who designed the Brisk Blender?": "don't know",
    "How much is the Heron Waffle Iron?": "63",
    "How long is the warranty on the Heron Waffle Iron?": "six years",
    "How do I clean the Heron Waffle Iron?": "soapy water",
    "What time do you open?": "9",
    "How much is the Nimbus Coffee Maker?": "120",
}


class Terminal:
    """Runs a page's commands in order, in a folder that looks like a clone. `transcript.txt` has the output."""

    def __init__(self, page):
        self.blocks = re.findall(r"^```bash\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S)
        self._assignments = ""
        for name in ("data", "package", "scripts"):
            Path(name).symlink_to(ROOT / name)
        write(Path("bin/knover"), f'#!/bin/sh\nexec "{sys.executable}" -m knover "$@"\n').chmod(0o755)
        path = f"{Path('bin').resolve()}:{os.environ['PATH']}"
        self._variables = {"PATH": path, "PYTHONPATH": str(ROOT), "no_proxy": "127.0.0.1"}

    def _next(self, expected):
        block = self.blocks.pop(0)
        assert expected in block
        script = self._assignments + block
        self._assignments += "".join(re.findall(r"^\w+=.*\n", block, re.M))
        return ["bash", "-eo", "pipefail", "-c", script]

    def run(self, expected):
        outcome = shell(*self._next(expected), **self._variables).ok()
        with open("transcript.txt", "a") as transcript:
            transcript.write(outcome.err + outcome.out)
        return outcome.out + outcome.err

    @contextmanager
    def serving(self):
        log = Path("server.log")
        with log.open("w") as file:
            process = subprocess.Popen(
                self._next("knover serve"),
                stdout=file,
                stderr=file,
                env=environment(**self._variables),
                preexec_fn=restore_sigint,
                start_new_session=True,
            )
        try:
            until(lambda: "Serving on" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield Server("http://127.0.0.1:8088")
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGINT)  # Ctrl-C
            process.wait(120)
        assert "Traceback" not in log.read_text()


def rate(server, question, right):
    answer = server.post(json={"messages": messages(question)}).json()
    reply = answer["choices"][0]["message"]["content"]
    feedback = {"id": question, "conversation_id": question, "prompt": messages(question), "sources": answer["sources"]}
    feedback["reply"] = {"content": reply}
    if right == UNKNOWN:
        feedback["better"] = {"content": UNKNOWN}
    else:
        feedback["label"] = right in reply
    server.post("/page/feedback", json=feedback).raise_for_status()


def vote(server, question, right):
    shown = server.post("/page/comparisons", json={"messages": messages(question)}).raise_for_status().json()
    are_right = tuple(right in shown[side]["content"] for side in "ab")
    choice = {(True, False): "a", (False, True): "b", (True, True): "tie", (False, False): "both_bad"}[are_right]
    ballot = {"id": shown["id"], "conversation_id": question, "choice": choice}
    partner = server.post("/page/votes", json=ballot).raise_for_status().json()["partner"]
    return (choice == partner) - (choice in ("a", "b") and choice != partner)


def test_from_chats_to_a_served_bot():
    oracle = pytest.importorskip("tests.pretrained.oracle")
    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"):
        oracle.need(name)
    terminal = Terminal("tutorial.md")
    assert "pip install ." in terminal.blocks.pop(0)  # tests/test_package.py installs it
    terminal.run("chats=")
    assert "train.jsonl (60 rows)" in terminal.run("split_data")
    assert "⟦Yes. Faults are repaired free for two years.<|im_end|>⟧" in terminal.run("inspect_data")
    terminal.run("finetune.conf")
    compared = terminal.run("knover compare")
    for metric in ("bits_per_byte", "f1", "knowledge_f1"):
        assert re.search(rf"^  {metric} .* better$", compared, re.M)
    assert "Is tuned better than base?" in Path("output/shop/report.html").read_text()

    with terminal.serving() as server:
        answer = json.loads(terminal.run("curl"))
        assert "63 euros" in answer["choices"][0]["message"]["content"]
        assert answer["sources"][0]["title"] == "Heron Waffle Iron > Price"
        for question, right in RATED.items():
            rate(server, question, right)
    terminal.run("preferences.conf")
    with terminal.serving() as server:
        lead_of_the_corrected_model = sum(vote(server, question, right) for question, right in COMPARED.items())
    assert "10 blind votes" in terminal.run("knover compare")
    assert lead_of_the_corrected_model > 0
    assert not terminal.blocks


def test_plato_from_scratch():
    terminal = Terminal("tutorial-plato.md")
    for conf in ("tokenizer.conf", "plato_train.conf", "nsp_train.conf", "plato_evaluate.conf"):
        terminal.run(conf)
    assert metrics("output/demo/plato")[-1]["latents_in_use"] > 3
    assert evaluation("output/demo/plato_evaluation")["different_replies"] > 3
    chat = terminal.run("plato_interact.conf")
    candidates = re.findall(r"^ +(\d\.\d{4})  (.*)$", chat, re.M)
    assert len(candidates) > 2 and f"[Bot]: {max(candidates)[1]}" in chat
    assert not terminal.blocks
