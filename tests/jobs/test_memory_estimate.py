"""The dry run's estimate, against what a real job holds. tools/benchmark/memory_estimate.py has the process's peak."""

import re

import paddle
import pytest

from knover.commands.memory_estimate import estimate
from knover.commands.train import trainer_for
from knover.models.narrow_products import QuantizedMatrix
from knover.models.narrow_weights import named_weights
from knover.runtime.precision import Precision
from tests.support import plan, run, write_architecture


def bytes_of(weight):
    tensors = (weight.codes, weight.scales) if isinstance(weight, QuantizedMatrix) else (weight,)
    return sum(item.numpy().nbytes for item in tensors)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optimizer": "Muon"},
        {"lora_rank": 4, "weight_dtype": "float16"},
        {"lora_rank": 4, "load_in_8bit": True},
        {"lora_rank": 4, "load_in_4bit": True, "lora_modules_to_save": "embed_tokens"},
    ],
    ids=str,
)
def test_weights_and_optimiser_state_are_what_the_trainer_holds(options, training, trained):
    job = plan("train", **training, **options, init_params=trained["UnifiedTransformer"])
    parts = estimate(job, job.model, Precision()).parts
    trainer = trainer_for(job)
    model = trainer.task.model
    assert parts["weights"] == sum(map(bytes_of, named_weights(model).values()))
    assert parts["gradients"] == sum(map(bytes_of, model.trainable().values()))
    assert parts["optimizer"] == pytest.approx(trainer.stepper.optimizer.state_bytes(), rel=0.05)


@pytest.mark.parametrize("keys", [{}, {"gated_mlp": True, "norm_type": "rms_norm", "position_type": "rotary"}], ids=str)
def test_activations_are_about_what_autograd_keeps(keys, training):
    write_architecture(training["config_path"], **keys, hidden_size=32, num_hidden_layers=12)
    job = plan("train", **training | {"batch_size": 60}, dropout=0, sample_packing=True)
    task = trainer_for(job).task
    (examples,) = task.stream(job.data, shuffled=True)
    batch, kept = task.batch(examples, for_training=True), {}

    def keep(saved):
        if saved.shape and saved.size >= len(batch.sequences.token_ids) * 32:
            kept[saved.data_ptr()] = saved
        return saved

    with paddle.autograd.saved_tensors_hooks(keep, lambda saved: saved):
        task.model.label_states(batch)
    estimated = estimate(job, job.model, Precision()).parts["activations"]
    assert estimated == pytest.approx(sum(map(bytes_of, kept.values())), rel=0.2)


def test_the_batch_is_sized_from_the_data_and_not_from_the_budgets(training):
    out = run("train", **training | {"batch_size": 1}, max_src_len=200, max_tgt_len=100, dry_run=True).ok().out
    longest = max(len(example.record) for example in plan("train", **training, max_src_len=200, max_tgt_len=100).data)
    assert int(re.search(r"tokens in a batch +(\d+)", out)[1]) == longest - 1 < 299
