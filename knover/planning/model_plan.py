"""A model's architecture, tokenizer and weights, checked against each other without Paddle."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from knover.checkpoint.base import Checkpoint
from knover.checkpoint.hugging_face.config import translate
from knover.checkpoint.opening import open_checkpoint
from knover.common.errors import Findings, UserError, some_of
from knover.common.reading import read_json_object
from knover.common.registry import MODELS, TOKENIZERS
from knover.config.data_options import TokenizerOptions
from knover.config.model_config import DROPOUT_KEYS, ModelConfig, parse_architecture
from knover.config.options import Options
from knover.config.schema import SCORED_JOBS, TOOLS, WEIGHT_TOOLS, as_text
from knover.config.settings import InlineArchitecture
from knover.data.record import KNOWLEDGE_TYPE
from knover.data.tokenizers.base import Tokenizer, load_tokenizer

TABLES = {
    "vocab_size": "transformer.embeddings.token.weight",
    "max_position_embeddings": "transformer.embeddings.position.weight",
    "type_vocab_size": "transformer.embeddings.token_type.weight",
    "role_type_size": "transformer.embeddings.role.weight",
}
# Token tables are often padded to a multiple of 128 or 256 rows.
_MOST_PADDING_ROWS = 255
_CHAT_REPLY_TOKENS = 256
_TRAINING_HEADS_OFF = {"use_bow": False, "use_nsp": False, "use_mlm": False}


@dataclass(frozen=True)
class ModelPlan:
    options: Options
    architecture: ModelConfig
    tokenizer: Tokenizer
    checkpoint: Checkpoint | None


def check_recorded_names(checkpoint: Checkpoint) -> None:
    """A checkpoint never says which code to import."""
    for option, registry in (("model", MODELS), ("tokenizer", TOKENIZERS)):
        if (name := checkpoint.options.get(option)) and name not in registry.names():
            raise UserError(f"{checkpoint} has {option}={name}. Set plugins to the module that registers it.")


def plan_tokenizer(options: Options, findings: Findings) -> Tokenizer | None:
    needed = [name for name in ("vocab_path", "spm_model_file") if not options.why_unused(name) or name == "vocab_path"]
    named = [name for name in (*needed, "specials_path") if options[name]]
    missing = [name for name in named if not os.path.isfile(options[name])]
    findings.problems += [f"{name}: there is no file {options[name]}. Check the path." for name in missing]
    if "vocab_path" in missing:
        findings.problems[-1] += " python -m knover.tools.build_tokenizer makes a tokenizer from your data."
    if not missing and all(options[name] for name in needed):
        with findings.collecting():
            return load_tokenizer(options.tokenizer)
    return None


def plan_architecture(
    options: Options, findings: Findings, option: str = "config_path"
) -> tuple[Options, ModelConfig | None]:
    """Also the options, with those that the JSON sets."""
    path = options.model.config_path
    if not os.path.isfile(path):
        findings.problems += [f"{option}: there is no file {path}. Check the path."] if path else []
        return options, None
    with findings.collecting():
        architecture, from_json = _read_architecture(path, findings, options.inline_architecture)
        for name, value in from_json.items():
            if options.is_given(name) and options[name] != value:
                findings.warnings.append(f"{name} is {as_text(value)}: {path} says so, and outranks the option.")
        origins = {**options.origins, **dict.fromkeys(set(from_json) & {"context_attention"}, path)}
        return dataclasses.replace(options.replace(**from_json), origins=origins), architecture
    return options, None


def _read_architecture(
    path: str, findings: Findings, inline: InlineArchitecture | None = None
) -> tuple[ModelConfig | None, dict[str, Any]]:
    content = dict(inline.defaults) if inline and path == inline.source else read_json_object(Path(path))
    if "model_type" in content:
        _, content, unread = translate(content, path)
        if unread:
            findings.warnings.append(f"{path}: {some_of(unread)} is not a setting of this family, and has no effect.")
    if inline:
        content |= {name: setting.text for name, setting in inline.keys.items()}
    return parse_architecture(content, inline.source if inline else path, findings)


def with_fitting_budgets(options: Options, config: ModelConfig, tokenizer: Tokenizer) -> Options:
    """A pretrained model's default budgets give way to those that the user sets."""
    if tokenizer.record_style == "knover":
        return options
    for name, least in (("max_knowledge_len", 0), ("max_src_len", 16), ("max_tgt_len", 16)):
        room = config.max_position_embeddings
        if options.is_given("max_seq_len"):
            room = min(room, options.records.max_seq_len)
        excess = options.records.total_budget - room
        if excess > 0:
            budget = max(options[name] - excess, min(least, options[name]))
            options = options.underlay({name: 0 if budget == 1 else budget})
    return options.underlay({"max_dec_len": min(_CHAT_REPLY_TOKENS, options.records.max_tgt_len)})


def with_switches(architecture: ModelConfig, options: Options) -> ModelConfig:
    changes = {name: options[name] for name in ("weight_sharing", "use_role", "context_attention")}
    if options.step.dropout is not None:
        changes |= dict.fromkeys(DROPOUT_KEYS, options.step.dropout)
    return dataclasses.replace(architecture, **changes)


