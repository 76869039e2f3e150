"""Options of DialogGeneration that are fine alone, but not together."""

from knover.checkpoint.base import Checkpoint
from knover.common.errors import Findings
from knover.config.decoding_options import DecodingOptions, why_no_such_latent
from knover.config.model_config import ModelConfig
from knover.config.options import Options
from knover.decoding import controls
from knover.decoding.grammar import grammar_of
from knover.decoding.reply_format import ReplyFormat


def check_context_attention(options: Options, checkpoint: Checkpoint | None, findings: Findings) -> None:
    wanted = options.model.context_attention
    trained_with = checkpoint.options.get("context_attention", "bidirectional") if checkpoint else None
    if options.step.train_on_inputs and not options.why_unused("train_on_inputs"):
        if "bidirectional" in (trained_with, wanted):
            culprit = f"the weights in {checkpoint} attend" if checkpoint else "context_attention=bidirectional attends"
            findings.problems.append(
                f"train_on_inputs needs a causal context, but {culprit} both ways, so each context token sees the one "
                "that it should predict. Unset train_on_inputs, or train a new model with context_attention=causal."
            )
    elif trained_with and trained_with != wanted:
        findings.warnings.append(f"context_attention is {wanted}, but the weights learnt {trained_with}.")


def check_decoding(options: Options, config: ModelConfig | None, findings: Findings) -> None:
    ranking, decoding, records = options.ranking, options.decoding, options.records
    _check_controls(decoding, findings)
    weights = ranking.score_weights
    if "ranking_score" in weights and not options.is_a("model", "Diamante"):
        findings.problems.append("ranking_score=ranking_score is Diamante's own score. Use decode_score or nsp_score.")
    if "nsp_score" in weights and not ranking.nsp_init_params:
        findings.problems.append("ranking_score=nsp_score needs a reranker. Set nsp_init_params.")
    if ranking.nsp_init_params and "nsp_score" not in weights:
        findings.warnings.append("The reranker scores the candidates but does not choose. Set ranking_score=nsp_score.")
    has_one_candidate = decoding.num_samples == 1 and decoding.decoding_strategy != "beam_search"
    if "consensus_score" in weights and has_one_candidate and not options.is_a("model", "Plato"):
        findings.warnings.append("consensus_score has one candidate to choose from. Raise num_samples.")
    if options.is_a("model", "Plato") and decoding.latent_id is None and weights.keys() == {"decode_score"}:
        findings.warnings.append(
            "Plato's candidates are chosen by decode_score, which does not compare between latent values, and favours "
            "the safest reply. Set nsp_init_params and ranking_score=nsp_score, or ask for one latent_id."
        )
    elif options.is_a("model", "Plato") and decoding.latent_id is not None and config:
        problem = why_no_such_latent(decoding.latent_id, config.latent_type_size)
        findings.problems += [problem] if problem else []

    if decoding.min_dec_len >= decoding.max_dec_len:
        findings.warnings.append(
            "min_dec_len is not below max_dec_len, so every reply is cut off and counts as unfinished."
        )
    longest_prompt = records.max_src_len + records.max_knowledge_len
    if 0 < decoding.max_total_len <= longest_prompt:
        findings.warnings.append(
            f"max_total_len={decoding.max_total_len} leaves no room for a reply after a long context. "
            "Raise it, or lower max_src_len."
        )
    if config and not decoding.max_total_len:
        room = config.max_position_embeddings
        if records.position_style != "relative":  # with relative positions, a reply counts from 0
            room -= longest_prompt
        if 0 < room < decoding.max_dec_len:
            findings.warnings.append(
                f"max_dec_len is {decoding.max_dec_len}, but after the longest context the position table has room for "
                f"{room} tokens. A reply that reaches its end stops there, and counts as unfinished."
            )


def _check_controls(decoding: DecodingOptions, findings: Findings) -> None:
    """The options that hold JSON, as far as they can be checked without the model."""
    try:
        controls.stop_option(decoding)
        controls.logit_biases(decoding)
        definitions = controls.tool_definitions(decoding)
        tool_use = controls.tool_use(definitions, decoding) if definitions else controls.ToolUse()
        _, not_enforced = grammar_of(ReplyFormat(schema=controls.response_schema(decoding), tool_use=tool_use))
        findings.warnings += not_enforced
    except controls.ControlError as error:
        findings.problems.append(str(error))
