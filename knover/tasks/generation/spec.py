"""What planning knows of DialogGeneration and its models."""

from typing import Any

from knover.checkpoint.base import Checkpoint
from knover.common.errors import Findings
from knover.config.jobs import EVALUATE, REPLY_JOBS, TRAIN
from knover.config.model_config import ModelConfig
from knover.config.options import Options
from knover.models.options import PlatoOptions
from knover.tasks.generation.checks import check_context_attention, check_decoding
from knover.tasks.generation.options import GenerationOptions
from knover.tasks.generation.plato_spec import PlatoSpec
from knover.tasks.spec import Evidence, Metric, ModelSpec, TaskSpec


class GenerationSpec(TaskSpec):
    def derive_options(self, evidence: Evidence, findings: Findings) -> dict[str, Any]:
        fields = self.generated_fields if evidence.values["do_generation"] else self.scored_fields
        derived: dict[str, Any] = {"output_name": fields[0]}
        outputs = {name.strip() for name in evidence.values["output_name"].split(",")}
        if outputs & {"reasoning", "tool_calls"}:
            derived["parse_reply"] = True
        if "logprobs" in outputs:
            derived["logprobs"] = True
        if evidence.job.does(TRAIN) and evidence.values["train_on_inputs"] and not evidence.checkpoint:
            derived["context_attention"] = "causal"
        if evidence.is_chat_model or evidence.values["max_knowledge_len"]:
            derived["filter_cross_repetition"] = False
        return derived

    def check(
        self, options: Options, checkpoint: Checkpoint | None, config: ModelConfig | None, findings: Findings
    ) -> None:
        if options.is_given("attention_style") and not options.ranking.nsp_init_params:
            findings.notes.append("attention_style does not apply: there is no NSPModel in this job.")
        check_context_attention(options, checkpoint, findings)
        if self.decodes(options):
            check_decoding(options, config, findings)

    def generates(self, options: Options) -> bool:
        return options.job.does(REPLY_JOBS) and options.of(GenerationOptions).do_generation

    def decodes(self, options: Options) -> bool:
        if options.job.does(EVALUATE):
            return options.of(GenerationOptions).generation_metrics
        return self.generates(options)

    def needed_columns(self, options: Options) -> set[str]:
        if not self.generates(options):
            return {"tgt"}
        return {"src", "tgt"} if options.of(GenerationOptions).tgt_as_prefix else {"src"}


TASK = GenerationSpec(
    name="DialogGeneration",
    implementation="knover.tasks.generation.task:DialogGeneration",
    options=GenerationOptions,
    generated_fields=("response", "score", "candidates", "reasoning", "tool_calls", "logprobs"),
    scored_fields=("lm_loss", "ppl", "tokens_num"),
)

_LANGUAGE_METRICS = (Metric("lm_loss", "lower"), Metric("ppl", "lower"), Metric("acc", "higher"))

TASKS = (TASK,)

MODELS = (
    ModelSpec(
        name="UnifiedTransformer",
        implementation="knover.models.unified_transformer:UnifiedTransformer",
        outline="knover.models.outlines:GeneratorOutline",
        task=TASK.name,
        record_styles=("knover", "chat"),
        onnx_work=("generate", "score", "evaluate"),
        is_one_pass=True,
        metrics=_LANGUAGE_METRICS,
    ),
    PlatoSpec(
        name="Plato",
        implementation="knover.models.plato:Plato",
        outline="knover.models.outlines:PlatoOutline",
        task=TASK.name,
        options=PlatoOptions,
        record_styles=("knover", "chat"),
        needs_keys=("latent_type_size",),
        needs_mask=True,
        onnx_work=("generate",),
        training_heads=("use_bow", "use_nsp"),
        own_weight="latent.embedding",
        trained_beside_lora=("nsp_head.",),
        metrics=(
            *_LANGUAGE_METRICS,
            Metric("entropy_loss", when={"latent_assignment": "recognition"}),
            Metric("latents_in_use", "higher"),
            Metric("bow_loss", "lower", when={"use_bow": True}),
            Metric("nsp_loss", "lower", when={"use_nsp": True}),
            Metric("nsp_acc", "higher", when={"use_nsp": True}),
        ),
    ),
)
