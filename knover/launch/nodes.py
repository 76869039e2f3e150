"""The supervisors of a job's machines, talking in lockstep through the first."""

import json
import socket
import time
from contextlib import ExitStack, suppress
from typing import IO, Any

from knover.common.errors import UserError
from knover.config.job_options import ParallelOptions
from knover.launch.logs import logger

_SECONDS_TO_MEET = 900
_SECONDS_TO_ANSWER = 20
_LONGEST_MESSAGE = 2**22
_GREETING = "knover"


class NodeLost(Exception):
    """Another machine's supervisor has gone."""


class Nodes:
    def __init__(self, options: ParallelOptions, resources: ExitStack) -> None:
        self._options = options
        self._resources = resources
        self._peers: dict[int, IO[bytes]] = {}
        if options.nnodes > 1:
            host, port = options.master.split(":")
            logger.info(f"Machine {options.node_rank} of {options.nnodes} waits for the others at {options.master}.")
            (self._join if options.node_rank else self._host)((host, int(port)), time.monotonic() + _SECONDS_TO_MEET)
        self.last_heard = time.monotonic()

    def gather(self, value: Any) -> list[Any]:
        """Every machine's value, as JSON."""
        if self._options.node_rank:
            self._send(0, value)
            values = list(self._receive(0))
        else:
            values = json.loads(json.dumps([value, *map(self._receive, sorted(self._peers))]))
            for node in self._peers:
                self._send(node, values)
        self.last_heard = time.monotonic()
        return values

    def _host(self, address: tuple[str, int], deadline: float) -> None:
        try:
            server = socket.create_server(address)
        except OSError as error:
            raise UserError(
                f"master: cannot listen at {self._options.master} ({error.strerror}). Name a free port here."
            ) from None
        if server.getsockname()[0].startswith("127.") and not address[0].startswith(("127.", "localhost")):
            logger.warning(f"master: here {address[0]} is loopback, which no other machine reaches. Use an IP address.")
        with server:
            while missing := sorted(set(range(1, self._options.nnodes)) - set(self._peers)):
                server.settimeout(max(deadline - time.monotonic(), 0.1))
                try:
                    peer = self._stream(server.accept()[0])
                except TimeoutError:
                    raise UserError(f"node_rank {missing} did not come. Start the same job on each machine.") from None
                with suppress(OSError, ValueError, TypeError):  # a stranger, such as a port scan
                    greeting, node, nodes = json.loads(peer.readline(_LONGEST_MESSAGE))
                    if greeting == _GREETING and (node not in missing or nodes != self._options.nnodes):
                        raise UserError(
                            f"A machine came as node_rank={node} of nnodes={nodes}. "
                            "Give each machine its own node_rank, and all the same nnodes."
                        )
                    if greeting == _GREETING:
                        self._peers[node] = peer
        for node in self._peers:
            self._send(node, _GREETING)

    def _join(self, address: tuple[str, int], deadline: float) -> None:
        while True:
            try:
                connection = socket.create_connection(address, _SECONDS_TO_ANSWER)
                break
            except OSError as error:
                if isinstance(error, socket.gaierror) or time.monotonic() > deadline:
                    raise UserError(
                        f"master: cannot reach {self._options.master} ({error}). Check it, and start node_rank=0 there."
                    ) from None
                time.sleep(0.2)
        self._peers[0] = self._stream(connection)
        self._send(0, [_GREETING, self._options.node_rank, self._options.nnodes])
        connection.settimeout(_SECONDS_TO_MEET)
        self._receive(0)  # all have come
        connection.settimeout(_SECONDS_TO_ANSWER)

    def _stream(self, connection: socket.socket) -> IO[bytes]:
        self._resources.enter_context(connection).settimeout(_SECONDS_TO_ANSWER)
        stream: Any = connection.makefile("rwb")
        self._resources.callback(_close, stream)
        return stream  # type: ignore[no-any-return]

    def _send(self, node: int, value: Any) -> None:
        try:
            self._peers[node].write(json.dumps(value).encode() + b"\n")
            self._peers[node].flush()
        except OSError:
            raise NodeLost(node) from None

    def _receive(self, node: int) -> Any:
        try:
            return json.loads(self._peers[node].readline(_LONGEST_MESSAGE))
        except (OSError, ValueError):
            raise NodeLost(node) from None


def _close(stream: IO[bytes]) -> None:
    with suppress(OSError):  # it flushes, perhaps to a peer that has gone
        stream.close()
