import json
import os
import pty
import signal
import subprocess
import time
from pathlib import Path

import pytest

import knover
from knover.commands.building import build_task
from knover.data.live import chat_dialogue
from knover.evaluation.episodes import episode_figures
from tests.support import environment, job_command, job_sh, output_rows, plan, run, run_conf, shell, write, write_conf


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
    outcome = run_conf(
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


def test_a_huge_turn_is_left_out(talking, tmp_path):
    outcome = run_conf(write_conf(tmp_path / "a.conf", "interact", **talking), stdin="a" * 9_000_000 + "\nHi!\n").ok()
    assert len(replies(outcome)) == 1 and "100,000 characters" in outcome.err and len(outcome.out) < 5000


@pytest.mark.parametrize("max_knowledge_len", [0, 16])
def test_a_persona_stays_and_a_separator_is_text(trained, max_knowledge_len):
    options = {"persona": "I cook. [SEP] I run.", "max_src_len": 40, "specials_path": write(Path("s.txt"), "[SEP]\n")}
    task = build_task(plan("interact", init_params=trained["Plato"], **options, max_knowledge_len=max_knowledge_len))

    def seen(turns):
        return task.tokenizer.decode(task.engine.example(chat_dialogue(turns, ""))[0].record.token_ids)

    for turns in (["Hi!"], ["Is it raining?"] * 99, ["the " * 999]):
        assert "I cook. [SEP] I run." in seen(turns)
    assert seen(["a [SEP] b"]).count("[SEP]") == seen(["a b"]).count("[SEP]")


def test_a_persona_that_leaves_no_room(trained):
    run("interact", init_params=trained["Plato"], persona="the " * 120).refused("persona", "Shorten")


def test_self_chat_with_personas_and_a_partner_writes_what_trains(trained, training):
    personas = write(Path("personas.txt"), "I cook. [SEP] I run.\tI sing.\r\n\r\nI read.\r\n")
    models = {"init_params": trained["Plato"], "partner_init_params": trained["UnifiedTransformer"]}
    options = {"persona_file": personas, "num_episode": 3, "num_turn": 1, "out_file": "chats.jsonl"}
    err = run("self_chat", **models, **options).ok().err
    assert "looping_replies: " in err
    assert err.count("read 3 contexts") == 2
    chats = [json.loads(line)["messages"] for line in Path("chats.jsonl").read_text().splitlines()]
    assert [chat[0]["content"] for chat in chats] == ["I cook.\nI run.", "I read.", "I cook.\nI run."]
    assert [message["role"] for message in chats[0]] == ["system", "user", "assistant", "user"]
    turns = [message["content"] for message in chats[0][1:]]
    assert turns[1] == knover.load(trained["Plato"]).reply(turns[:1], persona="I cook. [SEP] I run.")
    assert turns[2] == knover.load(trained["UnifiedTransformer"]).reply(turns[:2], persona="I sing.")
    run("train", **training | {"train_file": "chats.jsonl"}).ok()
    run("self_chat", **models | {"partner_init_params": trained["NSPModel"]}).refused("partner_init_params")
    run("self_chat", **models, persona_file=write(personas, "a\tb\tc")).refused("line 1")


def test_self_chat_writes_through_a_link_and_into_a_redirected_stream(trained, tmp_path):
    options = {"init_params": trained["UnifiedTransformer"], "num_episode": 2, "num_turn": 1}
    Path("link.json").symlink_to(write(tmp_path / "elsewhere" / "chats.json", "stale"))
    run("self_chat", **options, out_file="link.json").ok()
    expected = (tmp_path / "elsewhere" / "chats.json").read_text()
    assert Path("link.json").is_symlink() and len(json.loads(expected)) == 2
    with write(Path("all.txt"), "before\n").open("a") as file:
        run("self_chat", **options, out_file=f"/dev/fd/{file.fileno()}").ok()
    assert Path("all.txt").read_text() == "before\n" + expected


@pytest.mark.parametrize("name", ["chats.json", "chats.jsonl.gz"])
def test_a_killed_self_chat_continues(trained, tmp_path, name):
    options = {"init_params": trained["UnifiedTransformer"], "num_episode": 60, "num_turn": 2, "batch_size": 2}
    conf = write_conf(tmp_path / "a.conf", "self_chat", **options, out_file=name)
    with subprocess.Popen(job_command(conf), env=environment(), stderr=subprocess.DEVNULL) as job:
        while not Path(f".{name}.progress").exists():
            assert job.poll() is None
            time.sleep(0.005)
        job.send_signal(signal.SIGSTOP)
        run("self_chat", **options, out_file=name).refused("Another job")
        job.kill()
    assert not Path(name).exists()
    assert "Continuing an interrupted job" in run_conf(conf, batch_size=7).ok().err
    run("self_chat", **options, out_file=f"whole/{name}").ok()
    assert Path(name).read_bytes() == Path("whole", name).read_bytes() and not list(tmp_path.glob(".chats*"))


def test_the_figures_of_a_self_chat():
    episodes = [["Hi!", "How are you?", "how are you"], ["Hi!", "Tea?", "No."], ["Hi!", "Tea?", "No."]]
    found = episode_figures(episodes, replies=2)
    assert [
        found[name] for name in ("looping_replies", "looping_episodes", "duplicate_episodes", "distinct_1")
    ] == pytest.approx([1 / 6, 1 / 3, 1 / 3, 5 / 10])


def test_the_reranker_keeps_the_persona_too(talking, monkeypatch):
    task, seen = build_task(plan("interact", **talking, persona="I cook.")), []
    monkeypatch.setattr(task.reranker.builder, "count", seen.append)
    task.engine.candidates([task.engine.example(chat_dialogue(["Is it raining?"] * 99, ""))[0]])
    assert seen and all("I cook." in task.tokenizer.decode(record.token_ids) for record in seen)


def test_slips_at_the_prompt_lose_nothing(talking, tmp_path):
    lines = "Hi!\n/quit\n/undo 1\n/save ~nobody-at-all/a.txt\n/save\n"
    outcome = run_conf(write_conf(tmp_path / "a.conf", "interact", **talking), stdin=lines).ok()
    assert len(replies(outcome)) == 1 and outcome.err.count("/help") == 2 and "Added 2 turns" in outcome.out
