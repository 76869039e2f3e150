"""The servers of llama.cpp and Ollama on loopback, as the judges of GGUF exports."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

HAS_LLAMA_CPP = bool(shutil.which("llama-server"))
HAS_OLLAMA = bool(shutil.which("ollama"))
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}"

    def call(self, route, **body):
        request = urllib.request.Request(self._url + route, json.dumps(body).encode() if body else None)
        with _DIRECT.open(request, timeout=600) as response:
            return json.loads(response.read().decode(errors="replace"))


class LlamaServer(Server):
    def prompt_ids(self, messages):
        """What its chat route would feed the model: the file's own template, through the file's own tokenizer."""
        prompt = self.call("/apply-template", messages=messages)["prompt"]
        return self.call("/tokenize", content=prompt, add_special=True)["tokens"]

    def greedy_reply(self, messages, length):
        settings = {"n_predict": length, "temperature": 0, "cache_prompt": False, "return_tokens": True}
        return self.call("/completion", prompt=self.prompt_ids(messages), **settings)["tokens"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def llama_server(model_file, context=256):
    port = free_port()
    command = ["llama-server", "--model", str(model_file), "--host", "127.0.0.1", "--port", str(port), "--offline"]
    command += ["--ctx-size", str(context), "--parallel", "1", "--threads", "1", "--jinja", "--no-warmup"]
    command += ["--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"]
    with _serving(command, {}, model_file.with_name("llama-server.log"), LlamaServer(port), "/health") as server:
        yield server


@contextmanager
def ollama(modelfile):
    """A private Ollama server that has the Modelfile's model under the name `exported`."""
    port, home = free_port(), modelfile.parent.absolute() / "ollama"
    settings = {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "NO_PROXY": "127.0.0.1"}
    settings["OLLAMA_MODELS"] = str(home / "models")
    with _serving(
        ["ollama", "serve"], settings, modelfile.with_name("ollama.log"), Server(port), "/api/tags"
    ) as server:
        create = ["ollama", "create", "exported", "--file", modelfile]
        subprocess.run(create, env=os.environ | settings, check=True, capture_output=True)
        yield server


@contextmanager
def _serving(command, settings, log, server, ready_route):
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=os.environ | settings, stdout=output, stderr=output) as process,
    ):
        try:
            while True:
                assert process.poll() is None, log.read_text(errors="replace")[-2000:]
                try:
                    server.call(ready_route)
                    break
                except (urllib.error.URLError, ConnectionError):
                    time.sleep(0.05)
            yield server
        finally:
            process.terminate()
