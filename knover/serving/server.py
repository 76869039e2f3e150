"""Starting and stopping the server. HTTP has a thread of its own, and the main thread decodes."""

import gc
import ipaddress
import logging
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from knover.common.errors import UserError, counted
from knover.common.signals import SECONDS_OF_ECHO
from knover.config.options import Options
from knover.runtime.ranks import Ranks
from knover.serving.app import error_response, make_app
from knover.serving.connections import BACKLOG, HttpServer
from knover.serving.options import ServerOptions
from knover.serving.scheduler import Scheduler

logger = logging.getLogger(__name__)

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_SECONDS_FOR_LAST_RESPONSES = 2
_SECONDS_TO_WAIT_FOR_THE_GIL = 0.0002
"""A decoding step gives it up dozens of times. Beside a busy thread, Python's 5 ms would be lost at each."""


def serve(listener: socket.socket | None, scheduler: Scheduler, options: Options) -> None:
    """Serve until a signal arrives. Only rank 0 has a `listener`."""
    gc.freeze()  # a full collection would go through all of Paddle's objects, and hold up every request
    sys.setswitchinterval(_SECONDS_TO_WAIT_FOR_THE_GIL)
    ranks = scheduler.task.ranks
    if listener:
        _serve(listener, scheduler, ranks, options)
    else:
        _follow_rank_0(scheduler, ranks)


def _follow_rank_0(scheduler: Scheduler, ranks: Ranks) -> None:
    """Decode what rank 0 says, until it says to stop."""
    # Never restored: this rank's copy of a signal may arrive after rank 0 has already acted on its own copy.
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    ranks.barrier()
    scheduler.run(lambda: False)


@contextmanager
def _explaining_address_errors(options: ServerOptions) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"Cannot listen on {options.host}, port {options.port}: {error}. Change host or port."
        ) from None


def bind(options: ServerOptions) -> socket.socket:
    with _explaining_address_errors(options):
        family, kind, protocol, _, address = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    return listener


def exposure_warning(address: str, has_key: bool) -> str | None:
    if has_key or ipaddress.ip_address(address).is_loopback:
        return None
    return f"Anyone who can reach {address} can use this server. Set api_key, or host=127.0.0.1."


def http_server(scheduler: Scheduler, options: Options, listening_address: str) -> HttpServer:
    app = make_app(scheduler, options, listening_address)
    return HttpServer(app, options.of(ServerOptions), scheduler.metrics, partial(error_response, options))


def _serve(listener: socket.socket, scheduler: Scheduler, ranks: Ranks, options: Options) -> None:
    own = options.of(ServerOptions)
    address, port = listener.getsockname()[:2]
    server = http_server(scheduler, options, address)
    http_thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    signal_times: list[float] = []

    def start_draining(_number: int, _frame: object) -> None:
        """Take no new requests, and finish those that were accepted."""
        signal_times.append(time.monotonic())
        scheduler.is_draining = True
        server.should_exit = True

    def should_stop() -> bool:
        if not http_thread.is_alive():
            return True
        if not signal_times:
            return False
        was_asked_again = signal_times[-1] - signal_times[0] > SECONDS_OF_ECHO
        return was_asked_again or time.monotonic() - signal_times[0] > own.drain_seconds

    ranks.barrier()  # from here on, the other ranks ignore signals
    for number in _SIGNALS:
        signal.signal(number, start_draining)
        signal.siginterrupt(number, False)  # Paddle takes an interrupted read for a lost rank
    with _explaining_address_errors(own):  # a server that was quicker to load may have the port now
        listener.listen(BACKLOG)
    http_thread.start()
    _announce(address, port, own)

    scheduler.run(should_stop)
    if not server.should_exit:
        raise RuntimeError("The HTTP thread has ended.")
    unfinished = sum(scheduler.status().values())
    if unfinished and http_thread.is_alive():
        logger.warning(f"{counted(unfinished, 'request')} did not finish in time, and got 503.")
    http_thread.join(_SECONDS_FOR_LAST_RESPONSES)
    logger.info("The server has stopped.")


def _announce(address: str, port: int, options: ServerOptions) -> None:
    if warning := exposure_warning(address, has_key=bool(options.api_key)):
        logger.warning(warning)
    host = f"[{address}]" if ":" in address else address
    logger.info(f"Serving on http://{host}:{port} : a chat page, /v1/chat/completions and /api/{options.api_name}.")
