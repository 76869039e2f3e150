"""A job outlives the disk of its log_dir. Every write to /dev/full fails as on a full disk."""

from pathlib import Path

import pytest

from tests.support import job_command, losses, run, shell, write_conf

pytestmark = pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")


@pytest.fixture
def resuming(training):
    """A job that resumes appends to the logs that are there."""
    run("train", **training | {"max_steps": 2}).ok()
    Path("log").mkdir()
    for rank in range(2):
        Path(f"log/workerlog.{rank}").symlink_to("/dev/full")
    return training | {"log_dir": "log", "resume_training": True}


def assert_warned_once_and_trained(outcome):
    assert outcome.err.count("Cannot write log/workerlog.0: No space left on device") == 1
    assert "Traceback" not in outcome.err
    assert "step: 6," in outcome.out
    assert losses("out")[-1][0] == 6


def test_one_process(resuming):
    assert_warned_once_and_trained(run("train", **resuming).ok())


@pytest.mark.slow
def test_two_ranks(resuming, tmp_path):
    conf = write_conf(tmp_path / "a.conf", "train", folder="distributed", **resuming, nproc_per_node=2)
    assert_warned_once_and_trained(shell(*job_command(conf), PYTHONUNBUFFERED="").ok())
