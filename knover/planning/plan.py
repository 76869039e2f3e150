"""Everything that a job needs, worked out and checked before Paddle loads."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from knover.checkpoint.opening import open_checkpoint
from knover.common.errors import Findings, UserError
from knover.common.lock import FolderLock
from knover.config.data_options import TokenizerOptions
from knover.config.degrees import Degrees
from knover.config.job_options import LoraOptions, ModelOptions
from knover.config.jobs import LIVE_JOBS
from knover.config.model_config import ModelConfig
from knover.config.options import SPECS_BY_ANY_NAME, Options
from knover.config.resolve import report_unused, resolve
from knover.config.settings import Setting
from knover.config.sources import Sources
from knover.data.builders.base import KNOWLEDGE_CUT
from knover.data.dataset import DataSet, Reader
from knover.data.dialogue import RowError
from knover.data.live import chat_dialogue, live_example
from knover.data.tokenizers.base import Tokenizer
from knover.planning import model_plan
from knover.planning.backend_plan import choose_backend
from knover.planning.data_plan import MAIN, data_sets, plan_files, plan_overlap_files
from knover.planning.document_plan import DocumentPlan, plan_documents
from knover.planning.job_spec import job_spec
from knover.planning.model_plan import ModelPlan
from knover.planning.option_checks import check_job, check_model_job, check_required
from knover.planning.rank_plan import plan_degrees
from knover.planning.reranker_plan import plan_reranker
from knover.planning.settling import settle
from knover.planning.starting_point import StartingPoint, find_starting_point
from knover.planning.weight_checks import check_added_tokens, check_frozen_weights
from knover.tasks.table import task_spec

_ROWS_TRIED = 20


@dataclass(frozen=True)
class Plan:
    options: Options
    start: StartingPoint
    tokenizer: Tokenizer
    architecture: ModelConfig | None
    """The data tools have none."""
    reranker: ModelPlan | None
    data_sets: Mapping[str, DataSet]
    input_folders: list[Path]
    degrees: Degrees
    overlap_paths: list[Path]
    partner: "Plan | None"
    """The other side of a self-chat."""
    reference: ModelPlan | None = None
    """A frozen second model that the task compares its own with."""
    documents: DocumentPlan = dataclasses.field(default_factory=DocumentPlan)
    encoder: "Plan | None" = None
    """The model that embedding_model names, if it is more than a sentence encoder."""

    @property
    def data(self) -> DataSet:
        return self.data_sets[MAIN]

    @property
    def validation_sets(self) -> dict[str, DataSet]:
        return {tag: data for tag, data in self.data_sets.items() if tag != MAIN}

    @property
    def model(self) -> ModelPlan:
        assert self.architecture
        return ModelPlan(self.options, self.architecture, self.tokenizer, self.start.checkpoint)


def make_plan(job: str, sources: Sources, lock: FolderLock, findings: Findings) -> Plan:
    """Raises one UserError with every problem that can be found."""
    given, folders = resolve(job, sources, findings), sources.input_folders
    found = None
    with findings.collecting():
        found = find_starting_point(given, sources, lock, findings)
    start = found or StartingPoint()
    options, config, tokenizer = settle(given, start, folders, findings)
    check_required(options, may_be_recorded=not found, findings=findings)

    if config:
        model_plan.check_architecture(options, config, findings)
    if tokenizer:
        model_plan.check_tokenizer(options, tokenizer, config, findings)
        model_plan.warn_of_example_tokenizer(options, sources, tokenizer, findings)
    if start.checkpoint:
        model_plan.check_weights(options, start.checkpoint, config, tokenizer, findings)
    reranker = None
    if options.ranking.nsp_init_params and (task_spec(options).decodes(options) or not options.model.task):
        with findings.collecting():
            reranker = plan_reranker(options, findings)
    documents = plan_documents(options, config, findings)
    check_job(options, findings)
    check_model_job(options, start, config, findings)
    degrees = plan_degrees(options, config, findings)
    check_frozen_weights(options, start, config, degrees, findings)
    if tokenizer:
        check_added_tokens(options, start, tokenizer, findings)
    if found and config and tokenizer and options.model.model:
        for model in filter(
            None, (ModelPlan(options, config, tokenizer, start.checkpoint), reranker, documents.reranker)
        ):
            with findings.collecting():
                choose_backend(options, model, degrees)
    reference = None
    if found and config and tokenizer:
        with findings.collecting():
            reference = model_plan.plan_reference(ModelPlan(options, config, tokenizer, start.checkpoint), findings)
    files = plan_files(options, config, folders, findings)
    overlap_paths = plan_overlap_files(options, folders, findings)
    findings.raise_problems()

    # With the options in order, try them on some real input.
    assert tokenizer
    sets = data_sets(options, tokenizer, config, files)
    for data in sets.values():
        with findings.collecting():
            list(islice(Reader(data, data.paths, is_quiet=True), _ROWS_TRIED))
    if options.job.does(LIVE_JOBS) and config:
        _try_a_chat(options, tokenizer, config, findings)
    findings.raise_problems()
    report_unused(options, sources, findings)
    partner = _plan_partner(options, sources, lock, findings)
    encoder = None
    if documents.encoder_task:
        settings = [Setting("init_params", options.retrieval.embedding_model, "embedding_model")]
        settings.append(Setting("task", documents.encoder_task, "embedding_model"))
        encoder = make_plan("load", Sources(settings), lock, Findings())
    return Plan(
        options,
        start,
        tokenizer,
        config,
        reranker,
        sets,
        folders,
        degrees,
        overlap_paths,
        partner,
        reference,
        documents,
        encoder,
    )


@dataclass(frozen=True)
class ToolPlan:
    """For the tools that need no tokenizer and no model."""

    options: Options
    paths: list[Path]
    overlap_paths: list[Path]


def make_tool_plan(job: str, sources: Sources, findings: Findings) -> ToolPlan:
    options = resolve(job, sources, findings)
    defaults = job_spec(options).defaults
    options = options.replace(**{name: value for name, value in defaults.items() if not options.is_given(name)})
    check_required(options, may_be_recorded=False, findings=findings)
    check_job(options, findings)
    files = plan_files(options, None, sources.input_folders, findings)
    overlap_paths = plan_overlap_files(options, sources.input_folders, findings)
    findings.raise_problems()
    report_unused(options, sources, findings)
    return ToolPlan(options, files.get(MAIN, []), overlap_paths)


def _try_a_chat(options: Options, tokenizer: Tokenizer, config: ModelConfig, findings: Findings) -> None:
    builder = task_spec(options).builder_factory(options)(tokenizer, options.records)
    try:
        _, cuts = live_example(builder, config, chat_dialogue(["Hi!"], ""))
    except RowError as error:
        findings.problems.append(f"A chat cannot start: {error}")
        return
    if KNOWLEDGE_CUT in cuts:
        findings.warnings.append("persona is longer than max_knowledge_len, and is cut.")


def _plan_partner(own: Options, sources: Sources, lock: FolderLock, findings: Findings) -> Plan | None:
    """A second model, which decodes and ranks as the first does. One in Knover's format also borrows its files."""
    option = job_spec(own).partner_option
    if not (option and own[option]):
        return None
    path = own[option]
    brings_files = "config_path" in open_checkpoint(option, path).options

    def is_shared(name: str) -> bool:
        spec = SPECS_BY_ANY_NAME.get(name)
        is_of_the_model = spec and (spec.is_recorded or spec.owner in (ModelOptions, TokenizerOptions, LoraOptions))
        return name == "system_prompt" or not (brings_files and is_of_the_model)

    settings = [setting for setting in sources.settings if is_shared(setting.name)]
    settings += [Setting("init_params", path, option), Setting(option, "", "")]
    theirs = Findings()
    try:
        yaml = None if brings_files else sources.yaml
        return make_plan(own.job.name, dataclasses.replace(sources, settings=settings, yaml=yaml), lock, theirs)
    except UserError as error:
        raise UserError(*(f"{option}: {problem}" for problem in error.problems)) from None
    finally:
        findings.warnings += theirs.warnings
