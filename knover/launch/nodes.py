"""Messages between the supervisors of a job's machines (nodes): lines of JSON, relayed by node 0."""

import io
import json
import socket
import time
from contextlib import ExitStack, suppress
from typing import Any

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
    """Connects to the other machines. Every machine must then make the same calls in the same order."""

    def __init__(self, options: ParallelOptions, resources: ExitStack) -> None:
        self._options = options
        self._resources = resources
        self._peers: dict[int, io.BufferedRWPair] = {}
        if options.nnodes > 1:
            host, port = options.master.split(":")
            logger.info(f"Machine {options.node_rank} of {options.nnodes} waits for the others at {options.master}.")
            deadline = time.monotonic() + _SECONDS_TO_MEET
            if options.node_rank == 0:
                self._accept_the_others((host, int(port)), deadline)
            else:
                self._join((host, int(port)), deadline)
        self.last_heard = time.monotonic()

    def gather(self, value: Any) -> list[Any]:
        """Every machine's value, in the order of node_rank. Values travel as JSON, so a tuple arrives as a list."""
        values: list[Any]
        if self._options.node_rank == 0:
            values = [json.loads(json.dumps(value))]
            values += [self._receive(node) for node in sorted(self._peers)]
            for node in self._peers:
                self._send(node, values)
        else:
            self._send(0, value)
            values = self._receive(0)
        self.last_heard = time.monotonic()
        return values

    def broadcast(self, value: Any) -> Any:
        """The value of node 0."""
        return self.gather(value)[0]

    def _accept_the_others(self, address: tuple[str, int], deadline: float) -> None:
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
                try:
                    greeting, node, nnodes = json.loads(peer.readline(_LONGEST_MESSAGE))
                except (OSError, ValueError, TypeError):  # not one of ours: a port scan, for instance
                    continue
                if greeting != _GREETING:
                    continue
                if node not in missing or nnodes != self._options.nnodes:
                    raise UserError(
                        f"A machine came as node_rank={node} of nnodes={nnodes}. "
                        "Give each machine its own node_rank, and all the same nnodes."
                    )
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
        self._receive(0)  # node 0 answers when all have come
        connection.settimeout(_SECONDS_TO_ANSWER)

    def _stream(self, connection: socket.socket) -> io.BufferedRWPair:
        self._resources.enter_context(connection)
        connection.settimeout(_SECONDS_TO_ANSWER)
        stream = connection.makefile("rwb")
        self._resources.callback(_close, stream)
        return stream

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


def _close(stream: io.BufferedRWPair) -> None:
    with suppress(OSError):  # it flushes, perhaps to a peer that has gone
        stream.close()
