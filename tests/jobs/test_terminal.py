"""Chat in a real terminal, seen through a terminal emulator."""

import json
import time
from contextlib import contextmanager
from pathlib import Path

import pexpect
import pyte

import knover
from tests.support import environment, job_command, plan, restore_sigint, run, write, write_architecture, write_conf

UP, LEFT = "\x1b[A", "\x1b[D"


class Terminal:
    def __init__(self, child):
        self.child, self.raw, self._screen = child, "", pyte.Screen(200, 300)
        self._stream = pyte.Stream(self._screen)
        self._screen.write_process_input = child.send

    @property
    def lines(self):
        return [line.rstrip() for line in self._screen.display if line.strip()]

    def wait_for(self, holds):
        deadline = time.monotonic() + 120
        while not (self.lines and holds()):
            assert time.monotonic() < deadline, self.lines
            try:
                self.raw += (text := self.child.read_nonblocking(1 << 16, 0.1))
                self._stream.feed(text)
            except pexpect.TIMEOUT:
                pass

    def enter(self, keys):
        """The lines that follow, up to the next prompt."""
        before = len(self.lines)
        self.child.send(keys)
        self.wait_for(lambda: len(self.lines) > before and self.lines[-1] == "[Human]:")
        return self.lines[before:-1]


@contextmanager
def chatting(**options):
    command, *arguments = job_command(write_conf(Path("chat.conf"), "interact", **options))
    child = pexpect.spawn(
        command,
        arguments,
        env=environment(TERM="xterm"),
        dimensions=(300, 200),
        encoding="utf-8",
        preexec_fn=restore_sigint,
    )
    try:
        terminal = Terminal(child)
        terminal.wait_for(lambda: terminal.lines[-1] == "[Human]:")
        yield terminal
        child.sendeof()
        child.expect(pexpect.EOF)
        assert child.wait() == 0 and "Traceback" not in terminal.raw + child.before
    finally:
        child.close(force=True)


def test_editing_history_and_the_commands(trained, training):
    options = {"nsp_init_params": trained["NSPModel"], "ranking_score": "nsp_score", "num_samples": 2}
    bot = knover.load(trained["Plato"], **options, persona="I cook.")
    with chatting(init_params=trained["Plato"], **options, persona="I cook.") as terminal:
        assert terminal.enter("/undo\r") == ["Nothing has been said yet."]
        first = bot.reply("Hi!")
        assert terminal.enter(f"H!{LEFT}i\r") == [f"[Bot]: {first}"]
        assert "|\b" in terminal.raw
        assert terminal.enter(f"{UP}\r") == [f"[Bot]: {bot.reply(['Hi!', first, 'Hi!'])}"]
        terminal.enter("[UNDO]\r")
        terminal.child.send("/cand\t")
        terminal.wait_for(lambda: terminal.lines[-1] == "[Human]: /candidates")
        header, *shown = terminal.enter("\r")
        assert header.split() == ["decode", "nsp", "consensus", "reply"]
        assert [line.split()[1] for line in shown] == [f"{item.nsp_score:.3f}" for item in bot.candidates("Hi!")]
        (again,) = terminal.enter("/retry\r")
        assert again != f"[Bot]: {first}"
        assert terminal.enter("a line that is dropped\x03") == []
        for _ in range(2):
            assert terminal.enter("/save my chats.jsonl\r") == ["Added 2 turns to my chats.jsonl."]
        assert "not a .jsonl" in terminal.enter("/save chat.conf\r")[0]
    saved = [json.loads(line)["messages"] for line in Path("my chats.jsonl").read_text().splitlines()]
    assert [tuple(message.values()) for message in saved[1]] == [
        ("system", "I cook."),
        ("user", "Hi!"),
        ("assistant", again.removeprefix("[Bot]: ")),
    ]
    assert len(list(plan("train", **training | {"train_file": "my chats.jsonl"}).data)) == 2


def test_a_reply_streams_until_ctrl_c(endless):
    with chatting(**endless) as terminal:
        terminal.child.send("Hi!\r")
        terminal.wait_for(lambda: any(line.startswith("[Bot]: ") and len(line) > 50 for line in terminal.lines))
        terminal.child.sendintr()
        terminal.wait_for(lambda: terminal.lines[-1] == "[Human]:")
        assert "Stopped." in terminal.lines[-2]
        assert terminal.enter("/candidates\r") == ["Nothing has been said yet."]


def test_a_replys_control_characters_are_spelt_out(training):
    rows = write(Path("a.tsv"), "src\ttgt\n" + "Hi!\t\x1b]0;hacked\x07\x9b2J ok\n" * 8)
    run("build_tokenizer", input_file=rows, save_path="t", vocab_size=300).ok()
    own = {"vocab_path": "t/vocab.txt", "spm_model_file": "t/spm.model", "train_file": rows, "max_steps": 120}
    shape = write_architecture(Path("a.json"), hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    run("train", **training | own | {"config_path": shape}).ok()
    with chatting(init_params="out/latest", topk=1, debug=True) as terminal:
        assert terminal.enter("Hi!\r")[-1].endswith("ok")
        assert r"\x1b]0;hacked\x07\x9b2J ok" in terminal.enter("/candidates\r")[1]
    assert not {"\x07", "\x9b"} & set(terminal.raw)
