"""llama.cpp as a peer: its programs, a chat model's GGUF files, and its server on loopback.

LLAMA_CPP names the folder with llama-server and llama-quantize. Without it, they are looked for on PATH.
Build them with `cmake -DGGML_NATIVE=ON`. Some packaged builds use no vector instructions beyond SSE3, and are refused.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from knover.runtime.device import usable_cores
from knover.runtime.rank_environment import free_port
from tools.benchmark.workloads import process_mb

_START_SECONDS = 120
_POLL_SECONDS = 0.005
_CLIENT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(name: str) -> str:
    path = shutil.which(name, path=os.environ.get("LLAMA_CPP"))
    if not path:
        sys.exit(f"{name} was not found. Build llama.cpp with -DGGML_NATIVE=ON, and set LLAMA_CPP to its bin folder.")
    return path


def require_native_build(log: str) -> None:
    """`log` is what one of llama.cpp's programs printed as it started."""
    system_info = re.search(r"system_info:.*", log)
    if not system_info:
        sys.exit(f"llama.cpp did not print its system information:\n{log}")
    if not re.search(r"\b(AVX2|NEON) = 1", system_info[0]):
        sys.exit(f"This llama.cpp has no AVX2, so it is no fair peer. Build it with -DGGML_NATIVE=ON. {system_info[0]}")


def gguf_file(model: str, kind: str, folder: Path) -> Path:
    """A chat model as F32, or as one of llama-quantize's types, such as Q8_0. It is kept in `folder`."""
    path = folder / f"{Path(model).name}-{kind}.gguf"
    if path.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        made = Path(scratch, "export", "model.gguf")
        if kind == "F32":
            flags = [f"--init_params={model}", "--gguf_type=f32", f"--save_path={made.parent}"]
            command = [sys.executable, "-m", "knover.tools.export_gguf", *flags]
        else:
            made.parent.mkdir()
            command = [program("llama-quantize"), str(gguf_file(model, "F32", folder)), str(made), kind]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            sys.exit(f"{path.name} could not be made:\n{result.stderr}")
        made.rename(path)
    return path


class Server:
    """llama-server with as many threads as we use. Use it in a `with`, which waits until it is ready and ends it."""

    def __init__(self, gguf: Path, flags: Sequence[str] = ()) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._command = [program("llama-server"), "--model", str(gguf), "--threads", str(usable_cores())]
        self._command += ["--host", "127.0.0.1", "--port", str(port), *flags]
        self._command += ["--verbosity", "4"]  # for its system information; nothing is logged for each token

    def __enter__(self) -> "Server":
        self._log = tempfile.NamedTemporaryFile()
        began = time.perf_counter()
        self._process = subprocess.Popen(self._command, stdout=self._log, stderr=self._log)
        try:
            while not self._is_ready():
                if self._process.poll() is not None or time.perf_counter() - began > _START_SECONDS:
                    sys.exit(f"llama-server did not start:\n{self.log()}")
                time.sleep(_POLL_SECONDS)
            self.start_seconds = time.perf_counter() - began
            require_native_build(self.log())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        self._log.close()

    def post(self, route: str, body: dict[str, Any]) -> Any:
        request = urllib.request.Request(self.url + route, json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        with _CLIENT.open(request) as response:
            return json.load(response)

    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def peak_mb(self) -> float:
        return process_mb(self._process.pid)

    def _is_ready(self) -> bool:
        try:
            _CLIENT.open(f"{self.url}/health").close()
        except OSError:
            return False
        return True
