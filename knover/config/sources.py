"""Where settings come from: flags, and the conf that our shell scripts have sourced."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from knover.common.errors import Findings, did_you_mean, excerpt, nearest
from knover.common.paths import knover_checkout_around, search_folders
from knover.config.jobs import REPLY_JOBS, Job, all_jobs
from knover.config.options import INACTIVE_NAMES, SPECS_BY_ANY_NAME
from knover.config.settings import COMMAND_LINE, Setting, YamlSettings

_ARGS_VARIABLES = ("train_args", "eval_args", "infer_args", "save_args")
_RERANKER_FLAGS = {"attention_style": "attention_style", "config_path": "nsp_config_path"}
"""Knover's confs describe the reranker with these flags in save_args. The values are our options for them."""
_SELECTION_VARIABLES = ("src_infer_file", "knowledge_infer_file", "src_save_name", "knowledge_save_name")
_SHELL_VARIABLES = ("job_script", *_ARGS_VARIABLES, *_SELECTION_VARIABLES)
_TYPO_SIMILARITY = 0.8
_MAY_BE_SECRET = re.compile(r"(api[-_]?key|_TOKEN|secret|SECRET|password|PASSWORD|API[-_]?KEY)\b")


@dataclass
class Sources:
    settings: list[Setting] = field(default_factory=list)
    """Lowest precedence first."""
    from_script: bool = False
    """One of our shell scripts started the job, so `Spec.conf_defaults` hold."""
    conf: Path | None = None
    yaml: YamlSettings | None = None
    overrides: Mapping[str, str] = field(default_factory=dict)
    """The name=value words after the conf, including those that set the conf's own variables."""

    @property
    def input_folders(self) -> list[Path]:
        """Where a relative input path is looked for."""
        folders = []
        if self.conf:
            folders.append(self.conf.parent)
            if checkout := knover_checkout_around(self.conf):
                folders.append(checkout)
        if self.yaml:
            folders.append(self.yaml.path.parent)
        return search_folders(*folders)

    def last(self, name: str) -> str:
        """The text of the winning setting of this name, or nothing."""
        return next((setting.text for setting in reversed(self.settings) if setting.name == name), "")

    def command_with(self, **changes: str) -> str:
        """What to tell a user who should start the same job again with some options changed."""
        if not self.conf:
            return "Add " + shlex.join(f"--{name}={text}" for name, text in changes.items())
        words = [str(search_folders()[-1] / "scripts" / "local" / "job.sh"), str(self.conf)]
        for name, text in {**self.overrides, **changes}.items():
            words.append(f"{name}=..." if _MAY_BE_SECRET.search(f"{name}={text}") else f"{name}={text}")
        return f"Run: {shlex.join(words)}"


def job_named(name: str) -> Job:
    """Before the job is known, its name is empty. That gives a job that reads only what all jobs read."""
    job: Job = all_jobs().get(name, Job(name=""))
    return job


def read_settings(
    job_name: str,
    arguments: Sequence[str],
    environment: Mapping[str, str],
    findings: Findings,
    origin: str = COMMAND_LINE,
) -> Sources:
    """The conf and the flags, without the YAML file that they may name."""
    job = job_named(job_name)
    sources = Sources()
    # scripts/lib/launch.sh sets this, to an empty string if the environment stands in for a conf.
    if "KNOVER_CONF" in environment:
        conf = _Conf(environment, findings)
        sources = Sources(conf.settings(job), from_script=True, conf=conf.path, overrides=conf.overrides)
        checkout = conf.path and knover_checkout_around(conf.path)
        if checkout and checkout != Path.cwd():
            findings.notes.append(f"{conf.path} is Knover's, so its tokenizer, JSON and data come from {checkout}.")
    elif secret := environment.get(job.secret_variable):
        sources.settings.append(Setting(job.secret_variable, secret, "the environment"))
    sources.settings += parse_flags(arguments, origin, findings)
    return sources


def parse_flags(words: Sequence[str], origin: str, findings: Findings) -> list[Setting]:
    """`--name value` and `--name=value`. A value may start with one minus, as `-loss` does."""
    settings = []
    remaining = ["--lr" if word == "-lr" else word for word in reversed(words)]
    while remaining:
        word = remaining.pop()
        if not word.startswith("--"):
            shown = "a word (hidden, as it may be the API key)" if "api_key" in " ".join(words) else excerpt(word)
            findings.problems.append(
                f"{origin}: {shown} follows no flag. Write --name value, and quote a value that has spaces."
            )
            continue
        name, equals, text = word[2:].partition("=")
        has_value = bool(equals) or (bool(remaining) and not remaining[-1].startswith("--"))
        if has_value and not equals:
            text = remaining.pop()
        if name not in _known_names():
            hint = did_you_mean(name, _known_names(), "--") or " --help lists the flags."
            findings.problems.append(f"{origin}: there is no flag --{name}.{hint}")
        elif not has_value:
            findings.problems.append(f"{origin}: --{name} needs a value; a switch takes true or false.")
        else:
            settings.append(Setting(name, text, origin))
    return settings


