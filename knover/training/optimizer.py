"""The optimiser of a model, however its weights are divided, with its state under the weights' own names."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import paddle
from paddle import Tensor

from knover.checkpoint.base import Checkpoint
from knover.common.errors import UserError
from knover.config.training_options import StepOptions
from knover.models.base import DialogueModel
from knover.runtime.dist_tensors import all_reduce_sum, gather_array, is_sharded, local_value, shard_array
from knover.runtime.ranks import Ranks
from knover.runtime.tensors import Floats
from knover.training.adamw import AdamW, ShardedAdamW, Trained
from knover.training.muon import Muon

# Knover tells biases by their names, and these two slipped through. Its runs are reproduced as they were.
_DECAYED_BIASES = ("latent.bias", "transformer.mapping.bias")
_BELOW_THE_LAYERS = ("transformer.embeddings.", "transformer.mapping.", "transformer.before_layers.")


class Optimizer:
    """Its tensors are plain: of a weight that is split, they are this rank's shard."""

    def __init__(self, model: DialogueModel, options: StepOptions, ranks: Ranks) -> None:
        self._weights: dict[str, Any] = model.trainable()
        self.parameters = {name: local_value(weight) for name, weight in self._weights.items()}
        decay = 1.0 if options.layer_scale is False else options.layer_decay
        shards = ranks.degrees.sharding
        self._rules: dict[str, AdamW | Muon] = {}
        unsharded, matrices = {}, {}
        for name, local in self.parameters.items():
            rate_factor = decay ** _depth_from_top(name, len(model.transformer.layers))
            trained = Trained(local, rate_factor, is_decayed=local.ndim > 1 or name in _DECAYED_BIASES)
            is_a_shard = ranks.degrees.shards_weights and is_sharded(self._weights[name])
            if options.optimizer == "Muon" and local.ndim == 2 and name.startswith("transformer.layers."):
                matrices[name] = trained
            elif shards > 1 and local.ndim > 1 and local.size % shards == 0 and not is_a_shard:
                self._rules[name] = ShardedAdamW(name, trained, options, ranks.mesh("sharding"))
            else:
                unsharded[name] = trained
        if unsharded:
            self._rules |= dict.fromkeys(unsharded, AdamW(unsharded, options))
        if matrices:
            self._rules |= dict.fromkeys(matrices, Muon(matrices, options))
        self._distinct = list(dict.fromkeys(self._rules.values()))

    def step(self, learning_rate: float, gradients: Mapping[str, Tensor], gradient_factor: float) -> None:
        with paddle.no_grad():
            if gradient_factor != 1:
                for gradient in gradients.values():
                    gradient.scale_(gradient_factor)
            for rule in self._distinct:
                rule.step(learning_rate, gradients)

    def slots(self, kind: str) -> Iterator[tuple[str, Tensor]]:
        names = (name for name in self.parameters if kind in self._rules[name].SLOTS)
        return ((name, self._rules[name].slot(kind, name)) for name in names)

    def state_bytes(self) -> int:
        return sum(rule.state_bytes() for rule in self._distinct)

    def whole(self, name: str, local: Tensor) -> Floats:
        """Of something that is shaped like the named weight. Every rank must call this, and `norms`."""
        return gather_array(self._weights[name], local)

    def norms(self, local_tensors: Mapping[str, Tensor]) -> dict[str, float]:
        if not local_tensors:
            return {}
        with paddle.no_grad():
            squares = paddle.stack([flat @ flat for flat in (local.flatten() for local in local_tensors.values())])
            if split := [self._weights[name] for name in local_tensors if is_sharded(self._weights[name])]:
                are_split = paddle.to_tensor([is_sharded(self._weights[name]) for name in local_tensors])
                squares = paddle.where(are_split, all_reduce_sum(squares.clone(), split[0].process_mesh), squares)
        return dict(zip(local_tensors, squares.sqrt().numpy().tolist(), strict=True))

    def restore(self, checkpoint: Checkpoint) -> None:
        for name, weight in self._weights.items():
            if isinstance(self._rules[name], Muon) and checkpoint.training_tensor("moment2", name) is not None:
                raise UserError(
                    f"{checkpoint.path} was trained with AdamW. Unset optimizer, or start from its weights "
                    "alone with init_params."
                )
            for kind in self._rules[name].SLOTS:
                stored, is_moment = checkpoint.training_tensor(kind, name), kind.startswith("moment")
                if stored is None or list(stored.shape) != (list(weight.shape) if is_moment else [1]):
                    hint = "If it was trained with optimizer=Muon, set that again. " * (kind == "moment2")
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
    return num_layers + 1 if name.startswith(_BELOW_THE_LAYERS) else 0
