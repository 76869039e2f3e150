"""Starting a job's ranks on this machine, and ending or restarting them all when one dies.

Paddle's own launcher garbles exit statuses, kills a rank that takes long to save, and cannot restart without etcd.
So it is used only where `distributed_args` asks for it.
"""

import math
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from knover.checkpoint.store import CheckpointStore
from knover.common.errors import USER_ERROR_STATUS, UserError
from knover.launch.logs import clear_logs, log_file, logger
from knover.launch.nodes import NodeLost, Nodes
from knover.planning.plan import Plan
from knover.planning.rank_plan import ranks_per_node
from knover.runtime import rank_environment
from knover.runtime.device import usable_cores
from knover.runtime.rank_environment import LIFELINE, LOOPBACK, PEER_LOST_STATUS

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_SECONDS_OF_GRACE = 5.0
"""After the first failure, for the other ranks to report theirs."""
_SECONDS_TO_OUTLIVE_A_NODE = 28.0
_SECONDS_BETWEEN_LOOKS = 0.05
_LINES_SHOWN, _BYTES_READ = 30, 8192


class _Failure(NamedTuple):
    rank: int
    status: int
    """Negative for a signal."""
    last_lines: str


class Supervisor:
    def __init__(self, plan: Plan, arguments: Sequence[str]) -> None:
        self._plan = plan
        self._options = plan.options.parallel
        entry = Path(__file__).resolve().parents[1] / "scripts" / f"{plan.options.job}.py"
        self._command = [str(entry), *arguments]
        self._per_node = ranks_per_node(plan.options)
        first = self._options.node_rank * self._per_node
        self._own_ranks = range(first, first + self._per_node)
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._signal: int | None = None

    def run(self) -> int:
        """The job's exit status."""
        with ExitStack() as resources:
            self._scratch = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="knover-ranks-")))
            self._logs = Path(self._plan.options.run.log_dir or self._scratch)
            if not self._plan.start.continues_in_place:
                clear_logs(self._logs, self._own_ranks, self._per_node * self._options.nnodes)
            self._logs.mkdir(parents=True, exist_ok=True)
            self._lifeline = self._scratch / "lifeline"
            os.mkfifo(self._lifeline)
            resources.callback(os.close, os.open(self._lifeline, os.O_RDWR))
            try:
                self._nodes = Nodes(self._options, resources)
                for number in _SIGNALS:
                    if signal.getsignal(number) != signal.SIG_IGN:  # as SIGHUP is under nohup
                        resources.callback(signal.signal, number, signal.signal(number, self._pass_on))
                return self._run_with_restarts()
            except NodeLost as lost:
                logger.error(f"The machine with node_rank={lost} has gone, so the job ends. Its log may say why.")
                return 1

    def _run_with_restarts(self) -> int:
        if len(set(sizes := self._nodes.gather(self._per_node))) > 1:
            raise UserError(f"The machines have {sizes} ranks. Give all the same nproc_per_node, or as many GPUs.")
        store = CheckpointStore(Path(self._plan.options.run.save_path))
        saved_before, restarts = store.save_times(), 0
        flags: list[str] = []
        while failures := self._attempt(flags):
            received = next(filter(None, self._nodes.gather(self._signal)), None)
            status = self._report(failures, received)
            is_meant = received or status == USER_ERROR_STATUS or failures[0].status > 128
            if self._nodes.gather(bool(is_meant) or restarts == self._options.max_restarts)[0]:
                return status
            restarts += 1
            logger.warning(f"Starting again: restart {restarts} of max_restarts={self._options.max_restarts}.")
            if self._nodes.gather(bool(store.save_times() - saved_before))[0]:  # never another run's checkpoint
                flags = ["--resume_training=true"]
        return 0

    def _attempt(self, flags: list[str]) -> list[_Failure]:
        """The failures on all machines, the likeliest cause first."""
        host = self._options.master.split(":")[0] if self._options.nnodes > 1 else LOOPBACK
        meeting_place = f"{host}:{self._nodes.gather(_free_port())[0]}"
        self._processes = {}
        try:
            self._start([*self._command, *flags], meeting_place)
            self._wait()
            own = [
                _Failure(rank, process.returncode, self._last_lines(rank))
                for rank, process in self._processes.items()
                if process.poll()
            ]
        except NodeLost:  # if only its supervisor has gone, its ranks want to save, and need ours for that
            self._pass_on(signal.SIGTERM)
            for process in self._processes.values():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(self._nodes.last_heard + _SECONDS_TO_OUTLIVE_A_NODE - time.monotonic())
            raise
        finally:
            for process in self._processes.values():
                process.kill()
                process.wait()
        failures = [_Failure(*failure) for node in self._nodes.gather(own) for failure in node]
        effects = (PEER_LOST_STATUS, -signal.SIGABRT)  # gloo's own thread aborts when it is the first to miss a rank
        return sorted(failures, key=lambda failure: (failure.status in effects, failure.status > 0))

    def _start(self, command: list[str], meeting_place: str) -> None:
        common = {**os.environ, LIFELINE: str(self._lifeline)}
        if self._options.distributed_args:
            launcher = [sys.executable, "-m", "paddle.distributed.launch", *self._launcher_flags(meeting_place)]
            common |= {"OMP_NUM_THREADS": str(usable_cores())}
            self._processes[self._own_ranks[0]] = subprocess.Popen([*launcher, *command], env=common)
            return
        ranks, on_gpus = self._per_node * self._options.nnodes, rank_environment.usable_gpus() > 0
        for rank in self._own_ranks:
            with log_file(self._logs, rank).open("ab") as log:
                self._processes[rank] = subprocess.Popen(
                    [sys.executable, *command],
                    env=common
                    | rank_environment.environment_of_rank(rank, ranks, self._per_node, meeting_place, on_gpus),
                    stdin=subprocess.DEVNULL if rank else None,
                    stdout=log if rank else None,
                    stderr=log if rank else None,
                )

    def _launcher_flags(self, meeting_place: str) -> list[str]:
        """The user's come last, and win."""
        options, own = self._options, shlex.split(self._options.distributed_args)
        flags = ["--log_dir", str(self._scratch / "launcher")]
        if options.nproc_per_node:
            flags += ["--nproc_per_node", str(options.nproc_per_node)]
        if options.nnodes > 1:
            flags += ["--nnodes", str(options.nnodes), "--rank", str(options.node_rank), "--master", meeting_place]
        spans_machines = any(word.startswith(("--ips", "--master", "--nnodes")) for word in own)
        if meeting_place.startswith(LOOPBACK) and not spans_machines:
            flags += ["--host", LOOPBACK]
        return flags + own

    def _wait(self) -> None:
        deadline = math.inf
        while True:
            own = [process.poll() for process in self._processes.values()]
            looks = self._nodes.gather([own, time.monotonic() > deadline, self._signal])
            statuses = [status for node, _, _ in looks for status in node]
            if None not in statuses or any(is_late for _, is_late, _ in looks):
                return
            if any(statuses):
                deadline = min(deadline, time.monotonic() + _SECONDS_OF_GRACE)
            if not self._signal and (number := next(filter(None, (number for _, _, number in looks)), None)):
                self._pass_on(number)
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _pass_on(self, number: int, _frame: object = None) -> None:
        self._signal = self._signal or number
        if self._options.distributed_args and number == signal.SIGHUP:  # Paddle's launcher would just die
            number = signal.SIGTERM
        for process in list(self._processes.values()):
            process.send_signal(number)

    def _report(self, failures: list[_Failure], received: int | None) -> int:
        cause = failures[0]
        if received and cause.status not in (1, USER_ERROR_STATUS, -signal.SIGKILL):
            return 128 + received
        is_on_the_terminal = cause.rank == 0 and self._options.node_rank == 0
        if cause.status > 128 or (is_on_the_terminal and cause.status == USER_ERROR_STATUS):
            return cause.status
        who = "Paddle's launcher" if self._options.distributed_args else f"Rank {cause.rank}"
        how = (
            f"was killed by {signal.Signals(-cause.status).name}"
            if cause.status < 0
            else f"failed with status {cause.status}"
        )
        hint = " If nobody sent that, the machine ran out of memory." if cause.status == -signal.SIGKILL else ""
        log = f" Its log ends:\n{cause.last_lines}" if cause.last_lines and not is_on_the_terminal else ""
        logger.error(f"{who} {how}, so all ranks were stopped.{hint}{log}")
        return 128 - cause.status if cause.status < 0 else cause.status

    def _last_lines(self, rank: int) -> str:
        with suppress(OSError), log_file(self._logs, rank).open("rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - _BYTES_READ, 0))
            return "\n".join(f"    {line}" for line in log.read().decode(errors="replace").splitlines()[-_LINES_SHOWN:])
        return ""


def follow_the_supervisor() -> None:
    """In a rank: if the supervisor is killed, stop as on SIGTERM, so that nothing is lost and nothing is left."""

    def watch(path: str) -> None:
        with suppress(FileNotFoundError):
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # or it would wait for a supervisor that is gone
            os.set_blocking(descriptor, True)
            os.read(descriptor, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    if path := os.environ.get(LIFELINE):
        threading.Thread(target=watch, args=[path], daemon=True).start()


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as server:
        return int(server.getsockname()[1])
