"""The optimiser of a model, however its weights are divided, with its state under the weights' own names."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import paddle
from paddle import Tensor

from knover.checkpoint.base import SELECTOR, Checkpoint
from knover.common.errors import UserError
from knover.config.training_options import StepOptions
from knover.models.base import DialogueModel
from knover.runtime.dist_tensors import all_reduce_sum, gather_array, is_sharded, local_value, shard_array
from knover.runtime.ranks import Ranks
from knover.runtime.tensors import Floats
from knover.training.adamw import AdamW, ShardedAdamW, Trained
from knover.training.muon import Muon

# Knover exempts biases from weight decay by name, and misses these two. Decaying them reproduces its runs.
_DECAYED_BIASES = ("latent.bias", "transformer.mapping.bias")
_BELOW_THE_LAYERS = ("transformer.embeddings.", "transformer.mapping.", "transformer.before_layers.")


class Optimizer:
    """Gives each weight an update rule. Where a weight is split over ranks, `parameters` has this rank's shard."""

    def __init__(self, model: DialogueModel, options: StepOptions, ranks: Ranks) -> None:
        self._weights: dict[str, Any] = model.trainable()
        self.parameters = {name: local_value(weight) for name, weight in self._weights.items()}
        decay = 1.0 if options.layer_scale is False else options.layer_decay
        shards = ranks.degrees.sharding
        self._rules: dict[str, AdamW | Muon] = {}
        unsharded, matrices = {}, {}
        for name, local in self.parameters.items():
            plain_name = name.removeprefix(SELECTOR)  # a second transformer follows the rules of the first
            lr_scale = decay ** _depth_from_top(plain_name, len(model.transformer.layers))
            trained = Trained(local, lr_scale, is_decayed=local.ndim > 1 or plain_name in _DECAYED_BIASES)
            is_a_shard = ranks.degrees.shards_weights and is_sharded(self._weights[name])
            if options.optimizer == "Muon" and local.ndim == 2 and plain_name.startswith("transformer.layers."):
                matrices[name] = trained
            elif shards > 1 and local.ndim > 1 and local.size % shards == 0 and not is_a_shard:
                self._rules[name] = ShardedAdamW(name, trained, options, ranks.mesh("sharding"))
            else:
                unsharded[name] = trained
        if unsharded:
            self._rules |= dict.fromkeys(unsharded, AdamW(unsharded, options))
        if matrices:
            self._rules |= dict.fromkeys(matrices, Muon(matrices, options))
        self._distinct_rules = list(dict.fromkeys(self._rules.values()))

    def step(self, learning_rate: float, grads: Mapping[str, Tensor], grad_scale: float) -> None:
        """Multiply `grads` by `grad_scale`, in place, and update the weights."""
        with paddle.no_grad():
            if grad_scale != 1:
                for grad in grads.values():
                    grad.scale_(grad_scale)
            for rule in self._distinct_rules:
                rule.step(learning_rate, grads)

    def slots(self, kind: str) -> Iterator[tuple[str, Tensor]]:
        """One kind of optimiser state, such as moment1, for each weight that has it."""
        for name in self.parameters:
            if kind in self._rules[name].SLOTS:
                yield name, self._rules[name].slot(kind, name)

    def state_bytes(self) -> int:
        return sum(rule.state_bytes() for rule in self._distinct_rules)

    def gather(self, name: str, local: Tensor) -> Floats:
        """The whole of a tensor that is sharded like the named weight. Every rank must call this."""
        return gather_array(self._weights[name], local)

    def norms(self, local_tensors: Mapping[str, Tensor]) -> dict[str, float]:
        """The L2 norms of tensors that are sharded like the weights of the same names. Every rank must call this."""
        if not local_tensors:
            return {}
        weights = [self._weights[name] for name in local_tensors]
        with paddle.no_grad():
            flat_tensors = (local.flatten() for local in local_tensors.values())
            squares = paddle.stack([flat @ flat for flat in flat_tensors])  # [tensors]
            if sharded := [weight for weight in weights if is_sharded(weight)]:
                summed = all_reduce_sum(squares.clone(), sharded[0].process_mesh)
                squares = paddle.where(paddle.to_tensor([is_sharded(weight) for weight in weights]), summed, squares)
        return dict(zip(local_tensors, squares.sqrt().numpy().tolist(), strict=True))

    def restore(self, checkpoint: Checkpoint) -> None:
        for name, weight in self._weights.items():
            if isinstance(self._rules[name], Muon) and checkpoint.training_tensor("moment2", name) is not None:
                raise UserError(
                    f"{checkpoint.path} was trained with AdamW. Unset optimizer, or start from its weights "
                    "alone with init_params."
                )
            for kind in self._rules[name].SLOTS:
                stored = checkpoint.training_tensor(kind, name)
                is_moment = kind.startswith("moment")  # the other slots are scalars
                if stored is None or list(stored.shape) != (list(weight.shape) if is_moment else [1]):
                    hint = "If it was trained with optimizer=Muon, set that again. " if kind == "moment2" else ""
                    raise UserError(
                        f"{checkpoint.path} has no usable {kind} for {checkpoint.stored_name(name)}. {hint}"
                        "To start from its weights alone, set init_params."
                    )
                self._rules[name].set_slot(kind, name, shard_array(weight, stored) if is_moment else stored)
            if (unaveraged := checkpoint.training_tensor("weight", name)) is not None:
                self.parameters[name].set_value(shard_array(weight, unaveraged))


def _depth_from_top(name: str, num_layers: int) -> int:
    """0 for the heads, 1 for the last layer, and one more than the first layer for the embeddings."""
    if layer := re.match(r"transformer\.layers\.(\d+)\.", name):
        return num_layers - int(layer[1])
    if name.startswith(_BELOW_THE_LAYERS):
        return num_layers + 1
    return 0