def without_training_heads(options: Options) -> Options:
    """Only a loss needs them, so other jobs do not ask for their weights."""
    return options if options.job in SCORED_JOBS | WEIGHT_TOOLS else options.replace(**_TRAINING_HEADS_OFF)


def check_architecture(options: Options, config: ModelConfig, findings: Findings) -> None:
    path, records = options.model.config_path, options.records
    needed = dict.fromkeys(_facts(options).get("needs_keys", ()), options.model.model)
    if records.use_role:
        needed["role_type_size"] = "use_role"
    for key, user in needed.items():
        if not getattr(config, key):
            findings.problems.append(f"{path} lacks {key}, which {user} needs. Add it, or use the model's own JSON.")
    if records.use_role and config.role_type_size == 1:
        findings.problems.append(f"{path}: role_type_size must be at least 2, for the two speakers.")
    if records.total_budget > config.max_position_embeddings:
        budgets = ("max_src_len", "max_knowledge_len", "max_tgt_len")
        origins = dict.fromkeys(options.origins[name] for name in budgets if options.is_given(name))
        findings.problems.append(
            f"max_src_len {records.max_src_len} + max_knowledge_len {records.max_knowledge_len} + max_tgt_len "
            f"{records.max_tgt_len} is {records.total_budget}, but max_position_embeddings in {path} is "
            f"{config.max_position_embeddings}. Lower the budgets" + (f" ({'; '.join(origins)})." if origins else ".")
        )


def check_tokenizer(options: Options, tokenizer: Tokenizer, config: ModelConfig | None, findings: Findings) -> None:
    vocab_path = options.tokenizer.vocab_path
    if config and tokenizer.size > config.vocab_size:
        findings.problems.append(
            f"The tokenizer {vocab_path} has {tokenizer.size} ids, but vocab_size in {options.model.config_path} is "
            f"{config.vocab_size}. Use the model's own tokenizer, or raise vocab_size for a new model."
        )
    if tokenizer.record_style not in _facts(options).get("record_styles", [tokenizer.record_style]):
        fitting = [
            name for name in MODELS.names() if tokenizer.record_style in MODELS.facts(name).get("record_styles", ())
        ]
        findings.problems.append(
            f"model={options.model.model} cannot start from this kind of model. Set model={fitting[0]}."
        )
        return
    if tokenizer.record_style != "knover" and (
        options.job in TOOLS or options.batches.data_format in ("tokenized", "numerical")
    ):
        findings.problems.append(
            "A pretrained model's tokenizer reads text, not tokenized or numerical data. Use the raw files."
        )
    if tokenizer.record_style != "knover" and options.records.use_role:
        findings.problems.append("A pretrained model has no role embeddings. Unset use_role.")
    if tokenizer.record_style == "chat" and options.model.context_attention != "causal":
        findings.problems.append("A chat model learns its earlier turns, so it needs context_attention=causal.")
    needs_mask = _facts(options).get("needs_mask", False)
    if tokenizer.mask_id is None and (options[needs_mask] if isinstance(needs_mask, str) else needs_mask):
        findings.problems.append(f"{vocab_path} has no [MASK] token, which {options.model.model} needs. Add one.")


def check_weights(
    options: Options,
    checkpoint: Checkpoint,
    config: ModelConfig | None,
    tokenizer: Tokenizer | None,
    findings: Findings,
) -> None:
    """What can be told from the tables and the records. Loading compares every other config."""
    if tokenizer:
        with findings.collecting():
            _check_vocabulary(options, checkpoint, tokenizer, findings)
    if not config:
        return
    if "config_path" in checkpoint.options:
        recorded = _read_architecture(checkpoint.options["config_path"], Findings())[0] or config
        found = {key: getattr(recorded, key) for key in recorded.differences(config)}
        has_roles = checkpoint.options.get("use_role")
    else:
        found = _table_sizes(checkpoint)
        has_roles = "role_type_size" in found if config.use_role else found.pop("role_type_size", None)
        uses_latents = "latent_type_size" in _facts(options).get("needs_keys", ())
        if "latent.embedding" in checkpoint.shapes and not uses_latents and options.job != "train":
            findings.warnings.append(f"{checkpoint} is a Plato, and replies badly without its latent. Set model=Plato.")
    if has_roles and not config.use_role:
        findings.warnings.append(f"{checkpoint} was trained with roles. Set use_role=true to use them.")
    inline = options.inline_architecture
    origins = {key: f" ({setting.origin})" for key, setting in inline.keys.items()} if inline else {}
    if differences := [
        f"{key} {value}, not {getattr(config, key)}{origins.get(key, '')}"
        for key, value in found.items()
        if value != getattr(config, key)
    ]:
        findings.problems.append(
            f"{inline.source if inline else options.model.config_path} does not describe {checkpoint}, which has "
            f"{some_of(differences)}. "
            + ("Change those keys, or remove them." if inline else "Use the JSON that the weights were trained with.")
        )


