"""The documents of a job, and the models that search them, checked without Paddle."""

import re
from dataclasses import dataclass

from knover.checkpoint.opening import open_checkpoint
from knover.common.errors import Findings
from knover.config.document_options import NO_ENCODER
from knover.config.jobs import TRAIN
from knover.config.model_config import ModelConfig
from knover.config.options import Options
from knover.planning.model_plan import ModelPlan, has_room_for_knowledge
from knover.planning.reranker_plan import plan_reranker
from knover.retrieval.corpus import find_documents
from knover.retrieval.entries import EntryFields
from knover.tasks.table import model_in, task_spec


@dataclass(frozen=True)
class DocumentPlan:
    reranker: ModelPlan | None = None
    encoder_task: str = ""
    """If embedding_model names a model that is more than a sentence encoder: the task of the job that loads it."""


def plan_documents(options: Options, config: ModelConfig | None, findings: Findings) -> DocumentPlan:
    own, reranker, encoder_task = options.retrieval, None, ""
    if own.embedding_model not in ("", NO_ENCODER):
        with findings.collecting():
            checkpoint = open_checkpoint("embedding_model", own.embedding_model)
            stored = model_in(checkpoint)
            if stored and stored.has_encoder and "config_path" in checkpoint.options:
                encoder_task = stored.encoder_task or stored.task
    if own.documents:
        _check_documents(options, config, findings)
        if own.passage_reranker:
            with findings.collecting():
                reranker = plan_reranker(options, findings, "passage_reranker")
    return DocumentPlan(reranker, encoder_task)


def _check_documents(options: Options, config: ModelConfig | None, findings: Findings) -> None:
    own = options.retrieval
    with findings.collecting():
        find_documents(own.documents)
    with findings.collecting():
        EntryFields(own.document_fields)
    try:
        "".encode(own.document_encoding or "utf-8")
    except (LookupError, ValueError):
        findings.problems.append(
            f"document_encoding: there is none called {own.document_encoding!r}. Try gbk, shift_jis or cp1252."
        )
    for name in ("embedding_query_prompt", "embedding_passage_prompt"):
        if re.search("[\udc80-\udcff]", options[name]):
            findings.problems.append(f"{name} is not UTF-8 text. Save the conf as UTF-8.")
    if options.batches.data_format == "numerical":
        findings.problems.append("documents needs the text of each row, which numerical data lacks. Use raw data.")
    if not task_spec(options).reads_knowledge:
        return
    if options.records.max_knowledge_len and config and not has_room_for_knowledge(options, config):
        findings.problems.append(
            f"documents as knowledge need a type_vocab_size of 3, unlike {options.model.config_path}. "
            "Set max_knowledge_len=0, and the passages lead the context."
        )
    if options.job.does(TRAIN) and (options.step.train_on_inputs or not options.step.last_turn_only):
        findings.problems.append(
            "With documents, each reply is learnt beside its own passages, and the passages are not learnt. "
            "Unset train_on_inputs and last_turn_only."
        )
    if options.run.inspect_data:
        findings.notes.append("inspect_data shows the rows as they are before their passages are added.")
