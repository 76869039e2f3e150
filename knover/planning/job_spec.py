"""What a job or tool tells planning and the launcher about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any

from knover.common.errors import Findings
from knover.config.jobs import Job
from knover.config.options import Options, declare_options


class Needs(IntEnum):
    """How much planning must open for a job. Each level includes those before it."""

    OPTIONS = 0
    TOKENIZER = 1
    MODEL = 2
    TRAINED_MODEL = 3


@dataclass(frozen=True, kw_only=True)
class JobSpec(Job):
    run: Callable[[Any], None] | None
    """Gets a ToolPlan if the job needs options only, and otherwise a Plan. None if no command line starts the job."""
    needs: Needs = Needs.OPTIONS
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Values for options that the user has not set."""
    check: Callable[[Options, Findings], None] | None = None
    """Adds whatever is wrong with the job's own options."""

    data_option: str = ""
    """The option that names the job's data."""
    reading: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `Reading` in which the job differs from others."""
    check_columns: Callable[[Path, set[str], Findings], None] | None = None
    """Adds whatever is wrong with the columns that a data file has."""

    writes_new_folder: bool = False
    """save_path must be set, and be new or empty."""
    prints_result: bool = False
    """Standard output is for the result, so the log goes to standard error."""
    needs_onnx: bool = False
    partner_option: str = ""
    """An option that names a second model, which is planned with the same settings."""

    def __post_init__(self) -> None:
        for group in self.options:
            declare_options(group)


def job_spec(options: Options) -> JobSpec:
    assert isinstance(options.job, JobSpec)
    return options.job
