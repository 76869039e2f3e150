"""Whether two jobs would write the same output."""

import hashlib
import json
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from knover import __version__
from knover.checkpoint.base import digest_of
from knover.config.job_options import ParallelOptions, RunOptions
from knover.config.options import SPECS
from knover.planning.plan import Plan
from knover.retrieval.corpus import find_documents


def signature_of(plan: Plan, inputs: Iterable[Path], without_effect: Collection[str] = ()) -> str:
    """`without_effect` names further options that cannot change this job's output."""
    options = {
        name: plan.options[name]
        for name, spec in SPECS.items()
        if spec.owner not in (RunOptions, ParallelOptions) and name not in ("prompt_lookup", *without_effect)
    }
    models = [
        [model.checkpoint and model.checkpoint.fingerprint(), model.architecture.to_json(), model.tokenizer.vocabulary]
        for model in filter(None, (plan.model, plan.reranker, plan.partner.model if plan.partner else None))
    ]
    json_options = (plan.options[name] for name in ("logit_bias", "response_format", "tools"))
    inputs = [*inputs, *(Path(value) for value in json_options if os.path.isfile(value))]
    if documents := plan.options.retrieval.documents:
        inputs += find_documents(documents).paths.values()
    described = json.dumps([__version__, options, models, digest_of(inputs)], sort_keys=True, default=dict)
    return hashlib.sha256(described.encode()).hexdigest()
