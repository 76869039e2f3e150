"""How many ranks a job has, and whether its degrees fit them."""

import re
import shlex

from knover.common.errors import Findings
from knover.config.degrees import (
    Degrees,
    resolve_degrees,
    why_context_unsplittable,
    why_experts_unsplittable,
    why_unsplittable,
)
from knover.config.jobs import LIVE_JOBS, SCORED_JOBS, TRAIN
from knover.config.model_config import ModelConfig
from knover.config.options import Options
from knover.config.stages import plan_stages
from knover.runtime import rank_environment
from knover.tasks.table import model_spec


def ranks_per_node(options: Options) -> int:
    parallel = options.parallel
    if parallel.nproc_per_node or not parallel.is_distributed:
        return parallel.nproc_per_node or 1
    gpus = max(rank_environment.usable_gpus(), 1)
    if options.job.does(LIVE_JOBS) and (parallel.mp_degree or not parallel.use_sharding):  # replicas would be idle
        return min(gpus, max(parallel.mp_degree // parallel.nnodes, 1))
    return gpus


def needs_supervisor(options: Options) -> bool:
    parallel = options.parallel
    if rank_environment.is_launched() or options.run.inspect_data or options.run.dry_run:
        return False
    return bool(ranks_per_node(options) * parallel.nnodes > 1 or parallel.distributed_args or parallel.max_restarts)


def plan_degrees(options: Options, config: ModelConfig | None, findings: Findings) -> Degrees:
    parallel, degrees = options.parallel, Degrees()
    if options.job.does(TRAIN) and parallel.pp_degree > 1:
        _check_pipeline(options, config, findings)
    elif options.job.does(TRAIN) and parallel.layers_per_stage:
        findings.notes.append("layers_per_stage does not apply: not used with pp_degree=1.")
    if config and options.job.does(SCORED_JOBS):
        _check_context_and_experts(options, config, findings)
    if not rank_environment.is_launched():
        _check_launch(options, findings)
        if parallel.distributed_args or options.run.inspect_data:  # the ranks will know how many they are
            return degrees
    ranks = (
        rank_environment.world_size() if rank_environment.is_launched() else ranks_per_node(options) * parallel.nnodes
    )
    with findings.collecting():
        degrees = resolve_degrees(options, ranks)
    if config and (problem := why_unsplittable(config, max(degrees.mp, parallel.mp_degree))):
        findings.problems.append(f"{problem} Choose a degree that does.")
    if options.job.does(TRAIN) and options.step.optimizer == "Muon" and degrees.sharding * degrees.mp > 1:
        findings.problems.append(
            "optimizer=Muon needs each matrix whole on every rank. Unset use_sharding and mp_degree, or use AdamW."
        )
    if ranks == 1 and (parallel.is_distributed or parallel.use_sharding):
        findings.notes.append("The job runs in one process, which holds the whole model.")
    return degrees


def _check_pipeline(options: Options, config: ModelConfig | None, findings: Findings) -> None:
    stages, micro_batches = options.parallel.pp_degree, options.step.gradient_accumulation_steps
    if config:
        with findings.collecting():
            plan_stages(config, stages, options.parallel.layers_per_stage)
    spec = model_spec(options)
    if spec and not spec.is_one_pass:
        findings.problems.append(
            f"pp_degree needs a model that runs the layers once for a batch, with its own weights only after them. "
            f"{spec.name} is not declared to (is_one_pass). Unset pp_degree, and use shard_weights or mp_degree."
        )
    if micro_batches < stages:
        findings.warnings.append(
            f"With gradient_accumulation_steps={micro_batches}, a step has fewer micro-batches than stages, "
            f"which then mostly wait for each other. Raise it to {4 * stages} or more, and lower batch_size."
        )


def _check_context_and_experts(options: Options, config: ModelConfig, findings: Findings) -> None:
    mp, cp, ep = options.parallel.mp_degree or 1, options.parallel.cp_degree, options.parallel.ep_degree
    if cp > 1 and (problem := why_context_unsplittable(config, mp, cp, options.job.does(TRAIN))):
        findings.problems.append(problem)
    if ep > 1 and (problem := why_experts_unsplittable(config, ep)):
        findings.problems.append(problem)


def _check_launch(options: Options, findings: Findings) -> None:
    parallel, gpus = options.parallel, rank_environment.usable_gpus()
    if 0 < gpus < parallel.nproc_per_node:
        findings.problems.append(
            f"nproc_per_node={parallel.nproc_per_node}, but only {gpus} GPUs are visible. Lower it."
        )
    if parallel.node_rank >= parallel.nnodes:
        findings.problems.append(f"node_rank counts from 0, so it must be below nnodes={parallel.nnodes}.")
    address = re.fullmatch(r"[\w.-]+:(\d{1,5})", parallel.master)
    if parallel.nnodes > 1 and not (address and 0 < int(address[1]) < 2**16):
        findings.problems.append("nnodes needs master=host:port: the address of machine 0, and a free port there.")
    if parallel.nnodes == 1 and parallel.master:
        findings.notes.append("master does not apply: not used with nnodes=1.")
    try:
        shlex.split(parallel.distributed_args)
    except ValueError:
        findings.problems.append("distributed_args has a quote mark that is not closed. Close it.")
