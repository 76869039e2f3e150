"""The default length budgets of a pretrained model, which follow from its number of positions."""

from collections.abc import Mapping
from typing import Any

from knover.config.jobs import REPLY_JOBS, Job
from knover.config.model_config import ModelConfig
from knover.data.tokenizers.base import Tokenizer

# In the order in which they shrink, each with the least that it shrinks to.
_SMALLEST = {"max_knowledge_len": 0, "max_src_len": 16, "max_tgt_len": 16}
_DEFAULT_REPLY_TOKENS = 256
# With sample_packing the budgets decide the size of every batch, and not only the longest row.
_MOST_DEFAULT_PACKED_TOKENS = 2048


def pretrained_budgets(
    job: Job, from_user: Mapping[str, Any], recorded: Mapping[str, Any], config: ModelConfig, tokenizer: Tokenizer
) -> dict[str, int]:
    """Values for the three budgets and max_dec_len. Those that the user has not set make room for those that they have.

    Training and evaluation keep the budgets that a checkpoint records. A chat model that is asked for replies does
    not: it was pretrained on all its positions, however short the rows of its fine-tuning were.
    """
    positions = min(config.max_position_embeddings, from_user.get("max_seq_len", config.max_position_embeddings))
    total = positions
    if from_user.get("sample_packing") and "max_seq_len" not in from_user:
        total = min(total, _MOST_DEFAULT_PACKED_TOKENS)
    budgets = {"max_knowledge_len": total // 4, "max_src_len": total - 2 * (total // 4), "max_tgt_len": total // 4}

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
