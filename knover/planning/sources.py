"""Gathering a job's settings from its flags, its conf and its YAML file."""

from collections.abc import Mapping, Sequence

from knover.common.errors import Findings, UserError
from knover.common.paths import locate
from knover.compat.dialects import translate_yaml
from knover.config.options import SPECS_BY_ANY_NAME
from knover.config.settings import COMMAND_LINE
from knover.config.sources import Sources, job_named, read_settings


def read_sources(
    job_name: str,
    arguments: Sequence[str],
    environment: Mapping[str, str],
    findings: Findings,
    origin: str = COMMAND_LINE,
) -> Sources:
    """With an empty `job_name`, only what every job would read."""
    sources = read_settings(job_name, arguments, environment, findings, origin)
    yaml_config = sources.last("yaml_config")
    if not yaml_config:
        return sources
    overridden = {SPECS_BY_ANY_NAME[item.name].name for item in sources.settings if item.name in SPECS_BY_ANY_NAME}
    path = locate(yaml_config, sources.input_folders)
    sources.yaml = translate_yaml(job_named(job_name), path, overridden, findings)
    sources.settings = [*sources.yaml.settings, *sources.settings]
    if sources.yaml.has_problems and job_name:
        # Stop here: further checks would complain of options that the refused keys should have set.
        findings.raise_problems()
    return sources


def choose_job(arguments: Sequence[str], environment: Mapping[str, str]) -> str:
    """The job that run_mode names. Whatever is wrong with the settings is left for that job to report."""
    try:
        run_mode = read_sources("", arguments, environment, Findings()).last("run_mode")
        return str(SPECS_BY_ANY_NAME["run_mode"].parse(run_mode))
    except (UserError, ValueError):
        return "train"