def plan_reranker(generator: Options, findings: Findings) -> ModelPlan | None:
    """One of ours brings everything that it needs. One of Knover's borrows from the generator."""
    checkpoint = open_checkpoint("nsp_init_params", generator.ranking.nsp_init_params)
    check_recorded_names(checkpoint)
    is_another_model = (
        not Options("").replace(model=checkpoint.options.get("model", "NSPModel")).is_a("model", "NSPModel")
    )
    if (
        is_another_model
        or "nsp_head.classifier.weight" not in checkpoint.shapes
        or "latent.embedding" in checkpoint.shapes
    ):
        raise UserError(f"nsp_init_params: {checkpoint} is not an NSPModel. Train one with model=NSPModel.")
    tables = _table_sizes(checkpoint)
    if checkpoint.options:
        options = Options(generator.job).replace(**checkpoint.options)
        if generator.ranking.nsp_config_path:
            findings.notes.append(f"nsp_config_path does not apply: {checkpoint} records its architecture.")
        if generator.is_given("attention_style"):
            options = options.replace(attention_style=generator.heads.attention_style)
    elif not generator.is_a("tokenizer", "SentencePieceTokenizer"):
        raise UserError(
            f"nsp_init_params: {checkpoint} is in Knover's format, and this generator has no tokenizer to lend it. "
            "Convert it once: python -m knover.scripts.train with lr=0 and max_steps=1 saves it in ours."
        )
    else:
        inline = None if generator.ranking.nsp_config_path else generator.inline_architecture
        options = dataclasses.replace(generator, origins={}, inline_architecture=inline).replace(
            model="NSPModel",
            config_path=generator.ranking.nsp_config_path or generator.model.config_path,
            use_role="role_type_size" in tables,
            max_knowledge_len=generator.records.max_knowledge_len * (tables.get("type_vocab_size", 0) > KNOWLEDGE_TYPE),
        )
    tokenizer = plan_tokenizer(options, findings)
    with_json, config = plan_architecture(
        options, findings, "nsp_config_path" if generator.ranking.nsp_config_path else "config_path"
    )
    if not (tokenizer and config):
        return None
    options = without_training_heads(options.replace(attention_style=with_json.heads.attention_style))
    config = dataclasses.replace(
        with_switches(config, options), **{key: tables[key] for key in TABLES if key in tables}
    )
    own = Findings()
    check_architecture(options, config, own)
    check_weights(options, checkpoint, config, tokenizer, own)
    hint = "" if checkpoint.options else " (The reranker's JSON is nsp_config_path.)"
    findings.problems += [f"nsp_init_params: {problem}{hint}" for problem in own.problems]
    for name in ("max_knowledge_len", "use_role"):
        is_in_use = generator.is_given(name) or generator.is_a("tokenizer", "SentencePieceTokenizer")
        if is_in_use and generator[name] and not options[name]:
            findings.warnings.append(
                f"The reranker was trained without {name}, so it sees less than the generator does."
            )
    return ModelPlan(options, config, tokenizer, checkpoint)


def _facts(options: Options) -> dict[str, Any]:
    return MODELS.facts(options.model.model) if options.model.model else {}


def _table_sizes(checkpoint: Checkpoint) -> dict[str, Any]:
    sizes = {key: checkpoint.shapes[name][0] for key, name in TABLES.items() if checkpoint.shapes.get(name)}
    if "vocab_size" in sizes:
        sizes["emb_size"] = checkpoint.shapes[TABLES["vocab_size"]][-1]
    return sizes


def _check_vocabulary(options: Options, checkpoint: Checkpoint, tokenizer: Tokenizer, findings: Findings) -> None:
    vocab_path = options.tokenizer.vocab_path
    if "vocab_path" in checkpoint.options:
        names = {field.name for field in dataclasses.fields(TokenizerOptions)} & set(checkpoint.options)
        recorded = TokenizerOptions(**{name: checkpoint.options[name] for name in names})
        if vocab_path != recorded.vocab_path and not _extends(tokenizer, load_tokenizer(recorded)):
            raise UserError(
                f"The tokenizer {vocab_path} is not the one that {checkpoint} was trained with. "
                "Unset vocab_path and spm_model_file: the checkpoint has its own."
            )
        return
    rows = _table_sizes(checkpoint).get("vocab_size", tokenizer.size)
    if not 0 <= rows - tokenizer.size <= _MOST_PADDING_ROWS:
        raise UserError(
            f"The tokenizer {vocab_path} has {tokenizer.size} ids, but the weights in {checkpoint} have {rows}. "
            "Set vocab_path and spm_model_file to the files that came with these weights. "
            "The tokenizer in package/dialog_en is not Knover's."
        )
    if rows > tokenizer.size:
        findings.warnings.append(
            f"{checkpoint} has {rows} token rows and {vocab_path} {tokenizer.size}: the rest are unused."
        )


def _extends(tokenizer: Tokenizer, original: Tokenizer) -> bool:
    """New tokens may take spare rows, but every old one must keep its id."""
    return all(tokenizer.vocabulary.get(token) == token_id for token_id, token in original.tokens.items())
