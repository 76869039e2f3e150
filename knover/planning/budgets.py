"""The default length budgets of a pretrained model, which follow from its number of positions."""

from collections.abc import Mapping
from typing import Any

from knover.config.jobs import REPLY_JOBS, Job
from knover.config.model_config import ModelConfig
from knover.data.tokenizers.base import Tokenizer

# In the order in which they shrink, each with the least that it shrinks to.
_SMALLEST = {"max_knowledge_len": 0, "max_src_len": 16, "max_tgt_len": 16}
_DEFAULT_REPLY_TOKENS = 256
_USUAL_ROW_TOKENS = 2048


def pretrained_budgets(
    job: Job, from_user: Mapping[str, Any], recorded: Mapping[str, Any], config: ModelConfig, tokenizer: Tokenizer
) -> dict[str, int]:
    """Values for the three budgets and max_dec_len. Those that the user has not set make room for those that they have.

    Training and evaluation keep the budgets that a checkpoint records. A chat model that is asked for replies does
    not: it was pretrained on all its positions, however short the rows of its fine-tuning were.
    """
    positions = min(config.max_position_embeddings, from_user.get("max_seq_len", config.max_position_embeddings))
    # With sample_packing the budgets decide the size of every batch, and not only of the longest row.
    is_packed = from_user.get("sample_packing") and "max_seq_len" not in from_user
    budgets = _shares(min(positions, _USUAL_ROW_TOKENS) if is_packed else positions, config)

    if not (job.does(REPLY_JOBS) and tokenizer.record_style == "chat"):
        budgets |= {name: recorded[name] for name in _SMALLEST if name in recorded}
    elif from_user.get("max_knowledge_len", recorded.get("max_knowledge_len")) == 0:  # it takes no knowledge
        budgets["max_src_len"] += budgets["max_knowledge_len"]
        budgets["max_knowledge_len"] = 0
    fixed = {name: from_user[name] for name in _SMALLEST if name in from_user}
    if job.does(REPLY_JOBS) and budgets["max_tgt_len"] < from_user.get("max_dec_len", 0):
        fixed.setdefault("max_tgt_len", min(from_user["max_dec_len"], positions - _SMALLEST["max_src_len"]))
    budgets |= fixed

    for name, smallest in _SMALLEST.items():
        excess = sum(budgets.values()) - positions
        if excess > 0 and name not in fixed:
            budgets[name] = max(budgets[name] - excess, min(smallest, budgets[name]))
    if budgets["max_knowledge_len"] == 1 and "max_knowledge_len" not in fixed:  # too small to hold BOS and EOS
        budgets["max_knowledge_len"] = 0
    return budgets | {"max_dec_len": min(_DEFAULT_REPLY_TOKENS, budgets["max_tgt_len"])}


def _shares(total: int, config: ModelConfig) -> dict[str, int]:
    """Half for the context, and a quarter each for knowledge and the reply.

    Where max_seq_len makes rows short, knowledge gives up its share first, so that the reply can have up to half.
    """
    whole = max(total, min(config.max_position_embeddings, _USUAL_ROW_TOKENS))
    reply = min(whole // 4, total // 2)
    context = min(whole - 2 * (whole // 4), total - reply)
    return {"max_knowledge_len": total - context - reply, "max_src_len": context, "max_tgt_len": reply}
