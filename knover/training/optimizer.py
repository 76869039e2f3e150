"""The optimiser of a model, however its weights are divided, with its state under the weights' own names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from knover.checkpoint.base import SELECTOR, Checkpoint
from knover.checkpoint.pieces import Piece
from knover.common.errors import UserError
from knover.common.regions import flat_regions
from knover.config.training_options import StepOptions
from knover.models.base import DialogueModel
from knover.runtime.dist_tensors import all_reduce_sum, is_sharded, local_value, own_region
from knover.runtime.ranks import Ranks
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
        # Ranks can divide a weight's state only if they all hold the weight, which is not so for an expert.
        held = ranks.gather_along("sharding", set(self.parameters)) if shards > 1 else [set()]
        held_by_all = set.intersection(*held)
        self._rules: dict[str, AdamW | Muon] = {}
        unsharded, matrices = {}, {}
        for name, local in self.parameters.items():
            plain_name = name.removeprefix(SELECTOR)  # a second transformer follows the rules of the first
            lr_scale = decay ** _depth_from_top(plain_name, len(model.transformer.layers))
            trained = Trained(local, lr_scale, is_decayed=local.ndim > 1 or plain_name in _DECAYED_BIASES)
            is_a_shard = ranks.degrees.shards_weights and is_sharded(self._weights[name])
            if options.optimizer == "Muon" and local.ndim == 2 and plain_name.startswith("transformer.layers."):
                matrices[name] = trained
            elif name in held_by_all and local.ndim > 1 and local.size % shards == 0 and not is_a_shard:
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

    def weight_piece(self, name: str) -> Piece:
        """The part of a weight that `parameters` has."""
        weight = self._weights[name]
        return Piece(name, own_region(weight), tuple(weight.shape))

    def own_slots(self, kind: str) -> Iterator[tuple[list[Piece], Tensor]]:
        """Like `slots`, with nothing gathered. Flattened, each tensor is its pieces one after the other."""
        for name in self.parameters:
            rule = self._rules[name]
            if kind in rule.SLOTS:
                local = rule.own_slot(kind, name) if isinstance(rule, ShardedAdamW) else rule.slot(kind, name)
                yield self._slot_pieces(kind, name), local

    def norms(self, local_tensors: Mapping[str, Tensor]) -> dict[str, float]:
        """The L2 norms of tensors that are sharded like the weights of the same names. Every rank must call this."""
        if not local_tensors:
            return {}
        with paddle.no_grad():
            flat_tensors = {name: local.flatten() for name, local in local_tensors.items()}
            squares = {name: flat @ flat for name, flat in flat_tensors.items()}
            sharded_over: dict[tuple[int, ...], list[str]] = defaultdict(list)  # an expert's mesh may be smaller
            for name in squares:
                if is_sharded(self._weights[name]):
                    sharded_over[tuple(self._weights[name].process_mesh.process_ids)].append(name)
            for _, names in sorted(sharded_over.items()):
                own = paddle.stack([squares[name] for name in names])
                summed = all_reduce_sum(own, self._weights[names[0]].process_mesh)
                squares |= zip(names, summed.unbind(), strict=True)
            norms = paddle.stack(list(squares.values())).sqrt()  # [tensors]
        return dict(zip(squares, norms.numpy().tolist(), strict=True))

    def restore(self, checkpoint: Checkpoint) -> None:
        """Reads only what this rank holds."""
        for name in self.parameters:
            rule = self._rules[name]
            if isinstance(rule, Muon) and checkpoint.training_shape("moment2", name) is not None:
                raise UserError(
                    f"{checkpoint.path} was trained with AdamW. Unset optimizer, or start from its weights "
                    "alone with init_params."
                )
            for kind in rule.SLOTS:
                pieces = self._slot_pieces(kind, name)
                if checkpoint.training_shape(kind, name) != pieces[0].tensor_shape:
                    hint = "If it was trained with optimizer=Muon, set that again. " if kind == "moment2" else ""
                    raise UserError(
                        f"{checkpoint.path} has no usable {kind} for {checkpoint.stored_name(name)}. {hint}"
                        "To start from its weights alone, set init_params."
                    )
                parts = [checkpoint.training_part(kind, name, piece.region) for piece in pieces]
                rule.set_slot(kind, name, parts[0] if len(parts) == 1 else np.concatenate(parts, axis=None))
            if checkpoint.training_shape("weight", name) is not None:  # the weight before averaging
                region = self.weight_piece(name).region
                self.parameters[name].set_value(checkpoint.training_part("weight", name, region))

    def _slot_pieces(self, kind: str, name: str) -> list[Piece]:
        if not kind.startswith("moment"):  # the other slots are scalars
            return [Piece(name, (range(1),), (1,))]
        piece, rule = self.weight_piece(name), self._rules[name]
        if isinstance(rule, ShardedAdamW):
            return [piece._replace(region=region) for region in flat_regions(piece.region, rule.own_range)]
        return [piece]


def _depth_from_top(name: str, num_layers: int) -> int:
    """0 for the heads, 1 for the last layer, and one more than the first layer for the embeddings."""
    if layer := re.match(r"transformer\.layers\.(\d+)\.", name):
        return num_layers - int(layer[1])
    if name.startswith(_BELOW_THE_LAYERS):
        return num_layers + 1
    return 0
