"""Prints the option reference. Usage: python -m tools.option_reference > docs/options.md"""

from collections import defaultdict

from knover.config.describe import default_text, explanation
from knover.config.jobs import EVERY_JOB, all_jobs
from knover.config.model_config import KEYS
from knover.config.most_used import MOST_USED
from knover.config.options import GROUPS, INACTIVE_NAMES, SPECS
from knover.config.schema import Spec, as_text

LETTERS = {
    "train": "T",
    "evaluate": "E",
    "infer": "I",
    "interact": "C",
    "self_chat": "S",
    "run_server": "W",
    "load": "L",
    "save_inference_model": "O",
}
INTRODUCTION = """# Options

Generated from the option dataclasses by `python -m tools.option_reference`.

Each name is a conf variable (`name=value`) and a flag (`--name value`). Switches take `true t yes y 1 on` or
`false f no n 0 off`. An empty value unsets an option. [usage.md](usage.md#precedence) gives the order of precedence.

Jobs: **T** train, **E** evaluate, **I** infer, **C** chat, **S** self-chat, **W** the server, **L** knover.load,
**O** save_inference_model. Tools are named.
A checkpoint of ours records the options marked †, and supplies the architecture and the tokenizer's files."""


def row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def default_cell(spec: Spec) -> str:
    cell = f"`{default_text(spec)}`" if as_text(spec.default) else default_text(spec)
    in_confs = ", ".join(f"{LETTERS[job]} `{as_text(value)}`" for job, value in spec.conf_defaults.items())
    return f"{cell}; in a conf {in_confs}" if in_confs else cell


def jobs_cell(spec: Spec) -> str:
    """The jobs that many options share are letters, and the tools are named."""
    names = [name for name, job in all_jobs().items() if spec.applies_to(job)]
    if spec.jobs == EVERY_JOB:
        return "all" if len(names) == len(all_jobs()) else "all but L"
    letters = "".join(LETTERS[name] for name in names if name in LETTERS)
    return ", ".join(filter(None, [letters, *(name for name in names if name not in LETTERS)]))


def table(title: str, specs: list[Spec]) -> list[str]:
    lines = ["", f"### {title}", "", row("Name", "Default", "Jobs", "Meaning"), row(*["---"] * 4)]
    for spec in specs:
        name = f"`{spec.name}` †" if spec.is_recorded else f"`{spec.name}`"
        lines.append(row(name, default_cell(spec), jobs_cell(spec), explanation(spec)))
    return lines


def page() -> str:
    all_jobs()
    others = dict(SPECS)
    lines = [INTRODUCTION, "", "## The options that most users need"]
    for title, names in MOST_USED.items():
        lines += table(title, [others.pop(name) for name in names])
    lines += ["", "## All other options"]
    for group in GROUPS:
        if specs := [spec for spec in others.values() if spec.owner is group]:
            lines += table(str(group.__doc__), specs)
    lines += [
        "",
        "## Keys of the architecture JSON",
        "",
        "The JSON may also set the options for heads, and then outranks them.",
        "",
    ]
    lines += [row("Key", "Default", "Meaning"), row(*["---"] * 3)]
    lines += [row(f"`{name}`", default_cell(spec), explanation(spec)) for name, spec in KEYS.items()]
    names_by_reason = defaultdict(list)
    for name, reason in INACTIVE_NAMES.items():
        names_by_reason[reason].append(f"`{name}`")
    lines += ["", "## Accepted, and reported as not applying", ""]
    lines += [f"- {', '.join(names)}: {reason}." for reason, names in names_by_reason.items()]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())
