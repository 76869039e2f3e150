"""Which layers and weights belong to each stage of a pipeline."""

import re
from dataclasses import dataclass
from itertools import accumulate, pairwise

from knover.common.errors import UserError, counted
from knover.config.model_config import ModelConfig

TOKEN_TABLE = "transformer.embeddings.token."
_BELOW_THE_LAYERS = ("transformer.embeddings.", "transformer.mapping.", "transformer.before_layers.")


@dataclass(frozen=True)
class Stage:
    """The first stage also has the embeddings, and the last the final norm and the heads."""

    config: ModelConfig
    index: int
    depths: range

    @property
    def is_first(self) -> bool:
        return self.depths.start == 0

    @property
    def is_last(self) -> bool:
        return self.depths.stop == self.config.num_hidden_layers

    def holds(self, name: str, is_tied: bool) -> bool:
        """Whether the named weight is here. If a head uses the token table (`is_tied`), both ends hold a copy."""
        if layer := re.match(r"transformer\.layers\.(\d+)\.", name):
            return int(layer[1]) * self.config.n_layer_per_block in self.depths
        if name.startswith(TOKEN_TABLE) and is_tied:
            return self.is_first or self.is_last
        return self.is_first if name.startswith(_BELOW_THE_LAYERS) else self.is_last


def plan_stages(config: ModelConfig, pp_degree: int, layers_per_stage: str = "") -> list[Stage]:
    """Raises UserError if the layers cannot be divided so."""
    sizes = _given_sizes(config, pp_degree, layers_per_stage) if layers_per_stage else _even_sizes(config, pp_degree)
    bounds = pairwise(accumulate(sizes, initial=0))
    return [Stage(config, index, range(start, stop)) for index, (start, stop) in enumerate(bounds)]


def _even_sizes(config: ModelConfig, pp_degree: int) -> list[int]:
    """Layers that share their weights stay together. The earlier stages get what is left over."""
    layers, block = config.num_hidden_layers, config.n_layer_per_block
    blocks = [min(block, layers - start) for start in range(0, layers, block)]
    if pp_degree > len(blocks):
        raise UserError(
            f"pp_degree={pp_degree}, but the model has only {counted(len(blocks), 'layer')} with weights of "
            "their own. Each stage needs one, so lower pp_degree."
        )
    each, left_over = divmod(len(blocks), pp_degree)
    counts = [each + (index < left_over) for index in range(pp_degree)]
    return [sum(blocks[start:stop]) for start, stop in pairwise(accumulate(counts, initial=0))]


def _given_sizes(config: ModelConfig, pp_degree: int, layers_per_stage: str) -> list[int]:
    example = ",".join(map(str, _even_sizes(config, pp_degree)))
    words = [word.strip() for word in layers_per_stage.split(",")]
    sizes = [int(word) if word.isdecimal() else 0 for word in words]
    if all(re.fullmatch(r"[+-]\d+", word) for word in words):
        sizes = [max(config.num_hidden_layers // pp_degree + int(word), 0) for word in words]
    if len(sizes) != pp_degree or not all(sizes) or sum(sizes) != config.num_hidden_layers:
        raise UserError(
            f"layers_per_stage={layers_per_stage} must give at least one layer to each of the pp_degree={pp_degree} "
            f"stages, and in all the model's {config.num_hidden_layers}. Try {example}."
        )
    if any(size % config.n_layer_per_block for size in sizes[:-1]):
        raise UserError(
            f"layers_per_stage={layers_per_stage} separates layers that share their weights. Use multiples of "
            f"n_layer_per_block={config.n_layer_per_block}, such as {example}."
        )
    return sizes
