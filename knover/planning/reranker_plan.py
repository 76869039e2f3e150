"""The reranker that nsp_init_params or passage_reranker names, planned as a model of its own."""

import dataclasses

from knover.checkpoint.base import TABLES, Checkpoint
from knover.checkpoint.opening import open_checkpoint
from knover.common.errors import Findings, UserError
from knover.config.options import Options
from knover.data.record import KNOWLEDGE_TYPE
from knover.planning import model_plan
from knover.planning.model_plan import ModelPlan
from knover.planning.settling import recorded_options
from knover.tasks.spec import ModelSpec
from knover.tasks.table import model_in

_MOST_PAIR_TOKENS = 512


def plan_reranker(generator: Options, findings: Findings, option: str = "nsp_init_params") -> ModelPlan | None:
    """A checkpoint of ours brings everything that it needs. One in Knover's format borrows from the generator."""
    checkpoint = open_checkpoint(option, generator[option])
    recorded = recorded_options(checkpoint)
    model = model_in(checkpoint)
    if not (model and model.is_reranker):
        raise UserError(f"{option}: {checkpoint} is not an NSPModel. Train one with model=NSPModel.")
    if recorded:
        options = Options(generator.job).replace(**recorded)
        if generator.ranking.nsp_config_path:
            findings.notes.append(f"nsp_config_path does not apply: {checkpoint} records its architecture.")
        if generator.is_given("attention_style"):
            options = options.replace(attention_style=generator["attention_style"])
    else:
        options = _borrowed_options(generator, checkpoint, model, option)

    tokenizer = model_plan.open_tokenizer(options.tokenizer, findings)
    json_option = "nsp_config_path" if generator.ranking.nsp_config_path else "config_path"
    config, from_json = model_plan.read_config(
        options.model.config_path, options.inline_architecture, findings, json_option
    )
    if not (tokenizer and config):
        return None
    options = options.replace(
        task=model.task,
        attention_style=from_json.get("attention_style", options["attention_style"]),
        **dict.fromkeys(model.training_heads, False),
    )
    table_rows = {key: size for key, size in checkpoint.table_sizes().items() if key in TABLES}
    config = dataclasses.replace(model_plan.with_switches(config, options), **table_rows)

    reads_passages = option != "nsp_init_params"
    if reads_passages and "max_tgt_len" not in recorded and tokenizer.record_style != "knover":
        positions = min(config.max_position_embeddings, _MOST_PAIR_TOKENS)  # a passage is longer than a question
        options = options.replace(max_src_len=positions // 4, max_tgt_len=positions - positions // 4)

    own = Findings()
    model_plan.check_architecture(options, config, own)
    model_plan.check_weights(options, checkpoint, config, tokenizer, own)
    hint = "" if recorded else " (The reranker's JSON is nsp_config_path.)"
    findings.problems += [f"{option}: {problem}{hint}" for problem in own.problems]
    for name in ("max_knowledge_len", "use_role"):
        is_in_use = generator.is_given(name) or generator.is_a("tokenizer", "SentencePieceTokenizer")
        if is_in_use and generator[name] and not options[name] and not reads_passages:
            findings.warnings.append(
                f"The reranker was trained without {name}, so it sees less than the generator does."
            )
    return ModelPlan(options, config, tokenizer, checkpoint)


def _borrowed_options(generator: Options, checkpoint: Checkpoint, model: ModelSpec, option: str) -> Options:
    """The generator's options, without the roles and the knowledge that the reranker has no embeddings for."""
    if not generator.is_a("tokenizer", "SentencePieceTokenizer"):
        raise UserError(
            f"{option}: {checkpoint} is in Knover's format, and this generator has no tokenizer to lend it. "
            "Convert it once: python -m knover.scripts.train with lr=0 and max_steps=1 saves it in ours."
        )
    tables, own_json = checkpoint.table_sizes(), generator.ranking.nsp_config_path
    takes_knowledge = tables.get("type_vocab_size", 0) > KNOWLEDGE_TYPE
    inline = None if own_json else generator.inline_architecture
    return dataclasses.replace(generator, origins={}, inline_architecture=inline).replace(
        model=model.name,
        config_path=own_json or generator.model.config_path,
        use_role="role_type_size" in tables,
        max_knowledge_len=generator.records.max_knowledge_len if takes_knowledge else 0,
    )
