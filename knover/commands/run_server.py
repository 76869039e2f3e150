"""The server job. HTTP has a thread of its own, and the main one decodes."""

import ipaddress
import logging
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import uvicorn

from knover.commands.building import build_task, report_cuts
from knover.common.errors import UserError
from knover.config.options import Options
from knover.config.server_options import ServerOptions
from knover.planning.plan import Plan
from knover.runtime import rank_environment
from knover.serving.app import make_app
from knover.serving.scheduler import Scheduler
from knover.tasks.dialog_generation import DialogGeneration
from knover.training.callbacks.signals import SECONDS_OF_ECHO

logger = logging.getLogger(__name__)

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_SECONDS_FOR_LAST_WORDS = 2


def run(plan: Plan) -> None:
    options = plan.options
    with ExitStack() as resources:
        # Before the model loads, so that a port in use is found at once.
        listener = resources.enter_context(_bind(options.server)) if rank_environment.rank() == 0 else None
        task = build_task(plan)
        assert isinstance(task, DialogGeneration)
        scheduler = Scheduler(task.engine, task.ranks, options.server)
        for number in _SIGNALS:
            resources.callback(signal.signal, number, signal.getsignal(number))
        if listener:
            _serve(listener, scheduler, options)
        else:
            for number in _SIGNALS:  # the first rank says when to stop
                signal.signal(number, signal.SIG_IGN)
            scheduler.run(lambda: False)
    report_cuts(task, task.engine.builder)


@contextmanager
def _explaining_address_errors(options: ServerOptions) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"Cannot listen on {options.host}, port {options.port}: {error}. Change host or port."
        ) from None


def _bind(options: ServerOptions) -> socket.socket:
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


def _serve(listener: socket.socket, scheduler: Scheduler, options: Options) -> None:
    config = uvicorn.Config(make_app(scheduler, options), log_config=None, access_log=False, lifespan="off", ws="none")
    server, signalled = uvicorn.Server(config), []

    def drain(_number: int, _frame: object) -> None:
        signalled.append(time.monotonic())
        scheduler.is_draining = server.should_exit = True

    def is_over() -> bool:
        is_urged = bool(signalled) and signalled[-1] - signalled[0] > SECONDS_OF_ECHO
        is_late = bool(signalled) and time.monotonic() - signalled[0] > options.server.drain_seconds
        return is_urged or is_late or not thread.is_alive()

    for number in _SIGNALS:
        signal.signal(number, drain)
    with _explaining_address_errors(options.server):  # a server that was quicker to load may have the port now
        listener.listen(config.backlog)
    address, port = listener.getsockname()[:2]
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    if warning := exposure_warning(address, bool(options.server.api_key)):
        logger.warning(warning)
    url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
    logger.info(f"Serving on {url} : a chat page, /v1/chat/completions and /api/{options.server.api_name}.")
    scheduler.run(is_over)
    if not server.should_exit:
        raise RuntimeError("The HTTP thread has ended.")
    if unfinished := sum(scheduler.status().values()) * thread.is_alive():
        logger.warning(f"{unfinished} requests were not finished in time, and got 503.")
    thread.join(_SECONDS_FOR_LAST_WORDS)
    logger.info("The server has stopped.")
