"""Real servers on loopback: through job.sh, or on threads of this process."""

import json
import re
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager
from typing import NamedTuple

import httpx
import openai

from knover.commands.building import build_generator
from knover.serving.options import ServerOptions
from knover.serving.scheduler import Scheduler
from knover.serving.server import bind, http_server
from tests.support import environment, job_command, plan, restore_sigint, until, write_conf

_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # httpx would load every certificate for each request


class Server(NamedTuple):
    url: str
    process: subprocess.Popen = None
    log: object = None
    scheduler: Scheduler = None

    def client(self, key="none"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def post(self, path="/v1/chat/completions", **request):
        return httpx.post(self.url + path, timeout=120, trust_env=False, verify=_NO_TLS, **request)

    def get(self, path, **request):
        return httpx.get(self.url + path, timeout=120, trust_env=False, verify=_NO_TLS, **request)

    def connect(self, first_bytes=b""):
        connection = socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), timeout=120)
        connection.sendall(first_bytes)
        return connection

    def wait_for(self, **status):
        until(lambda: status.items() <= self.get("/health").json().items())


def serving(folder, scripts="single_gpu", conf=None, **options):
    conf = conf or write_conf(folder / "server.conf", "run_server", folder=scripts)
    return started(job_command(conf, **options, port=0), folder)


@contextmanager
def started(command, folder, **extra_environment):
    log = folder / "server.log"
    with log.open("w") as file:
        process = subprocess.Popen(
            command,
            stdout=file,
            stderr=file,
            env=environment(**extra_environment),
            cwd=folder,
            preexec_fn=restore_sigint,
        )
    try:
        until(lambda: "Serving on" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield Server(re.search(r"Serving on (\S+)", log.read_text())[1], process, log)
    finally:
        process.terminate()
        process.wait(120)
    assert "Traceback" not in log.read_text(), log.read_text()


@contextmanager
def serving_in_process(**options):
    """Far quicker to start. It has no signals and no log file."""
    job = plan("run_server", **options, port=0)
    own = job.options.of(ServerOptions)
    task = build_generator(job)
    scheduler = Scheduler(task, job.partner and build_generator(job.partner, beside=task), own)
    with bind(own) as listener:
        address, port = listener.getsockname()
        listener.listen()
        http = http_server(scheduler, job.options, address)
        threads = [
            threading.Thread(target=http.run, args=([listener],), daemon=True),
            threading.Thread(target=scheduler.run, args=(lambda: http.should_exit,), daemon=True),
        ]
        for thread in threads:
            thread.start()
        try:
            yield Server(f"http://{address}:{port}", scheduler=scheduler)
        finally:
            http.should_exit = True
            for thread in threads:
                thread.join(120)


def raw_request(path="/v1/chat/completions", **body):
    content = json.dumps({"messages": messages("Hi!"), **body}).encode()
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content


def messages(*turns):
    return [
        {"role": ("assistant", "user")[(len(turns) - index) % 2], "content": turn} for index, turn in enumerate(turns)
    ]
