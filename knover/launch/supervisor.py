"""Starting a job's ranks on this machine, and ending or restarting them all when one dies.

Paddle's own launcher garbles exit statuses, kills a rank that takes long to save, and cannot restart without etcd.
So it is used only where `distributed_args` asks for it.
"""

import json
import math
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from knover.checkpoint.base import Checkpoint
from knover.checkpoint.store import CheckpointStore
from knover.common.errors import USER_ERROR_STATUS, Findings, UserError
from knover.common.signals import STOP_SIGNALS
from knover.common.writing import explaining_write_errors
from knover.config.degrees import Degrees
from knover.launch.failures import Failure, last_lines, likeliest_cause, report_failure
from knover.launch.logs import clear_logs, log_file, logger
from knover.launch.nodes import NodeLost, Nodes
from knover.planning.plan import Plan
from knover.planning.rank_plan import ranks_per_node
from knover.runtime import rank_environment
from knover.runtime.device import usable_cores
from knover.runtime.rank_environment import LIFELINE, LOOPBACK, VERIFIED_FILES

_SECONDS_OF_GRACE = 5.0
"""After the first failure, for the other ranks to report theirs."""
_SECONDS_TO_OUTLIVE_A_NODE = 28.0
"""After another machine was last heard from, for this machine's ranks to save."""
_SECONDS_BETWEEN_POLLS = 0.05


