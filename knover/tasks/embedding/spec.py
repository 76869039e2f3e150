"""What planning knows of SentenceEmbedding and its model."""

from dataclasses import dataclass
from typing import Any

from knover.checkpoint.base import Checkpoint
from knover.checkpoint.hugging_face.folder import HuggingFaceFolder
from knover.common.errors import Findings
from knover.config.data_options import RecordOptions
from knover.config.document_options import NO_ENCODER
from knover.config.embedding_options import EmbeddingOptions
from knover.config.jobs import INFER, SCORED_JOBS, TRAIN
from knover.config.model_config import ModelConfig
from knover.config.options import Options
from knover.config.schema import option
from knover.data.builders.base import RecordBuilder
from knover.data.dialogue import DOCUMENT_IDS, Dialogue, RowError
from knover.data.record import CONTEXT_TYPE, Record
from knover.data.tokenizers.base import Tokenizer
from knover.tasks.spec import Evidence, Metric, ModelSpec, TaskSpec

_ROWS_PER_BATCH = 16


@dataclass(frozen=True)
class RetrievalOptions:
    """SentenceEmbedding"""

    embed_as: str = option(
        "text",
        "Which of the encoder's prompts goes in front of each row.",
        jobs=INFER,
        choices=("text", "query", "passage"),
        when={"task": "SentenceEmbedding"},
    )
    negative_passages: int = option(
        3,
        "For each row, how many of the best wrong passages it is contrasted with, beside the other rows' passages.",
        jobs=SCORED_JOBS,
        at_least=0,
        at_most=50,
        when={"task": "SentenceEmbedding"},
    )


def text_of(dialogue: Dialogue, tokenizer: Tokenizer) -> str:
    return "\n".join(map(tokenizer.text_of, dialogue.context))


class TextBuilder(RecordBuilder):
    """Its records only give the rows a length, for batching. The task encodes each text with its prompt."""

    def build(self, dialogue: Dialogue) -> Record:
        opening, closing = self.tokenizer.frame
        tokens = [*opening, *self.tokenizer.encode(text_of(dialogue, self.tokenizer)), *closing]
        tokens = tokens[: self.options.total_budget] or [self.tokenizer.eos_id]
        return Record(tokens, [CONTEXT_TYPE] * len(tokens), list(range(len(tokens))), None, len(tokens) - 1)

    def placed(self, dialogue: Dialogue, stays: bool) -> Dialogue:
        return dialogue

    def forget(self) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class EmbeddingSpec(TaskSpec):
    def derive_options(self, evidence: Evidence, findings: Findings) -> dict[str, Any]:
        derived = {"output_name": "sources" if evidence.values["documents"] else "embedding"}
        own: dict[str, Any] = {}
        if isinstance(evidence.checkpoint, HuggingFaceFolder):
            own |= evidence.checkpoint.embedding_options()
        if evidence.job.does(SCORED_JOBS) and "in_tokens" not in evidence.chosen:
            # A row brings several passages, which a count of its own tokens would leave out.
            own |= {"in_tokens": False, "batch_size": _ROWS_PER_BATCH}
        if evidence.job.does(TRAIN):  # the weights change, so an index of their vectors would be out of date
            own["embedding_model"] = NO_ENCODER
        return derived | own

    def check(
        self, options: Options, checkpoint: Checkpoint | None, config: ModelConfig | None, findings: Findings
    ) -> None:
        if options.job.does(SCORED_JOBS) and not options.retrieval.documents:
            findings.problems.append(
                f"documents is required: a sentence encoder is scored on finding each row's {DOCUMENT_IDS} in them."
            )
        if options.batches.data_format == "numerical":
            findings.problems.append("A sentence encoder reads text, not numerical data. Use the raw files.")

    def needed_columns(self, options: Options) -> set[str]:
        return {"src", DOCUMENT_IDS} if options.job.does(SCORED_JOBS) and options.retrieval.documents else {"src"}

    def make_builder(self, tokenizer: Tokenizer, options: RecordOptions) -> RecordBuilder:
        return TextBuilder(tokenizer, options)

    def label_reader(self, options: Options) -> Any:
        def check_has_ids(dialogue: Dialogue) -> None:
            if options.job.does(SCORED_JOBS) and not dialogue.fields.get(DOCUMENT_IDS, "").strip(" []"):
                raise RowError(f"{DOCUMENT_IDS} is empty. Name the passage that the last question needs.")

        return check_has_ids


TASK = EmbeddingSpec(
    name="SentenceEmbedding",
    implementation="knover.tasks.embedding.task:SentenceEmbedding",
    options=RetrievalOptions,
    scored_fields=("embedding",),
    vector_fields=("embedding",),
    has_replies=False,
    reads_knowledge=False,
    metrics=(Metric("retrieval_loss", "lower"), Metric("retrieval_acc", "higher")),
)

TASKS = (TASK,)

MODELS = (
    ModelSpec(
        name="SentenceEncoder",
        implementation="knover.models.sentence_encoder:SentenceEncoder",
        outline="knover.models.outlines:EncoderOutline",
        task=TASK.name,
        options=EmbeddingOptions,
        record_styles=("knover", "chat", "pair"),
        onnx_work=("score", "evaluate"),
        is_one_pass=True,
        has_encoder=True,
    ),
)
