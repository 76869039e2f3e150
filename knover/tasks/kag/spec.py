"""What planning knows of PlatoKAG and its two tasks."""

from functools import partial
from typing import Any

from knover.checkpoint.adapter import plain_weights
from knover.checkpoint.base import TABLES, Checkpoint
from knover.checkpoint.opening import open_checkpoint
from knover.common.errors import Findings, UserError
from knover.config.data_options import TokenizerOptions
from knover.config.jobs import FILE_JOBS, SCORED_JOBS, TRAIN
from knover.config.model_config import ModelConfig
from knover.config.options import Options, declare_options
from knover.data.record import KNOWLEDGE_TYPE
from knover.data.tokenizers.base import load_tokenizer
from knover.tasks.generation import spec as generation
from knover.tasks.kag.options import EMBEDDING, GENERATION, DenseOptions, JointOptions, TopicOptions
from knover.tasks.kag.records import TOPIC_TYPE, JointBuilder, KagBuilder, KnowledgeBuilder, QueryBuilder
from knover.tasks.kag.weights import SELECTOR_TOKEN_TABLE, SelectorWeights, WithNewSelector
from knover.tasks.spec import BuilderFactory, Evidence, Metric, ModelSpec, TaskSpec

_MODEL, _SELECTOR_MODEL = "PlatoKAG", "KnowledgeSelector"
_ALONE, _JOINT = {"do_kag_training": False}, {"do_kag_training": True}
_NOT_WITH_CANDIDATES = ("generation_metrics", "context_ablation", "train_on_inputs", "sample_packing")

declare_options(TopicOptions)


class KagSpec(generation.GenerationSpec):
    def derive_options(self, evidence: Evidence, findings: Findings) -> dict[str, Any]:
        return super().derive_options(evidence, findings) | {"max_passages": 1}  # the generator learnt from one item

    def check(
        self, options: Options, checkpoint: Checkpoint | None, config: ModelConfig | None, findings: Findings
    ) -> None:
        super().check(options, checkpoint, config, findings)
        _check_records(options, config, findings)
        has_selector = checkpoint is not None and SELECTOR_TOKEN_TABLE in checkpoint.shapes
        if options.of(JointOptions).do_kag_training:
            _check_joint_job(options, findings)
            if options.job.does(TRAIN):
                with findings.collecting():
                    _check_first_selector(options, checkpoint, config, findings)
        elif options.job.does(TRAIN) and has_selector and not options.lora.lora_rank:
            findings.warnings.append(
                f"Only the generator is trained, and the new checkpoints will lack the selector of {checkpoint}. "
                "To train both, set do_kag_training=true. To put them together later, set selector_init_params."
            )

    def needed_columns(self, options: Options) -> set[str]:
        needed = super().needed_columns(options) | _topic_column(options)
        if options.of(JointOptions).do_kag_training:
            return needed | {"src", "knowledge"}
        if options.records.max_knowledge_len and not options.retrieval.documents:
            needed.add("knowledge")
        return needed

    def builder_factory(self, options: Options) -> BuilderFactory:
        joint, topic = options.of(JointOptions), options.of(TopicOptions)
        if joint.do_kag_training:
            return partial(JointBuilder, topic=topic, most_candidates=joint.max_knowledge_num)
        return partial(KagBuilder, topic=topic)


class DenseEmbeddingSpec(TaskSpec):
    def check(
        self, options: Options, checkpoint: Checkpoint | None, config: ModelConfig | None, findings: Findings
    ) -> None:
        _check_records(options, config, findings)
        if options.job.does(SCORED_JOBS):
            findings.problems.append(
                f"task={EMBEDDING} only infers. To train or measure the selector, set task={GENERATION} and "
                "do_kag_training=true."
            )
        if options.retrieval.documents:
            findings.problems.append(f"task={EMBEDDING} embeds the rows of infer_file. Unset documents, or task.")
        if not options.of(DenseOptions).do_dense_emb:
            findings.problems.append(f"do_dense_emb=false leaves task={EMBEDDING} nothing to do. Unset it.")
        if _embeds_knowledge(options) and not options.records.max_knowledge_len:
            findings.problems.append("embedding_type=knowledge needs a budget. Set max_knowledge_len.")
        if checkpoint and SELECTOR_TOKEN_TABLE not in checkpoint.shapes and not _is_selector_alone(checkpoint):
            findings.problems.append(f"{checkpoint} has no selector. Train one with do_kag_training=true.")

    def reads_replies(self, options: Options) -> bool:
        return _embeds_knowledge(options)

    def needed_columns(self, options: Options) -> set[str]:
        return {"tgt"} if _embeds_knowledge(options) else {"src"} | _topic_column(options)

    def builder_factory(self, options: Options) -> BuilderFactory:
        builder = KnowledgeBuilder if _embeds_knowledge(options) else QueryBuilder
        return partial(builder, topic=options.of(TopicOptions))


