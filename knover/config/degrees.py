"""How a job's ranks divide its work."""

from dataclasses import dataclass, replace

from knover.common.errors import UserError, counted
from knover.config.jobs import EVALUATE, LIVE_JOBS, SCORED_JOBS, TRAIN
from knover.config.model_config import ModelConfig
from knover.config.options import Options


@dataclass(frozen=True)
class Degrees:
    dp: int = 1
    sharding: int = 1
    mp: int = 1
    shards_weights: bool = False
    pp: int = 1
    cp: int = 1
    ep: int = 1
    """It adds no ranks: so many of the data-parallel ranks divide the experts between them."""

    @property
    def data(self) -> int:
        """How many batches are worked on at once."""
        return self.dp * self.sharding

    @property
    def ranks(self) -> int:
        return self.pp * self.data * self.cp * self.mp

    def __str__(self) -> str:
        always = {"dp": self.dp, "sharding": self.sharding, "mp": self.mp}
        if_used = {"pp": self.pp, "cp": self.cp, "ep": self.ep}
        named = always | {name: degree for name, degree in if_used.items() if degree > 1}
        return ", ".join(f"{name}_degree={degree}" for name, degree in named.items())


def resolve_degrees(options: Options, ranks: int) -> Degrees:
    """Raises UserError unless their product can be `ranks`."""
    given, is_scored = options.parallel, options.job.does(SCORED_JOBS)
    dp, sharding, mp = given.dp_degree, given.sharding_degree if given.use_sharding else 1, given.mp_degree
    pp, cp, ep = given.pp_degree, given.cp_degree, given.ep_degree
    if pp > 1 and not options.job.does(TRAIN):
        raise UserError("pp_degree is for training. To split the model here, set pp_degree=1, and mp_degree.")
    if not is_scored:
        for name, degree in (("sharding", sharding), ("cp", cp), ("ep", ep)):
            if degree > 1:
                raise UserError(
                    f"{name}_degree is for training and evaluation. To split the model here, set mp_degree."
                )
        sharding = 1
        if given.use_sharding and not mp:
            mp = max(ranks // (dp or 1), 1)
    mp = mp or 1
    ranks_per_batch = mp * pp * cp
    sharding = sharding or max(ranks // (ranks_per_batch * (dp or 1)), 1)
    dp = dp or max(ranks // (ranks_per_batch * sharding), 1)
    shards_weights = sharding > 1 and (given.shard_weights or options.job.does(EVALUATE))
    degrees = Degrees(dp, sharding, mp, shards_weights, pp, cp, ep)
    if degrees.ranks != ranks:
        product = str(replace(degrees, ep=1)).replace(", ", " x ")
        raise UserError(
            f"{product} is {degrees.ranks}, but the job has {counted(ranks, 'rank')}. "
            "Change the degrees, or nproc_per_node or CUDA_VISIBLE_DEVICES."
        )
    if degrees.data % ep:
        raise UserError(
            f"ep_degree={ep} must divide the number of data-parallel ranks, which hold the experts. The job has "
            f"{degrees.data} of them. Change ep_degree, or nproc_per_node or CUDA_VISIBLE_DEVICES."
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


def why_context_unsplittable(config: ModelConfig, mp_degree: int, cp_degree: int, is_training: bool) -> str | None:
    heads = config.num_attention_heads // mp_degree
    whose = (
        f"the {heads} attention heads that mp_degree leaves a rank" if mp_degree > 1 else f"the {heads} attention heads"
    )
    if cp_degree > heads:
        return f"cp_degree={cp_degree} is more than {whose}, and each rank attends with at least one. Lower it."
    if heads % cp_degree and is_training and config.attention_probs_dropout_prob:
        return (
            f"cp_degree={cp_degree} does not divide {whose}, which dropout in attention needs. "
            "Choose a degree that does, or set the architecture's attention_probs_dropout_prob to 0."
        )
    return None


def why_experts_unsplittable(config: ModelConfig, ep_degree: int) -> str | None:
    if not config.num_experts:
        return f"ep_degree={ep_degree} divides a mixture's experts, and this model has none. Unset it."
    if config.num_experts % ep_degree:
        return f"ep_degree={ep_degree} does not divide the model's {config.num_experts} experts. Choose one that does."
    return None
