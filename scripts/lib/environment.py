"""Checks this Python against requirement files, or installs them into the checkout's .venv.

Usage: environment.py check|install FILE...
It runs before anything is installed, so it uses the standard library alone.
"""

from __future__ import annotations

import fcntl
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
VENV = ROOT / ".venv"
OLDEST_PYTHON, NEWEST_PYTHON = (3, 10), (3, 13)


def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def provider(requirement: str) -> metadata.Distribution | None:
    """The installed package that meets a requirement. Paddle's GPU build counts as Paddle."""
    name = re.split("[<>=]", requirement)[0]
    for alias in (name, "paddlepaddle-gpu") if name == "paddlepaddle" else (name,):
        for found in metadata.distributions(name=alias):
            bounds = re.findall(r"(>=|<)([\d.]+)", requirement)
            if all((numbers(found.version) >= numbers(bound)) == (sign == ">=") for sign, bound in bounds):
                return found
            break
    return None


def unmet(requirements: list[str]) -> list[str]:
    return [requirement for requirement in requirements if not provider(requirement)]


def make_venv(requirements: list[str]) -> None:
    if not OLDEST_PYTHON <= sys.version_info[:2] <= NEWEST_PYTHON:
        sys.exit(f"error: knover needs Python 3.10 to 3.13, and {sys.executable} is {sys.version.split()[0]}.")
    subprocess.run([sys.executable, "-m", "venv", str(VENV)], check=True)
    # A Paddle that is already there may be the GPU build, so it is borrowed and never replaced.
    paddle = next((provider(item) for item in requirements if item.startswith("paddlepaddle")), None)
    if paddle:
        site_packages = next(VENV.glob("lib/python*/site-packages"))
        (site_packages / "borrowed_paddle.pth").write_text(f"{paddle.locate_file('')}\n")


def install(files: list[str], requirements: list[str]) -> None:
    python = str(VENV / "bin" / "python")
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # two jobs may start at once
        print(f"Some dependencies are missing. Installing them into {VENV}; this happens once.", flush=True)
        if not (VENV / "bin" / "pip").exists():
            make_venv(requirements)
        missing = subprocess.run([python, __file__, "list", *files], check=True, capture_output=True, text=True)
        if missing.stdout.split():
            subprocess.run([python, "-m", "pip", "install", "--quiet", *missing.stdout.split()], check=True)


def main(command: str, *files: str) -> None:
    requirements = [line for name in files for line in (ROOT / name).read_text().split()]
    if command == "check":
        sys.exit(sys.version_info < OLDEST_PYTHON or bool(unmet(requirements)))
    if command == "list":
        print(*unmet(requirements))
        return
    try:
        install(list(files), requirements)
    except (subprocess.CalledProcessError, OSError) as error:
        sys.exit(
            f"error: the installation failed: {error}\nInstall {' and '.join(files)} yourself, and set KNOVER_PYTHON."
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
