"""Whether two jobs would write the same output."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from knover import __version__
from knover.checkpoint.base import digest_of
from knover.config.options import SPECS
from knover.planning.plan import Plan

_WITHOUT_EFFECT = ("run", "parallel")


def signature_of(plan: Plan, inputs: Iterable[Path]) -> str:
    options = {name: plan.options[name] for name, spec in SPECS.items() if spec.group not in _WITHOUT_EFFECT}
    if plan.options.job == "self_chat":  # its episodes are written in order, whatever the batches
        del options["batch_size"], options["mem_efficient"]
    models = [
        [model.checkpoint and model.checkpoint.fingerprint(), model.architecture.to_json(), model.tokenizer.vocabulary]
        for model in filter(None, (plan.model, plan.reranker, plan.partner.model if plan.partner else None))
    ]
    described = json.dumps([__version__, options, models, digest_of(inputs)], sort_keys=True, default=dict)
    return hashlib.sha256(described.encode()).hexdigest()
