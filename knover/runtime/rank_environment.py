"""What a launcher, ours or Paddle's, tells a rank. Reading it does not load Paddle."""

import json
import os
import re
import socket
from importlib import metadata
from pathlib import Path

LOOPBACK = "127.0.0.1"
PEER_LOST_STATUS = 75
"""The exit status of a rank that failed only because another one had."""
LIFELINE = "KNOVER_LIFELINE"
"""Set by our supervisor: a named pipe that ends when it does. Paddle's launcher would not pass a descriptor on."""
VERIFIED_FILES = "KNOVER_VERIFIED_FILES"
"""Set by our supervisor: a JSON list of the checkpoint files whose checksums it has just compared."""


def is_launched() -> bool:
    return "PADDLE_TRAINER_ID" in os.environ


def rank() -> int:
    return int(os.environ.get("PADDLE_TRAINER_ID", 0))


def world_size() -> int:
    return int(os.environ.get("PADDLE_TRAINERS_NUM", 1)) if is_launched() else 1


def local_size() -> int:
    return int(os.environ.get("PADDLE_LOCAL_SIZE", 1)) if is_launched() else 1


def verified_files() -> set[str]:
    """The files that a rank need not read to their end, as it would to compare their checksums itself."""
    try:
        return set(json.loads(Path(os.environ[VERIFIED_FILES]).read_bytes()))
    except (KeyError, FileNotFoundError):
        return set()


def usable_gpus() -> int:
    if not any(metadata.distributions(name="paddlepaddle-gpu")):
        return 0
    return count_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"), [path.name for path in Path("/dev").glob("nvidia*")])


def count_gpus(visible_devices: str | None, device_files: list[str]) -> int:
    if visible_devices is None:
        return sum(bool(re.fullmatch(r"nvidia\d+", name)) for name in device_files)
    names = visible_devices.replace(",", " ").split()
    if "-1" in names:  # CUDA ignores it and all that follow
        return names.index("-1")
    return len(names)


def environment_of_rank(index: int, ranks: int, per_node: int, master: str, on_gpus: bool) -> dict[str, str]:
    """The variables that make a process rank `index` of `ranks`. `master` is host:port."""
    host, port = master.split(":")
    variables = {
        "PADDLE_TRAINER_ID": index,
        "PADDLE_TRAINERS_NUM": ranks,
        "PADDLE_LOCAL_SIZE": per_node,
        "PADDLE_MASTER": master,
        # Paddle wants these two to exist. It connects through the master alone.
        "PADDLE_CURRENT_ENDPOINT": master,
        "PADDLE_TRAINER_ENDPOINTS": ",".join([master] * ranks),
        "PADDLE_DISTRI_BACKEND": "nccl" if on_gpus else "gloo",
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
    }
    if on_gpus:
        variables["FLAGS_selected_gpus"] = index % per_node
    return {name: str(value) for name, value in variables.items()}


def remove_environment_dumps() -> None:
    """Paddle's launcher writes the whole environment, with any secret in it, beside its logs."""
    if folder := os.environ.get("PADDLE_LOG_DIR"):
        os.environ.pop("PADDLE_BACKUP_ENV_PATH", None)  # or Paddle would look for its copy
        job = os.environ.get("PADDLE_JOB_ID", "default")
        for pattern in ("envlog.*", "backup_env.*.json", f"{job}.*.log"):
            for path in Path(folder).glob(pattern):
                path.unlink(missing_ok=True)


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as server:
        return int(server.getsockname()[1])
