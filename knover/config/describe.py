"""The options in words, for --help and the reference page."""

import shutil
import textwrap

from knover.config.jobs import Job
from knover.config.options import GROUPS, SPECS
from knover.config.schema import Spec, as_text


def default_text(spec: Spec) -> str:
    return "required" if spec.required else as_text(spec.default) or "unset"


def explanation(spec: Spec) -> str:
    sentences = [spec.help]
    if spec.allowed:
        sentences.append(f"One of: {' | '.join(spec.allowed)}.")
    if spec.aliases:
        sentences.append(f"Also called {', '.join(spec.aliases)}.")
    return " ".join(sentences)


def help_text(job: Job, usage: str) -> str:
    width = min(shutil.get_terminal_size().columns, 110)
    lines = [f"usage: {usage} [--name value ...]", "", job.summary]
    for group in GROUPS:
        specs = [spec for spec in SPECS.values() if spec.owner is group and spec.applies_to(job)]
        if specs:
            lines += ["", f"{group.__doc__}:"]
        for spec in specs:
            default = default_text(spec)
            if job.name in spec.conf_defaults:
                default += f"; {as_text(spec.conf_defaults[job.name])} in a conf"
            lines.append(f"  --{spec.name} {spec.kind.__name__.upper()}  ({default})")
            lines += textwrap.wrap(explanation(spec), width, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)
