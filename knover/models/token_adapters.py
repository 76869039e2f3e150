"""Training added tokens beside LoRA, while the rest of the token table and the output layer stay frozen.

Training those two matrices whole would take 17 GB on a 7B model with 152,064 tokens.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from knover.config.lora_targets import TOKEN_DELTA
from knover.models.base import DialogueModel
from knover.models.heads import VocabularyHead
from knover.models.layers import zeros


def add_token_adapters(model: DialogueModel, num_tokens: Mapping[str, int]) -> None:
    """Give each such matrix whose name is a key of `num_tokens` a trained change to that many of its last tokens."""
    config, table = model.config, model.transformer.embeddings.token
    layers: list[tuple[str, Any]] = list(model.named_sublayers())
    for name, layer in layers:
        if (layer is table or isinstance(layer, VocabularyHead)) and f"{name}.weight" in num_tokens:
            delta = layer.create_parameter([num_tokens[f"{name}.weight"], config.emb_size], zeros())
            setattr(layer, TOKEN_DELTA, delta)
            layer.uses_adapter = True
    if hasattr(table, TOKEN_DELTA):
        table.register_forward_post_hook(_add_to_embeddings)
    for _, head in layers:
        if isinstance(head, VocabularyHead):
            owner = table if config.weight_sharing else head
            if hasattr(owner, TOKEN_DELTA):
                head.adjust_logits = partial(_add_to_logits, owner)


def _add_to_embeddings(table: Any, inputs: Any, embedded: Tensor) -> Tensor:
    if not table.uses_adapter:
        return embedded
    delta = getattr(table, TOKEN_DELTA)
    first_id = table.weight.shape[0] - len(delta)
    with_zero_row = paddle.concat([paddle.zeros([1, delta.shape[1]]), delta])  # row 0 serves every older token
    rows = paddle.clip(inputs[0] - (first_id - 1), min=0)  # [tokens]
    return embedded + F.embedding(rows, with_zero_row)


def _add_to_logits(owner: Any, hidden: Tensor, logits: Tensor) -> Tensor:
    if not owner.uses_adapter:
        return logits
    change = paddle.matmul(hidden, getattr(owner, TOKEN_DELTA), transpose_y=True)  # [tokens, num_tokens]
    unchanged = paddle.zeros([len(hidden), logits.shape[1] - change.shape[1]], change.dtype)
    return logits + paddle.concat([unchanged, change], axis=1)
