"""Launchers, machines, signals and deaths. Everything is on loopback."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from knover.config.degrees import Degrees, resolve_degrees
from knover.config.jobs import all_jobs
from knover.config.options import Options
from knover.runtime.rank_environment import count_gpus
from tests.support import (
    ROOT,
    environment,
    flags,
    job_command,
    losses,
    restore_sigint,
    run,
    run_conf,
    shell,
    until,
    write,
    write_conf,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks in /proc")
SECRET = {"MY_TOKEN": "swordfish"}


@pytest.fixture
def conf(training, tmp_path):
    return write_conf(tmp_path / "job.conf", "train", folder="distributed", **training, log_dir=tmp_path / "log")


@pytest.fixture
def expected(training):
    run("train", **training | {"save_path": "alone", "gradient_accumulation_steps": 2}).ok()
    return [(step, pytest.approx(loss, rel=2e-4)) for step, loss in losses("alone")]


@pytest.fixture
def start(conf):
    started = []

    def job(**overrides):
        streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        command = job_command(conf, **overrides)
        started.append(subprocess.Popen(command, env=environment(), preexec_fn=restore_sigint, **streams))
        return started[-1]

    yield job
    for process in started:
        process.kill()


def children(pid):
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


def ranks_at_work(job, steps=3):
    """By rank, once that many steps are done."""
    path = Path("out/metrics.jsonl")
    until(lambda: job.poll() is not None or (path.exists() and path.read_text().count('"train"') >= steps))
    assert job.poll() is None, job.stderr.read()
    variables = {pid: Path(f"/proc/{pid}/environ").read_bytes().split(b"\0") for pid in children(job.pid)}
    return {
        rank: pid for pid, found in variables.items() for rank in range(2) if b"PADDLE_TRAINER_ID=%d" % rank in found
    }


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def listening_addresses(pids):
    held = set()
    for path in (path for pid in pids for path in Path(f"/proc/{pid}/fd").iterdir()):
        with suppress(FileNotFoundError):  # it has been closed since
            held.add(os.readlink(path))
    sockets = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return {cells[1].split(":")[0] for cells in sockets if cells[3] == "0A" and f"socket:[{cells[9]}]" in held}


def two_machines(start, **overrides):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        master = f"127.0.0.1:{probe.getsockname()[1]}"
    return [start(nnodes=2, node_rank=node, master=master, **overrides) for node in (1, 0)][::-1]


def test_ranks_listen_on_loopback_and_a_killed_one_ends_the_job(start, tmp_path):
    job = start(nproc_per_node=2, max_steps=10**6)
    ranks = ranks_at_work(job)
    with socket.create_server(("127.0.0.1", 0)):  # to show that a listener is found
        assert listening_addresses([*ranks.values(), os.getpid()]) == {"0100007F"}
    log = tmp_path / "log" / "workerlog.1"
    until(lambda: "step: 3," in log.read_text())
    os.kill(ranks[1], signal.SIGKILL)
    err = job.communicate(timeout=30)[1]
    assert job.returncode == 137
    assert "Rank 1 was killed by SIGKILL" in err
    assert re.findall(r"step: \d+,", log.read_text())[-1] in err
    assert all(map(is_gone, ranks.values()))


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 1])
def test_a_killed_stage_ends_the_job(start, stage):
    job = start(nproc_per_node=2, pp_degree=2, gradient_accumulation_steps=4, max_steps=10**6)
    ranks = ranks_at_work(job)
    os.kill(ranks[stage], signal.SIGKILL)
    err = job.communicate(timeout=30)[1]
    assert job.returncode == 137
    assert f"Rank {stage} was killed by SIGKILL" in err
    assert all(map(is_gone, ranks.values()))


@pytest.mark.slow
def test_a_ranks_own_error_reaches_the_terminal(conf, tmp_path):
    fault = "import os, knover.data.batching as b\n"
    fault += "if os.environ.get('PADDLE_TRAINER_ID') == '1': b.batches = lambda *_: 1 / 0\n"
    write(tmp_path / "site" / "sitecustomize.py", fault)
    outcome = shell(*job_command(conf, nproc_per_node=2, log_dir=""), PYTHONPATH=f"{tmp_path / 'site'}:{ROOT}")
    assert outcome.status == 1
    assert "Rank 1 failed with status 1" in outcome.err
    assert "ZeroDivisionError" in outcome.err


@pytest.mark.slow
def test_a_restart_goes_on_from_the_last_checkpoint(start, training):
    job = start(nproc_per_node=2, max_steps=60, save_steps=2, max_restarts=1)
    os.kill(ranks_at_work(job)[0], signal.SIGKILL)
    err = job.communicate(timeout=300)[1]
    assert (job.returncode, "restart 1 of max_restarts=1" in err) == (0, True), err
    assert "Resuming from" in Path("log/workerlog.1").read_text()
    run("train", **training | {"save_path": "alone", "gradient_accumulation_steps": 2, "max_steps": 60}).ok()
    assert losses("out") == [(step, pytest.approx(loss, rel=5e-3)) for step, loss in losses("alone")]


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["the job", "one rank", "the job, by SIGKILL"])
def test_a_signal_saves_first_and_leaves_no_process(victim, start):
    job = start(nproc_per_node=2, max_steps=10**6, validation_steps=0, use_sharding=True, max_restarts=1)
    ranks = ranks_at_work(job)
    os.kill(ranks[1] if victim == "one rank" else job.pid, signal.SIGKILL if "SIGKILL" in victim else signal.SIGTERM)
    assert job.wait(timeout=120) == (-9 if "SIGKILL" in victim else 143)
    until(lambda: all(map(is_gone, ranks.values())))
    assert f'"step": {losses("out")[-1][0]},' in Path("out/latest/checkpoint.json").read_text()


@pytest.mark.slow
def test_two_launchers_are_two_machines(start, expected):
    for job in two_machines(start):
        assert job.wait(timeout=300) == 0, job.stderr.read()
    assert losses("out") == expected
    assert sorted(os.listdir("log")) == ["workerlog.0", "workerlog.1"]


@pytest.mark.slow
def test_a_death_on_one_machine_ends_both(start):
    first, second = two_machines(start, max_steps=10**6)
    os.kill(ranks_at_work(second)[1], signal.SIGKILL)
    for job in (first, second):
        assert "Rank 1 was killed" in job.communicate(timeout=30)[1]
        assert job.returncode == 137


@pytest.mark.slow
def test_a_machine_that_loses_its_supervisor_saves_with_the_others(start):
    first, second = two_machines(start, max_steps=10**6, validation_steps=0)
    ranks = ranks_at_work(first) | ranks_at_work(second)
    second.kill()
    assert "node_rank=1 has gone" in first.communicate(timeout=60)[1]
    until(lambda: all(map(is_gone, ranks.values())))
    assert f'"step": {losses("out")[-1][0]},' in Path("out/latest/checkpoint.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL])
def test_no_rank_of_paddles_launcher_outlives_the_job(number, start):
    job = start(distributed_args="--nproc_per_node 2", max_steps=10**6, validation_steps=0)
    ranks_at_work(job)
    (launcher,) = (
        pid for pid in children(job.pid) if b"distributed.launch" in Path(f"/proc/{pid}/cmdline").read_bytes()
    )
    ranks = children(launcher)
    assert len(ranks) == 2
    job.send_signal(number)
    until(lambda: all(map(is_gone, [launcher, *ranks])))
    assert f'"step": {losses("out")[-1][0]},' in Path("out/latest/checkpoint.json").read_text()


def assert_no_secret_is_left(folder):
    assert not [path for path in Path(folder).rglob("*") if path.is_file() and b"swordfish" in path.read_bytes()]


@pytest.mark.slow
def test_distributed_args_go_to_paddles_launcher(conf, expected):
    shell(*job_command(conf, distributed_args="--nproc_per_node 2"), **SECRET).ok()
    assert losses("out") == expected
    assert sorted(os.listdir("log")) == ["workerlog.0", "workerlog.1"]
    assert_no_secret_is_left(".")


@pytest.mark.slow
def test_fleetrun_on_an_entry_point(training, expected):
    launcher = [
        Path(sys.executable).with_name("fleetrun"),
        "--host",
        "127.0.0.1",
        "--nproc_per_node",
        2,
        "--log_dir",
        "log",
    ]
    entry = ROOT / "knover" / "scripts" / "train.py"
    shell(*launcher, entry, *flags(**training, is_distributed=True, log_dir="log"), **SECRET).ok()
    assert losses("out") == expected
    assert Path("log/workerlog.1").read_text().count("step: 6,") == 1
    assert_no_secret_is_left("log")
    assert {"nproc_per_node=2", "dp_degree=2"} <= set(Path("out/resolved_train.conf").read_text().split())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"nproc_per_node": 3, "mp_degree": 2}, ["mp_degree=2", "3 ranks"]),
        ({"nproc_per_node": 4, "mp_degree": 4}, ["does not divide", "num_attention_heads"]),
        ({"nproc_per_node": 4, "mp_degree": 2, "use_sharding": True, "shard_weights": True}, ["cannot be sharded"]),
        ({"nnodes": 2, "node_rank": 2}, ["master=host:port", "below nnodes=2"]),
    ],
)
def test_what_does_not_fit_is_refused_at_the_start(options, words, training):
    run("train", **training, **options).refused(*words)


def test_knovers_gpu_list_is_one_process_on_a_cpu(conf):
    assert "runs in one process" in run_conf(conf, CUDA_VISIBLE_DEVICES="0,1,2,3", max_steps=1).ok().out


@pytest.mark.parametrize(
    ("job", "options", "degrees"),
    [
        ("train", {}, Degrees(dp=8)),
        ("train", {"sharding_degree": 4}, Degrees(dp=8)),
        ("train", {"use_sharding": True}, Degrees(sharding=8)),
        ("train", {"use_sharding": True, "sharding_degree": 2, "mp_degree": 2}, Degrees(2, 2, 2)),
        ("train", {"pp_degree": 2, "cp_degree": 2, "ep_degree": 2}, Degrees(dp=2, pp=2, cp=2, ep=2)),
        ("train", {"pp_degree": 4, "use_sharding": True}, Degrees(sharding=2, pp=4)),
        ("evaluate", {"use_sharding": True, "sharding_degree": 8}, Degrees(sharding=8, shards_weights=True)),
        ("infer", {"use_sharding": True}, Degrees(mp=8)),
        ("infer", {"mp_degree": 2}, Degrees(dp=4, mp=2)),
    ],
)
def test_degrees_that_are_left_out(job, options, degrees):
    assert resolve_degrees(Options(all_jobs()[job]).replace(**options), 8) == degrees


@pytest.mark.parametrize(("visible", "count"), [("0,2, 5", 3), ("", 0), ("1,-1,2", 1), ("GPU-8a-1f", 1), (None, 2)])
def test_counting_gpus(visible, count):
    assert count_gpus(visible, ["nvidia0", "nvidia1", "nvidiactl", "nvidia-uvm"]) == count


def test_the_manual_has_the_current_estimates():
    from tools.memory_table import table

    assert table() in (ROOT / "docs" / "distributed.md").read_text()
