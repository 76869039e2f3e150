"""Runs several jobs, one after another, in the same ranks. Starting ranks takes far longer than a tiny job does."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

from knover.runtime.rank_environment import LOOPBACK, environment_of_rank
from tests.support import ROOT, environment, flags, until


def run_on_ranks(jobs, num_ranks, folder):
    """`jobs` are (name of the job, options). With the option plain_kernels, a job takes the path of a GPU."""
    listed = [(job, options.pop("plain_kernels", False), flags(**options)) for job, options in jobs]
    (folder / "jobs.json").write_text(json.dumps(listed))
    with socket.create_server((LOOPBACK, 0)) as probe:
        master = f"{LOOPBACK}:{probe.getsockname()[1]}"
    logs, processes = [folder / f"rank_{rank}.log" for rank in range(num_ranks)], []
    try:
        for rank, path in enumerate(logs):
            variables = environment(
                PYTHONPATH=str(ROOT), **environment_of_rank(rank, num_ranks, num_ranks, master, False)
            )
            with path.open("w") as log:
                command = [sys.executable, "-m", __name__, "jobs.json"]
                processes.append(subprocess.Popen(command, cwd=folder, env=variables, stdout=log, stderr=log))
        until(lambda: any(process.poll() for process in processes) or all(process.poll() == 0 for process in processes))
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return "\n".join(f"{path.name}: ...{path.read_text()[-3000:]}" for path in logs if DONE not in path.read_text())


DONE = "All the jobs have run."


def _serve_as_a_rank(jobs):
    from knover.runtime import device

    device.start()
    from knover.commands import building
    from knover.launch.main import main
    from knover.runtime import kernels, ranks

    class Reconnected(ranks.Ranks):
        """Paddle connects once, and its store keeps count of the barriers."""

        def __init__(self, degrees):
            with (
                mock.patch.multiple(ranks, _connect=mock.DEFAULT, _adjust_store_sockets=mock.DEFAULT),
                mock.patch.object(ranks.Ranks, "barrier"),
            ):
                super().__init__(degrees)
            self._times_met, self._groups = first._times_met, first._groups

    first = ranks.Ranks(ranks.Degrees(dp=int(os.environ["PADDLE_TRAINERS_NUM"])))
    building.Ranks = Reconnected
    for job, plain_kernels, arguments in jobs:
        with mock.patch.object(kernels, "uses_cpu_kernels", return_value=not plain_kernels):
            if status := main(job, arguments):
                sys.exit(status)
        first.barrier()
    print(DONE)


if __name__ == "__main__":
    _serve_as_a_rank(json.loads(Path(sys.argv[1]).read_text()))