class KagModelSpec(ModelSpec):
    def weights_from(self, checkpoint: Checkpoint, options: Options) -> Checkpoint:
        path = "" if options.why_unused("selector_init_params") else options.of(JointOptions).selector_init_params
        if not path or SELECTOR_TOKEN_TABLE in checkpoint.shapes:
            return checkpoint
        return WithNewSelector(checkpoint, plain_weights(open_checkpoint("selector_init_params", path)))


class SelectorSpec(ModelSpec):
    def weights_from(self, checkpoint: Checkpoint, options: Options) -> Checkpoint:
        return checkpoint if _is_selector_alone(checkpoint) else SelectorWeights(checkpoint)


def _is_selector_alone(checkpoint: Checkpoint) -> bool:
    """An ONNX export of DenseEmbedding is."""
    return checkpoint.options.get("model") == _SELECTOR_MODEL


def _embeds_knowledge(options: Options) -> bool:
    return options.of(DenseOptions).embedding_type == "knowledge"


def _topic_column(options: Options) -> set[str]:
    return {"topic"} if options.of(TopicOptions).max_topic_len else set()


def _check_records(options: Options, config: ModelConfig | None, findings: Findings) -> None:
    records, topic_budget, problems = options.records, options.of(TopicOptions).max_topic_len, findings.problems
    if options.batches.data_format == "numerical" and options.job.does(FILE_JOBS):
        problems.append(f"task={options.model.task} cannot read numerical data. Use the raw or the tokenized files.")
    if not options.is_a("tokenizer", "SentencePieceTokenizer"):
        problems.append(f"task={options.model.task} needs a model in Knover's style. Unset task.")
    if topic_budget == 1:
        problems.append("max_topic_len must be 0, or at least 2.")
    if not config:
        return
    num_types = 1 + (TOPIC_TYPE if topic_budget else KNOWLEDGE_TYPE if records.max_knowledge_len else 0)
    if config.type_vocab_size < num_types:
        problems.append(
            f"{'A topic' if topic_budget else 'Knowledge'} needs a type_vocab_size of {num_types}, and "
            f"{options.model.config_path} has {config.type_vocab_size}. For trained weights, grow the table: "
            f"knover expand_embedding with embedding_name=type and embedding_new_size={num_types}."
        )
    limits = {"max_position_embeddings": config.max_position_embeddings}
    if options.is_given("max_seq_len"):
        limits["max_seq_len"] = records.max_seq_len
    for name, limit in limits.items():
        if records.total_budget <= limit < records.total_budget + topic_budget:
            problems.append(
                f"max_topic_len + max_src_len + max_knowledge_len + max_tgt_len is "
                f"{records.total_budget + topic_budget}, but {name} is {limit}. Lower the budgets."
            )


def _check_joint_job(options: Options, findings: Findings) -> None:
    joint = options.of(JointOptions)
    if not options.is_a("model", _MODEL):
        findings.problems.append(f"do_kag_training needs a selector. Set model={_MODEL}.")
    if not options.records.max_knowledge_len:
        findings.problems.append("do_kag_training needs a budget for each candidate. Set max_knowledge_len.")
    if options.retrieval.documents:
        findings.problems.append("do_kag_training takes its candidates from the knowledge column. Unset documents.")
    for name in _NOT_WITH_CANDIDATES:
        if options[name] and not options.why_unused(name):
            findings.problems.append(f"{name} needs rows with their knowledge chosen. Unset it, or do_kag_training.")
    if options.job.does(TRAIN) and min(joint.select_top_k, joint.max_knowledge_num) == 1:
        findings.warnings.append(
            "With one candidate in the loss the selector learns nothing. Raise select_top_k and max_knowledge_num."
        )


