"""A model's architecture, tokenizer and weights, checked against each other without Paddle."""

import dataclasses
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from knover.checkpoint.base import Checkpoint
from knover.checkpoint.families.table import translate
from knover.checkpoint.pdparams.architecture import in_our_keys
from knover.common.errors import Findings, UserError, some_of
from knover.common.paths import has_our_scripts
from knover.common.reading import read_json_object
from knover.common.registry import MODELS, TOKENIZERS
from knover.config.data_options import TokenizerOptions
from knover.config.jobs import TRAIN, all_jobs
from knover.config.model_config import DROPOUT_KEYS, ModelConfig, parse_architecture
from knover.config.options import Options
from knover.config.settings import COMMAND_LINE, InlineArchitecture
from knover.config.sources import Sources
from knover.data.record import KNOWLEDGE_TYPE
from knover.data.tokenizers.base import Tokenizer, load_tokenizer
from knover.planning.job_spec import Needs, job_spec
from knover.tasks.table import model_in, model_spec, task_spec

# Token tables are often padded to a multiple of 128 or 256 rows.
_MOST_PADDING_ROWS = 255
# Knover and this project each have a tokenizer at this path.
_SHARED_VOCAB_PATH = Path("package", "dialog_en", "vocab.txt")
_KNOVERS_VOCAB_SIZE = 8001

_POSITION_SCALING = re.compile("max_position_embeddings|rope_(?!theta|local_theta|pattern|interleaved).*")


@dataclass(frozen=True)
class ModelPlan:
    options: Options
    architecture: ModelConfig
    tokenizer: Tokenizer
    checkpoint: Checkpoint | None


def open_tokenizer(options: TokenizerOptions, findings: Findings) -> Tokenizer | None:
    """None if one of its files is wrong, or not named. `check_required` reports the latter."""
    entry = TOKENIZERS[options.tokenizer]
    files = {"vocab_path": options.vocab_path}
    if "SentencePieceTokenizer" in (entry.name, *entry.bases):
        files["spm_model_file"] = options.spm_model_file
    if options.specials_path:
        files["specials_path"] = options.specials_path
    for name, path in files.items():
        if path and not os.path.isfile(path):
            problem = f"{name}: there is no file {path}. Check the path."
            if name == "vocab_path":
                problem += " python -m knover.tools.build_tokenizer makes a tokenizer from your data."
            findings.problems.append(problem)
    if all(map(os.path.isfile, files.values())):
        with findings.collecting():
            return load_tokenizer(options)
    return None


def read_config(
    path: str, inline: InlineArchitecture | None, findings: Findings, option: str = "config_path"
) -> tuple[ModelConfig | None, dict[str, Any]]:
    """The architecture JSON as a config, or None if it has problems, and the options that the JSON sets."""
    if os.path.isfile(path):
        with findings.collecting():
            return _read_architecture(path, findings, inline)
    elif path:
        findings.problems.append(f"{option}: there is no file {path}. Check the path.")
    return None, {}


def _read_architecture(
    path: str, findings: Findings, inline: InlineArchitecture | None = None
) -> tuple[ModelConfig | None, dict[str, Any]]:
    content = dict(inline.defaults) if inline and path == inline.source else read_json_object(Path(path))
    content = in_our_keys(content, path)
    if "model_type" in content:
        _, content, unread = translate(content, path)
        if unread:
            findings.warnings.append(f"{path}: {some_of(unread)} is not a setting of this family, and has no effect.")
    if inline:
        content |= {name: setting.text for name, setting in inline.keys.items()}
    return parse_architecture(content, inline.source if inline else path, findings)


def with_switches(architecture: ModelConfig, options: Options) -> ModelConfig:
    changes = {name: options[name] for name in ("weight_sharing", "use_role", "context_attention")}
    if options["latent_type_size"]:
        changes["latent_type_size"] = options["latent_type_size"]
    if options.step.dropout is not None:
        changes |= dict.fromkeys(DROPOUT_KEYS, options.step.dropout)
    return dataclasses.replace(architecture, **changes)


def has_room_for_knowledge(options: Options, config: ModelConfig) -> bool:
    """Only Knover's records give knowledge a token type of its own."""
    return options.is_a("tokenizer", "HuggingFaceTokenizer") or not 0 < config.type_vocab_size <= KNOWLEDGE_TYPE


