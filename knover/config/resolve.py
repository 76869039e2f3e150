"""Parsing the settings that the user wrote into typed options."""

import os
from collections import defaultdict
from typing import Any

from knover.common.errors import Findings
from knover.common.paths import locate
from knover.config.jobs import MODEL_JOBS, all_jobs
from knover.config.options import INACTIVE_NAMES, SPECS, SPECS_BY_ANY_NAME, Options
from knover.config.sources import Sources


def resolve(job_name: str, sources: Sources, findings: Findings) -> Options:
    """What the user set, and defaults for the rest. A value that does not parse is a problem, and keeps its default."""
    job = all_jobs()[job_name]
    values: dict[str, Any] = {}
    if sources.from_script:
        values = {name: spec.conf_defaults[job.name] for name, spec in SPECS.items() if job.name in spec.conf_defaults}
    origins = {}
    # Of several settings of one option, the last wins.
    winners = {SPECS_BY_ANY_NAME[item.name].name: item for item in sources.settings if item.name in SPECS_BY_ANY_NAME}
    for name, setting in winners.items():
        spec = SPECS[name]
        if not setting.text:  # an empty value unsets the option
            continue
        origins[name] = setting.origin
        if not spec.applies_to(job):  # not parsed: the conf may use the name for something else
            continue
        try:
            value = spec.parse(setting.text)
        except ValueError as error:
            findings.problems.append(f"{setting.name} (from {setting.origin}): {error}")
            continue
        if spec.kind is str and name.endswith(("_path", "_dir", "_file", "_output")):
            value = os.path.expanduser(value)
        if spec.is_input_path:
            # Knover's dygraph branch names its weights without their ending.
            places = (locate(spelling, sources.input_folders) for spelling in (value, f"{value}.pdparams"))
            value = str(next(filter(os.path.exists, places), value))
        values[name] = value
    inline = None
    if sources.yaml and job.does(MODEL_JOBS):
        inline = sources.yaml.architecture
    return Options(job, origins=origins, inline_architecture=inline).replace(**values)


def report_unused(options: Options, sources: Sources, findings: Findings) -> None:
    """Name every setting that has no effect here, with the reason."""
    names_by_reason = defaultdict(list)
    explicit = {
        SPECS_BY_ANY_NAME[item.name].name
        for item in sources.settings
        if item.name in SPECS_BY_ANY_NAME and not item.is_implied
    }
    if options.run.run_mode not in ("", options.job.name):
        names_by_reason[f"job_script runs {options.job.name}"].append("run_mode")
    for name in options.origins:
        if name in explicit and (reason := options.why_unused(name)):
            names_by_reason[reason].append(name)
    for name in dict.fromkeys(setting.name for setting in sources.settings):
        if name in INACTIVE_NAMES:
            names_by_reason[INACTIVE_NAMES[name]].append(name)
    findings.note_unused(names_by_reason)
