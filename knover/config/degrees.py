"""How a job's ranks divide its work."""

from dataclasses import dataclass

from knover.common.errors import UserError, counted
from knover.config.jobs import EVALUATE, LIVE_JOBS, SCORED_JOBS
from knover.config.model_config import ModelConfig
from knover.config.options import Options


@dataclass(frozen=True)
class Degrees:
    dp: int = 1
    sharding: int = 1
    mp: int = 1
    shards_weights: bool = False

    @property
    def data(self) -> int:
        """How many batches are worked on at once."""
        return self.dp * self.sharding

    @property
    def ranks(self) -> int:
        return self.data * self.mp


def resolve_degrees(options: Options, ranks: int) -> Degrees:
    """Raises UserError unless their product can be `ranks`."""
    given, is_scored = options.parallel, options.job.does(SCORED_JOBS)
    dp, sharding, mp = given.dp_degree, given.sharding_degree if given.use_sharding else 1, given.mp_degree
    if not is_scored:
        if sharding > 1:
            raise UserError("sharding_degree is for training and evaluation. To split the model here, set mp_degree.")
        sharding = 1
        if given.use_sharding and not mp:
            mp = max(ranks // (dp or 1), 1)
    mp = mp or 1
    sharding = sharding or max(ranks // (mp * (dp or 1)), 1)
    dp = dp or max(ranks // (mp * sharding), 1)
    degrees = Degrees(dp, sharding, mp, sharding > 1 and (given.shard_weights or options.job.does(EVALUATE)))
    if degrees.ranks != ranks:
        raise UserError(
            f"dp_degree={dp} x sharding_degree={sharding} x mp_degree={mp} is {degrees.ranks}, but the job has "
            f"{counted(ranks, 'rank')}. Change the degrees, or nproc_per_node or CUDA_VISIBLE_DEVICES."
        )
    if options.job.does(LIVE_JOBS) and degrees.data > 1:
        raise UserError(f"{options.job.name} can use several ranks only to split the model. Set mp_degree={ranks}.")
    if degrees.shards_weights and mp > 1:
        raise UserError("Weights that mp_degree splits cannot be sharded too. Unset shard_weights or sharding_degree.")
    return degrees


def why_unsplittable(config: ModelConfig, mp_degree: int) -> str | None:
    for name in (
        "num_attention_heads",
        "num_key_value_heads",
        "inner_hidden_size",
        "expert_hidden_size",
        "shared_expert_hidden_size",
    ):
        if getattr(config, name) % mp_degree:
            return f"mp_degree={mp_degree} does not divide the model's {name}, {getattr(config, name)}."
    return None
