"""Giving a task its sentence encoder and its documents."""

import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from knover.checkpoint.hugging_face.folder import HuggingFaceFolder
from knover.common.errors import UserError, counted
from knover.config.document_options import ENGLISH_ENCODER, MULTILINGUAL_ENCODER, NO_ENCODER
from knover.config.jobs import TRAIN
from knover.data.builders.base import RecordBuilder
from knover.data.dialogue import Dialogue
from knover.data.message import Message
from knover.decoding.reranker import Reranker
from knover.planning.data_plan import MAIN
from knover.planning.plan import Plan
from knover.retrieval.base import Encoder
from knover.retrieval.cache import IndexCache
from knover.retrieval.corpus import read_passages
from knover.retrieval.encoder import load_encoder
from knover.retrieval.index import Index, build_index, sample_texts
from knover.retrieval.passages import Passage
from knover.retrieval.retriever import Retriever
from knover.retrieval.search import PassageReranker
from knover.retrieval.terms import is_english
from knover.tasks.base import Task
from knover.tasks.table import task_spec

logger = logging.getLogger(__name__)


def add_documents(
    task: Task[Any, Any], plan: Plan, reranker: Reranker | None, encoder_task: Task[Any, Any] | None
) -> None:
    """Set `task.encoder` and `task.retriever`, and make the plan's data sets search for each row."""
    options = plan.options
    choose_encoder = partial(_encoder, task, encoder_task)
    if not options.retrieval.documents:
        task.encoder = choose_encoder(())
        return
    if not task.ranks.is_first:  # the first rank fills the cache, and the others then find everything in it
        task.ranks.barrier()
    index = _index(plan, choose_encoder)
    if task.ranks.is_first:
        task.ranks.barrier()
    task.encoder = index.dense.encoder if index.dense else None
    task.retriever = Retriever(index, options.retrieval, _passage_reranker(plan, reranker) if reranker else None)
    for tag, data in plan.data_sets.items():
        if task_spec(options).reads_knowledge:
            data.ground = partial(task.retriever.ground_row, is_learnt=tag == MAIN and options.job.does(TRAIN))
        else:
            data.keeps_text = True
            data.ground = partial(_with_sources_only, task.retriever, not options.job.does(TRAIN))


def _with_sources_only(retriever: Retriever, searches: bool, dialogue: Dialogue, _: RecordBuilder) -> Dialogue:
    """A row for a model that takes no knowledge."""
    retriever.wanted(dialogue)  # a wrong id is reported here, where its line is known
    return dataclasses.replace(dialogue, sources=retriever.sources(dialogue)) if searches else dialogue


def _index(plan: Plan, choose_encoder: Callable[[Sequence[Passage]], Encoder | None]) -> Index:
    began = time.monotonic()
    with closing(IndexCache()) as cache:
        passages = read_passages(plan.options.retrieval, cache)
        index = build_index(passages, choose_encoder(passages), cache)
    files = len({passage.file for passage in passages})
    logger.info(
        f"Documents: {counted(len(passages), 'passage')} from {counted(files, 'file')}, "
        f"ready in {time.monotonic() - began:.1f} s."
    )
    return index


def _encoder(task: Task[Any, Any], encoder_task: Task[Any, Any] | None, passages: Sequence[Passage]) -> Encoder | None:
    options = task.options
    name = options.retrieval.embedding_model
    if name == NO_ENCODER:
        return None
    if encoder_task:
        return encoder_task.own_encoder
    if not name and not options.job.does(TRAIN) and task.own_encoder:
        return task.own_encoder
    if not name and not passages:
        return None
    own = options.retrieval
    prompts = {"query_prompt": own.embedding_query_prompt, "passage_prompt": own.embedding_passage_prompt}

    def load(name: str) -> Encoder:
        changes: dict[str, Any] = {key: text for key, text in prompts.items() if text}
        return load_encoder(name, backend=options.backend.backend, **changes)

    if name:
        return load(name)
    default = ENGLISH_ENCODER if is_english(sample_texts(passages)) else MULTILINGUAL_ENCODER
    logger.info(f"The documents are searched with {default}. For another encoder, set embedding_model.")
    try:
        return load(default)
    except UserError as error:
        raise UserError(f"{error} To search by words alone, set embedding_model={NO_ENCODER}.") from None


def _passage_reranker(plan: Plan, reranker: Reranker) -> PassageReranker:
    def probabilities(dialogue: Dialogue, passages: Sequence[Message]) -> list[float]:
        try:
            return reranker.scores(dialogue, passages)
        finally:
            reranker.builder.forget()

    assert plan.documents.reranker
    # The hub's cross-encoders know single questions. A checkpoint of ours or Knover's was trained on dialogues.
    reads_conversations = not isinstance(plan.documents.reranker.checkpoint, HuggingFaceFolder)
    return PassageReranker(probabilities, reads_conversations, plan.options.retrieval.reranked_passages)
