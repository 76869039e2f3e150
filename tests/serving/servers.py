"""Real servers on loopback, through job.sh."""

import re
import subprocess
from contextlib import contextmanager
from typing import NamedTuple

import httpx
import openai

from tests.support import environment, job_command, restore_sigint, until, write_conf


class Server(NamedTuple):
    url: str
    process: subprocess.Popen
    log: object

    def client(self, key="none"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def post(self, path="/v1/chat/completions", **request):
        return httpx.post(self.url + path, timeout=120, trust_env=False, **request)

    def wait_for(self, **status):
        until(lambda: status.items() <= httpx.get(f"{self.url}/health", timeout=120, trust_env=False).json().items())


@contextmanager
def serving(folder, scripts="single_gpu", conf=None, **options):
    conf, log = conf or write_conf(folder / "server.conf", "run_server", folder=scripts), folder / "server.log"
    with log.open("w") as file:
        command = job_command(conf, **options, port=0)
        process = subprocess.Popen(
            command, stdout=file, stderr=file, env=environment(), cwd=folder, preexec_fn=restore_sigint
        )
    try:
        until(lambda: "Serving on" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield Server(re.search(r"Serving on (\S+)", log.read_text())[1], process, log)
    finally:
        process.terminate()
        process.wait(120)
    assert "Traceback" not in log.read_text(), log.read_text()


def messages(*turns):
    return [
        {"role": ("assistant", "user")[(len(turns) - index) % 2], "content": turn} for index, turn in enumerate(turns)
    ]
