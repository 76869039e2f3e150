"""Loading a model into this process, and running a job in another."""

import os
import subprocess
import sys
from collections.abc import Mapping

from knover.api.chatbot import Chatbot, logger
from knover.commands.building import build_task
from knover.common.errors import USER_ERROR_STATUS, Findings, UserError
from knover.common.lock import FolderLock
from knover.common.paths import BUNDLED
from knover.config.decoding_options import DecodingOptions
from knover.config.options import LIST_SEPARATORS
from knover.config.schema import as_text
from knover.decoding.overrides import JSON_OPTIONS, as_option_value
from knover.decoding.overrides import overrides as decoding_overrides
from knover.planning.plan import make_plan
from knover.planning.plugins import read_with_plugins
from knover.runtime import device


def load(model: str | os.PathLike[str], /, **options: object) -> "Chatbot":
    """Load a checkpoint, a Hugging Face folder or a name on the hub. `options` are those of docs/options.md.

    Raises UserError for whatever the caller can mend.
    """
    if not isinstance(model, str | os.PathLike):
        raise UserError(f"model must be a path or a name on the hub, not {type(model).__name__}.")
    stated, implied = decoding_overrides(options, DecodingOptions())
    findings, options = Findings(), implied | stated
    flags = [f"--{_setting(name, value)}" for name, value in {"init_params": os.fspath(model), **options}.items()]
    sources = read_with_plugins("load", flags, {}, findings, origin="knover.load")
    plan = make_plan("load", sources, FolderLock(), findings)
    for message in (*findings.warnings, *findings.notes):
        logger.warning(message)
    device.start(needs_paddle=False)
    return Chatbot(build_task(plan))


def run(conf: str | os.PathLike[str], /, **overrides: object) -> None:
    """Run a conf or a YAML file as job.sh does, in a process of its own, and wait for it.

    Raises UserError with the job's errors, or CalledProcessError if it ends in another way.
    """
    settings = [_setting(name, value) for name, value in overrides.items()]
    command = ["bash", str(BUNDLED / "scripts" / "local" / "job.sh"), os.fspath(conf)]
    environment, problems = {**os.environ, "KNOVER_PYTHON": sys.executable}, []
    with subprocess.Popen([*command, *settings], env=environment, stderr=subprocess.PIPE, errors="replace") as job:
        assert job.stderr
        try:
            for line in job.stderr:
                sys.stderr.write(line)
                if line.startswith("error: "):
                    problems.append(line.removeprefix("error: ").rstrip())
        except KeyboardInterrupt:
            job.terminate()
            sys.stderr.write(job.stderr.read())  # until training has saved
            raise
    if job.returncode == USER_ERROR_STATUS and problems:
        raise UserError(*problems)
    if job.returncode:
        raise subprocess.CalledProcessError(job.returncode, command)


def _setting(name: str, value: object) -> str:
    if name in JSON_OPTIONS:
        value = as_option_value(value)
    if isinstance(value, list | tuple) and name in LIST_SEPARATORS:
        value = LIST_SEPARATORS[name].join(map(as_text, value))
    if isinstance(value, list | tuple | set | Mapping):
        raise UserError(f"{name}: expected one value, found a {type(value).__name__}.")
    return f"{name}={as_text(value)}"
