"""The options in words, for --help and the reference page."""

import shutil
import textwrap

from knover.config.jobs import Job
from knover.config.most_used import most_used_by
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


def help_text(job: Job, usage: str, is_short: bool) -> str:
    """The options that most users need and, unless `is_short`, all the others in their groups."""
    lines = [f"usage: {usage} [--name value ...]", "", job.summary]
    most_used = most_used_by(job)
    lines += _section("The options that most users need", most_used, job)
    if most_used and is_short:
        return "\n".join([*lines, "", "--help lists all the options."])
    others = [spec for spec in SPECS.values() if spec.applies_to(job) and spec not in most_used]
    for group in GROUPS:
        lines += _section(str(group.__doc__), [spec for spec in others if spec.owner is group], job)
    if most_used:
        lines += ["", "-h lists only the options that most users need."]
    return "\n".join(lines)


def _section(title: str, specs: list[Spec], job: Job) -> list[str]:
    width = min(shutil.get_terminal_size().columns, 110)
    lines = ["", f"{title}:"] if specs else []
    for spec in specs:
        default = default_text(spec)
        if job.name in spec.conf_defaults:
            default += f"; {as_text(spec.conf_defaults[job.name])} in a conf"
        lines.append(f"  --{spec.name} {spec.kind.__name__.upper()}  ({default})")
        lines += textwrap.wrap(explanation(spec), width, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return lines
