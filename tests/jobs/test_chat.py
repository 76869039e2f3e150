import json
import os
import pty
import subprocess

import pytest

from tests.support import environment, job_command, job_sh, output_rows, run, shell, write, write_conf


@pytest.fixture
def talking(trained):
    return {
        "init_params": trained["Plato"],
        "nsp_init_params": trained["NSPModel"],
        "ranking_score": "nsp_score",
        "num_samples": 2,
        "max_dec_len": 20,
    }


def replies(outcome):
    return [line.removeprefix("[Bot]: ") for line in outcome.out.splitlines() if line.startswith("[Bot]: ")]


def test_chat_on_a_pipe(talking, tmp_path):
    conf = write_conf(tmp_path / "chat.conf", "interact", **talking)
    outcome = job_sh(conf, stdin="Hi!\r\n\nHi!\n[NEXT]\nHi!\n[EXIT]\nnever read\n").ok()
    first, second, after_next = replies(outcome)
    assert first == after_next != second
    assert "never read" not in outcome.out
    for context, reply in (("Hi!", first), (f"Hi! [SEP] {first} [SEP] Hi!", second)):
        run("infer", **talking, infer_file=write(tmp_path / "row.tsv", f"src\n{context}\n")).ok()
        assert output_rows("output") == [[reply]]


def test_chat_ends_with_its_input_and_survives_odd_turns(talking, tmp_path):
    outcome = job_sh(
        write_conf(tmp_path / "chat.conf", "interact", **talking), stdin="a " * 5000 + "\n[SEP]\n你好"
    ).ok()
    assert len(replies(outcome)) == 3
    assert "saw only its end" in outcome.err


def test_self_chat_prints_json_whatever_the_batch_size(talking):
    episodes = json.loads(run("self_chat", **talking, num_episode=3, num_turn=2, batch_size=2).ok().out)
    assert [(episode[0], len(episode)) for episode in episodes] == [("Hi!", 5)] * 3
    assert len({tuple(episode) for episode in episodes}) == 3
    assert json.loads(run("self_chat", **talking, num_episode=3, num_turn=2, batch_size=1).ok().out) == episodes


def test_self_chat_files(talking, tmp_path):
    openers = write(tmp_path / "openers.txt", '\ufeffCafé "now"?\r\n\r\nHello. [SEP] Hi.\r\n')
    assert run("self_chat", **talking, in_file=openers, out_file="new/chats.json", num_turn=1).ok().out == ""
    episodes = json.loads((tmp_path / "new" / "chats.json").read_text())
    assert [episode[:-2] for episode in episodes] == [['Café "now"?'], ["Hello.", "Hi."]]


def test_debug_shows_the_candidates(talking):
    err = run("self_chat", **talking, num_episode=1, num_turn=1, debug=True).ok().err
    assert len(err.split("Example 0: Hi!\n")[1].split("Example 0")[0].splitlines()) == 6


def test_bars_are_drawn_on_a_terminal_and_nowhere_else(training, tmp_path):
    conf = write_conf(tmp_path / "a.conf", "train", **training, log_dir="log", overwrite_save_path=True)
    reader, terminal = pty.openpty()
    subprocess.run(["stty", "cols", "100", "rows", "30"], stdin=terminal, check=True)
    subprocess.run(job_command(conf), stdout=subprocess.DEVNULL, stderr=terminal, env=environment(), check=True)
    assert b"0/6 [" in os.read(reader, 1 << 16)
    os.close(reader)
    os.close(terminal)
    assert "0/6 [" not in (tmp_path / "log" / "workerlog.0").read_text()
    assert job_sh(conf).ok().err == ""


def test_an_ascii_locale_does_not_mangle_text(talking, tmp_path):
    conf = write_conf(tmp_path / "chat.conf", "interact", **talking)
    assert "[Human]: Café 你好" in shell(*job_command(conf), stdin="Café 你好\n", PYTHONIOENCODING="ascii").ok().out
