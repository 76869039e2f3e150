"""Prints the option reference. Usage: python -m tools.option_reference > docs/options.md"""

from collections import defaultdict

from knover.config.describe import default_text, explanation
from knover.config.model_config import KEYS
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
    "pre_tokenize": "K",
    "pre_numericalize": "N",
    "merge_lora": "M",
    "export_hf": "X",
    "expand_embedding": "G",
    "build_tokenizer": "B",
    "split_data": "P",
    "convert_data": "V",
    "score_replies": "R",
    "compare": "D",
    "report": "H",
}
INTRODUCTION = """# Options

Generated from the option dataclasses by `python -m tools.option_reference`.

Each name is a conf variable (`name=value`) and a flag (`--name value`). Switches take `true t yes y 1 on` or
`false f no n 0 off`. An empty value unsets an option. [usage.md](usage.md#precedence) gives the order of precedence.

Jobs: **T** train, **E** evaluate, **I** infer, **C** chat, **S** self-chat, **W** the server, **L** knover.load,
**O** save_inference_model, **K** pre_tokenize, **N** pre_numericalize, **M** merge_lora, **X** export_hf,
**G** expand_embedding, **B** build_tokenizer, **P** split_data, **V** convert_data,
**R** score_replies, **D** compare, **H** report.
A checkpoint of ours records the options marked †, and supplies the architecture and the tokenizer's files."""


def row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def default_cell(spec: Spec) -> str:
    cell = f"`{default_text(spec)}`" if as_text(spec.default) else default_text(spec)
    in_confs = ", ".join(f"{LETTERS[job]} `{as_text(value)}`" for job, value in spec.conf_defaults.items())
    return f"{cell}; in a conf {in_confs}" if in_confs else cell


def page() -> str:
    lines = [INTRODUCTION]
    for group, kind in GROUPS.items():
        lines += ["", f"## {kind.__doc__}", "", row("Name", "Default", "Jobs", "Meaning"), row(*["---"] * 4)]
        for spec in SPECS.values():
            if spec.group == group:
                jobs = "".join(letter for job, letter in LETTERS.items() if job in spec.jobs)
                lines.append(
                    row(f"`{spec.name}`{' †' * spec.is_recorded}", default_cell(spec), jobs, explanation(spec))
                )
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