class Supervisor:
    """Each machine has one. They take every decision together, so all must call `gather` in the same order."""

    def __init__(self, plan: Plan, arguments: Sequence[str]) -> None:
        self._plan = plan
        self._options = plan.options.parallel
        entry = Path(__file__).resolve().parents[1] / "scripts" / f"{plan.options.job.name}.py"
        self._command = [str(entry), *arguments]
        self._ranks_per_node = ranks_per_node(plan.options)
        self._world_size = self._ranks_per_node * self._options.nnodes
        first_rank = self._options.node_rank * self._ranks_per_node
        self._own_ranks = range(first_rank, first_rank + self._ranks_per_node)
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._signal_received: int | None = None

    def run(self) -> int:
        """Run the job to its end, and return its exit status."""
        with ExitStack() as resources:
            self._make_folders(resources)
            start, degrees = self._plan.start, self._plan.degrees
            if start.checkpoint and (start.resumes or degrees != Degrees(dp=degrees.ranks)):
                start.checkpoint.verify(for_resuming=start.resumes)
                self._tell_ranks_of(start.checkpoint)
            try:
                self._nodes = Nodes(self._options, resources)
                for number in STOP_SIGNALS:
                    if signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP
                        signal.signal(number, self._forward_signal)
                return self._run_with_restarts()
            except NodeLost as lost:
                logger.error(f"The machine with node_rank={lost} has gone, so the job ends. Its log may say why.")
                return 1

    def _make_folders(self, resources: ExitStack) -> None:
        with explaining_write_errors(Path(os.environ.get("TMPDIR") or "/tmp")):
            self._scratch = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="knover-ranks-")))
            # The ranks read from this pipe. It closes when this process ends, however it ends.
            self._lifeline = self._scratch / "lifeline"
            os.mkfifo(self._lifeline)
            resources.callback(os.close, os.open(self._lifeline, os.O_RDWR))
        self._verified_list = self._scratch / "verified.json"
        self._environment = {**os.environ, LIFELINE: str(self._lifeline), VERIFIED_FILES: str(self._verified_list)}
        self._log_folder = Path(self._plan.options.run.log_dir or self._scratch)
        if not self._plan.start.continues_in_place:
            clear_logs(self._log_folder, self._own_ranks, self._world_size)
        with explaining_write_errors(self._log_folder):
            self._log_folder.mkdir(parents=True, exist_ok=True)

    def _tell_ranks_of(self, verified: Checkpoint) -> None:
        """Checksums are compared here, once for each machine, so that a rank reads only its own part."""
        with explaining_write_errors(self._verified_list):
            self._verified_list.write_text(json.dumps(sorted(verified.verified_files())))

    def _run_with_restarts(self) -> int:
        sizes = self._nodes.gather(self._ranks_per_node)
        if len(set(sizes)) > 1:
            raise UserError(f"The machines have {sizes} ranks. Give all the same nproc_per_node, or as many GPUs.")
        store = CheckpointStore(Path(self._plan.options.run.save_path))
        saved_before = store.save_times()
        restarts = 0
        extra_flags: list[str] = []
        while failures := self._run_once(extra_flags):
            cause = likeliest_cause(failures)
            signal_received = _first_signal(self._nodes.gather(self._signal_received))
            status = report_failure(cause, signal_received, self._options)
            restart_is_useless = bool(signal_received) or cause.stopped_on_request or status == USER_ERROR_STATUS
            if self._nodes.broadcast(restart_is_useless or restarts == self._options.max_restarts):
                return status
            restarts += 1
            logger.warning(f"Starting again: restart {restarts} of max_restarts={self._options.max_restarts}.")
            # Resume only from what this job has saved, never from another run's checkpoint.
            if self._nodes.broadcast(bool(store.save_times() - saved_before)):
                extra_flags = ["--resume_training=true"]
                self._verify_the_newest(store)
        return 0

    def _verify_the_newest(self, store: CheckpointStore) -> None:
        with ThreadPoolExecutor(1) as thread:
            search = thread.submit(store.newest_sound, Findings())
            while not all(self._nodes.gather(search.done())):  # a machine that is silent counts as lost
                time.sleep(_SECONDS_BETWEEN_POLLS)
        if newest := search.result():
            self._tell_ranks_of(newest)

    def _run_once(self, extra_flags: list[str]) -> list[Failure]:
        """Start the ranks, wait for them, and return the failures on all machines."""
        host = self._options.master.split(":")[0] if self._options.nnodes > 1 else LOOPBACK
        master_address = f"{host}:{self._nodes.broadcast(rank_environment.free_port())}"
        command = [*self._command, *extra_flags]
        self._processes = {}
        try:
            if self._options.distributed_args:
                self._start_paddles_launcher(command, master_address)
            else:
                self._start_ranks(command, master_address)
            self._wait()
            own_failures = [
                Failure(rank, process.returncode, last_lines(log_file(self._log_folder, rank)))
                for rank, process in self._processes.items()
                if process.poll()
            ]
        except NodeLost:
            # If only the other supervisor has gone, its ranks now want to save, and they need ours for that.
            self._forward_signal(signal.SIGTERM)
            deadline = self._nodes.last_heard + _SECONDS_TO_OUTLIVE_A_NODE
            for process in self._processes.values():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(deadline - time.monotonic())
            raise
        finally:
            for process in self._processes.values():
                process.kill()
                process.wait()
        return [Failure(*fields) for of_one_node in self._nodes.gather(own_failures) for fields in of_one_node]

    def _start_ranks(self, command: list[str], master_address: str) -> None:
        on_gpus = rank_environment.usable_gpus() > 0
        for rank in self._own_ranks:
            environment = self._environment | rank_environment.environment_of_rank(
                rank, self._world_size, self._ranks_per_node, master_address, on_gpus
            )
            if rank == 0:  # it has the terminal, and writes its log file itself
                self._processes[rank] = subprocess.Popen([sys.executable, *command], env=environment)
                continue
            path = log_file(self._log_folder, rank)
            with explaining_write_errors(path):
                log = path.open("ab")
            with log:
                # Unbuffered, or a full disk would fail the last flush, and with it a job that has done its work.
                self._processes[rank] = subprocess.Popen(
                    [sys.executable, "-u", *command], env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )

    def _start_paddles_launcher(self, command: list[str], master_address: str) -> None:
        options = self._options
        flags = ["--log_dir", str(self._scratch / "launcher")]
        if options.nproc_per_node:
            flags += ["--nproc_per_node", str(options.nproc_per_node)]
        if options.nnodes > 1:
            flags += ["--nnodes", str(options.nnodes), "--rank", str(options.node_rank), "--master", master_address]
        users_flags = shlex.split(options.distributed_args)
        spans_machines = any(word.startswith(("--ips", "--master", "--nnodes")) for word in users_flags)
        if master_address.startswith(LOOPBACK) and not spans_machines:
            flags += ["--host", LOOPBACK]
        launcher = [sys.executable, "-m", "paddle.distributed.launch", *flags, *users_flags]  # the last flag wins
        environment = self._environment | {"OMP_NUM_THREADS": str(usable_cores())}
        self._processes[self._own_ranks[0]] = subprocess.Popen([*launcher, *command], env=environment)

    def _wait(self) -> None:
        """Until the ranks of all machines have ended, or one has failed and the time of grace is over."""
        deadline = math.inf
        while True:
            reports = self._nodes.gather(
                {
                    "statuses": [process.poll() for process in self._processes.values()],
                    "is_late": time.monotonic() > deadline,
                    "signal": self._signal_received,
                }
            )
            statuses = [status for report in reports for status in report["statuses"]]  # None while a rank runs
            if None not in statuses or any(report["is_late"] for report in reports):
                return
            if any(statuses):
                deadline = min(deadline, time.monotonic() + _SECONDS_OF_GRACE)
            signal_on_any_node = _first_signal([report["signal"] for report in reports])
            if signal_on_any_node and not self._signal_received:
                self._forward_signal(signal_on_any_node)
            time.sleep(_SECONDS_BETWEEN_POLLS)

    def _forward_signal(self, number: int, _frame: object = None) -> None:
        if not self._signal_received:
            self._signal_received = number
        if self._options.distributed_args and number == signal.SIGHUP:  # Paddle's launcher would just die
            number = signal.SIGTERM
        for process in list(self._processes.values()):
            process.send_signal(number)


def follow_the_supervisor() -> None:
    """In a rank: if the supervisor is killed, stop as on SIGTERM, so that nothing is lost and nothing is left."""

    def watch(lifeline: str) -> None:
        with suppress(FileNotFoundError):
            # A blocking open would wait for ever for a supervisor that has gone already.
            descriptor = os.open(lifeline, os.O_RDONLY | os.O_NONBLOCK)
            os.set_blocking(descriptor, True)
            os.read(descriptor, 1)  # returns when the supervisor's end closes
        os.kill(os.getpid(), signal.SIGTERM)

    if lifeline := os.environ.get(LIFELINE):
        threading.Thread(target=watch, args=[lifeline], daemon=True).start()


def _first_signal(numbers: list[int | None]) -> int | None:
    return next((number for number in numbers if number), None)