def check_architecture(options: Options, config: ModelConfig, findings: Findings) -> None:
    path, records = options.model.config_path, options.records
    model = model_spec(options)
    needed = dict.fromkeys(model.needs_keys, model.name) if model else {}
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
    model = model_spec(options)
    if model and tokenizer.record_style not in model.record_styles:
        fitting = [name for name, other in MODELS.items() if tokenizer.record_style in other.record_styles]
        findings.problems.append(f"model={model.name} cannot start from this kind of model. Set model={fitting[0]}.")
        return
    writes_tokens = job_spec(options).needs == Needs.TOKENIZER
    reads_tokens = options.batches.data_format in ("tokenized", "numerical")
    if tokenizer.record_style != "knover" and (writes_tokens or reads_tokens):
        findings.problems.append(
            "A pretrained model's tokenizer reads text, not tokenized or numerical data. Use the raw files."
        )
    if tokenizer.record_style != "knover" and options.records.use_role:
        findings.problems.append("A pretrained model has no role embeddings. Unset use_role.")
    if tokenizer.record_style == "chat" and options.model.context_attention != "causal":
        findings.problems.append("A chat model learns its earlier turns, so it needs context_attention=causal.")
    if tokenizer.mask_id is None and model and model.uses_mask(options):
        findings.problems.append(f"{vocab_path} has no [MASK] token, which {options.model.model} needs. Add one.")


def warn_of_example_tokenizer(options: Options, sources: Sources, tokenizer: Tokenizer, findings: Findings) -> None:
    """A conf that is not one of ours may be Knover's, and mean Knover's tokenizer by the path that ours has."""
    if not sources.conf or options.origins.get("vocab_path") == COMMAND_LINE:
        return
    package = sources.conf.resolve().parent.parent
    is_ours = package.name == "package" and has_our_scripts(package.parent)
    if not is_ours and Path(sources.last("vocab_path")) == _SHARED_VOCAB_PATH and tokenizer.size < _KNOVERS_VOCAB_SIZE:
        findings.warnings.append(
            f"vocab_path: {options.tokenizer.vocab_path} has {tokenizer.size:,} tokens, so it is not Knover's "
            f"tokenizer, which has the same path and {_KNOVERS_VOCAB_SIZE:,}. For a conf of Knover's, run it inside "
            "Knover's checkout, or set vocab_path and spm_model_file to the files there. If you do mean this "
            "tokenizer, give its full path."
        )


def check_weights(
    options: Options,
    checkpoint: Checkpoint,
    config: ModelConfig | None,
    tokenizer: Tokenizer | None,
    findings: Findings,
) -> None:
    """Compare the checkpoint's embedding sizes and recorded options with the job's. Loading checks the other shapes."""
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
        found = checkpoint.table_sizes()
        has_roles = "role_type_size" in found if config.use_role else found.pop("role_type_size", None)
        stored = model_in(checkpoint)
        if stored and options.model.model and not options.is_a("model", stored.name) and not options.job.does(TRAIN):
            findings.warnings.append(
                f"{checkpoint} is a {stored.name}, and {options.model.model} would use only a part of its weights. "
                f"Set model={stored.name}."
            )
    if tokenizer and tokenizer.first_added_id is not None and config.vocab_size == tokenizer.size:
        found.pop("vocab_size", None)  # the tables grow to hold the added tokens
    if has_roles and not config.use_role:
        findings.warnings.append(f"{checkpoint} was trained with roles. Set use_role=true to use them.")
    inline = options.inline_architecture
    origins = {key: f" ({setting.origin})" for key, setting in inline.keys.items()} if inline else {}
    if "rope_type" in origins and config.position_type == "rotary":
        # No weight depends on these, and scaling them is how a trained model gets more positions.
        found = {key: value for key, value in found.items() if not _POSITION_SCALING.fullmatch(key)}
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


def plan_reference(model: ModelPlan, findings: Findings) -> ModelPlan | None:
    """The same architecture with the weights that the task wants to compare with, if it wants any."""
    checkpoint = task_spec(model.options).reference_checkpoint(model.options, model.checkpoint)
    if not checkpoint:
        return None
    own = Findings()
    if not model.checkpoint or checkpoint.path != model.checkpoint.path:
        check_weights(model.options, checkpoint, model.architecture, model.tokenizer, own)
    findings.problems += [f"The reference model: {problem}" for problem in own.problems]
    frozen = dataclasses.replace(model.options, job=all_jobs()["evaluate"])
    return ModelPlan(frozen, model.architecture, model.tokenizer, checkpoint)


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
    rows = checkpoint.table_sizes().get("vocab_size", tokenizer.size)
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