def _check_first_selector(
    options: Options, checkpoint: Checkpoint | None, config: ModelConfig | None, findings: Findings
) -> None:
    """Where the selector of a training run comes from."""
    path = options.of(JointOptions).selector_init_params
    if checkpoint is None:
        if path and not (options.model.init_params or options.model.init_checkpoint):
            raise UserError("selector_init_params starts only the selector. Set init_params to a generator too.")
    elif SELECTOR_TOKEN_TABLE in checkpoint.shapes:
        if path:
            findings.notes.append(f"selector_init_params does not apply: {checkpoint} has a selector.")
    elif options.lora.lora_rank:
        raise UserError(f"lora_rank needs a trained selector to adapt, and {checkpoint} has none. Unset lora_rank.")
    elif not path:
        findings.notes.append(
            f"{checkpoint} has no selector, so that starts from random weights. For real data, start it from an "
            "NSPModel, with selector_init_params."
        )
    elif config:
        _check_encoder(open_checkpoint("selector_init_params", path), options, config)


def _check_encoder(encoder: Checkpoint, options: Options, config: ModelConfig) -> None:
    for key, rows in encoder.table_sizes().items():
        if key in TABLES and rows != getattr(config, key):
            raise UserError(
                f"selector_init_params: {encoder} has {key} {rows}, not {getattr(config, key)}. "
                "Resize that table with knover expand_embedding."
            )
    if "vocab_path" in encoder.options:
        files = {name: encoder.options.get(name, "") for name in ("tokenizer", "vocab_path", "spm_model_file")}
        ours = load_tokenizer(options.tokenizer).vocabulary
        if any(ours.get(token) != index for index, token in load_tokenizer(TokenizerOptions(**files)).tokens.items()):
            raise UserError(
                f"selector_init_params: {encoder} has another tokenizer. Name a model with the generator's."
            )


TASKS = (
    KagSpec(
        name=GENERATION,
        implementation="knover.tasks.kag.task:KnowledgeAugmentedGeneration",
        bases=(generation.TASK.name,),
        generated_fields=generation.TASK.generated_fields,
        scored_fields=(*generation.TASK.scored_fields, "token_lm_loss", "gt_response"),
        columns=("topic",),
    ),
    DenseEmbeddingSpec(
        name=EMBEDDING,
        implementation="knover.tasks.kag.task:DenseEmbedding",
        options=DenseOptions,
        scored_fields=("emb",),
        vector_fields=("emb",),
        columns=("topic",),
        reads_knowledge=False,
        model_parts={_MODEL: _SELECTOR_MODEL},
    ),
)

MODELS = (
    KagModelSpec(
        name=_MODEL,
        implementation="knover.tasks.kag.model:PlatoKAG",
        outline="knover.tasks.kag.outlines:KagOutline",
        task=GENERATION,
        options=JointOptions,
        record_styles=("knover",),
        onnx_work=("generate", "score", "evaluate"),
        own_weight=SELECTOR_TOKEN_TABLE,
        has_encoder=True,
        encoder_task=EMBEDDING,
        trained_beside_lora=("selector.pooler.",),
        metrics=(
            *(Metric(name, "lower", _ALONE) for name in ("lm_loss", "ppl")),
            Metric("acc", "higher", _ALONE),
            Metric("mean_mlm_ce", "lower", _JOINT),
            Metric("select_acc", "higher", _JOINT),
        ),
    ),
    SelectorSpec(
        name=_SELECTOR_MODEL,
        implementation="knover.tasks.kag.model:KnowledgeSelector",
        outline="knover.tasks.kag.outlines:SelectorOutline",
        bases=(_MODEL,),
        task=EMBEDDING,
        record_styles=("knover",),
        onnx_work=("score",),
    ),
)