def _known_names() -> tuple[str, ...]:
    return (*SPECS_BY_ANY_NAME, *INACTIVE_NAMES)


class _Conf:
    """A conf's variables, which the launch script exports along with their names."""

    def __init__(self, environment: Mapping[str, str], findings: Findings) -> None:
        self.path = Path(environment["KNOVER_CONF"]) if environment["KNOVER_CONF"] else None
        self._environment = environment
        self._findings = findings
        self._override_names = environment.get("KNOVER_OVERRIDES", "").split()
        self.overrides = {name: environment.get(name, "") for name in self._override_names}
        self._text = ""
        if self.path and self.path.is_file() and self.path.suffix.lower() not in (".yaml", ".yml"):
            self._text = self.path.read_text("utf-8", "replace")
        # The shell cannot tell that the conf set a variable which was in the environment already.
        assigned = re.findall(r"^\s*(?:export\s+)?(\w+)=", self._text, re.MULTILINE)
        self._conf_names = environment.get("KNOVER_CONF_VARIABLES", "").split() + assigned

    def settings(self, job: Job) -> list[Setting]:
        self._check_names()
        return self._variables() + self._args(job) + self._overrides()

    def _variables(self) -> list[Setting]:
        """Options that are inherited from the environment, and then those of the conf, which win."""
        inherited, from_conf = [], []
        for name in _known_names():
            value = self._environment.get(name)
            if not value or name in self._override_names:
                continue
            if name in self._conf_names:
                from_conf.append(Setting(name, value, str(self.path)))
            else:
                inherited.append(Setting(name, value, "the environment"))
        settings = inherited + from_conf
        self._check_aliases(settings)
        return settings

    def _check_aliases(self, settings: Sequence[Setting]) -> None:
        """Variables have no order, so two names of one option must agree."""
        first_spelling: dict[tuple[str, str], Setting] = {}
        for setting in settings:
            if spec := SPECS_BY_ANY_NAME.get(setting.name):
                other = first_spelling.setdefault((spec.name, setting.origin), setting)
                if other.text != setting.text:
                    self._findings.problems.append(
                        f"{setting.origin}: {other.name} and {setting.name} are one option with two values. Keep one."
                    )

    def _args(self, job: Job) -> list[Setting]:
        """The flags in this job's own variable, such as train_args."""
        variable = job.args_variable
        for_reranker = []
        if job.does(REPLY_JOBS):  # Knover exported the reranker first, with these flags
            for_reranker = [
                setting._replace(name=_RERANKER_FLAGS[setting.name])
                for setting in self._flags("save_args", Findings())
                if setting.name in _RERANKER_FLAGS
            ]
        for other in _ARGS_VARIABLES:
            if other == "save_args" and for_reranker:
                self._findings.notes.append(f"Of save_args, {job.name} reads only {' and '.join(_RERANKER_FLAGS)}.")
            elif other != variable and self._environment.get(other, "").strip():
                self._findings.notes.append(f"{other} does not apply: {job.name} reads {variable}.")
        return for_reranker + self._flags(variable, self._findings)

    def _flags(self, variable: str, findings: Findings) -> list[Setting]:
        text = self._environment.get(variable, "").replace("\\\n", " ")
        splitter = shlex.shlex(text, posix=True)
        splitter.whitespace_split = True
        splitter.commenters = ""  # a # or a backslash in a value is text
        splitter.escape = ""
        try:
            words = list(splitter)
        except ValueError:  # a lone quote mark is text, as it was in Knover
            words = text.split()
        return parse_flags(words, variable, findings)

    def _overrides(self) -> list[Setting]:
        """The name=value words after the conf."""
        return [Setting(name, text, COMMAND_LINE) for name, text in self.overrides.items() if name in _known_names()]

    def _check_names(self) -> None:
        """A conf may have variables of its own, so an unknown name there is only a warning, if it looks misspelt."""
        known = (*_known_names(), *_SHELL_VARIABLES)
        for name in dict.fromkeys(self._conf_names + self._override_names):
            is_used_by_conf = re.search(rf"\$[{{(]*{name}\b", self._text)
            if name in known or is_used_by_conf:
                continue
            match = nearest(name, known, _TYPO_SIMILARITY)
            if name not in self._override_names:
                # Beside batch_size, dial_batch_size is another setting and not a typo.
                if match and not (match in self._conf_names and f"_{match}_" in f"_{name}_"):
                    self._findings.warnings.append(f"{self.path}: {name} is not an option. Did you mean {match}?")
            elif match or not (name.isupper() or re.search(rf"\b{name}=", self._text)):
                self._findings.problems.append(
                    f"the command line: {name} is neither an option nor a variable that the conf uses."
                    + did_you_mean(name, known)
                )
