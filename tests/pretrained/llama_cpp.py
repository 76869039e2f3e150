"""llama.cpp's server on loopback, as the judge of GGUF files."""

import json
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

HAS_LLAMA_CPP = bool(shutil.which("llama-server"))
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class LlamaServer:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}"

    def call(self, route, **body):
        request = urllib.request.Request(self._url + route, json.dumps(body).encode() if body else None)
        with _DIRECT.open(request, timeout=600) as response:
            return json.loads(response.read().decode(errors="replace"))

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
    log = model_file.with_name("llama-server.log")
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            server = LlamaServer(port)
            while True:
                assert process.poll() is None, log.read_text(errors="replace")[-2000:]
                try:
                    server.call("/health")
                    break
                except (urllib.error.URLError, ConnectionError):
                    time.sleep(0.05)
            yield server
        finally:
            process.kill()
