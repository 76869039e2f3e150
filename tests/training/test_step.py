import math
from contextlib import nullcontext

import numpy as np
import pytest

from knover.commands.building import build_task
from knover.models.attention import SelfAttention
from knover.models.unified_transformer import UnifiedTransformer
from knover.runtime.precision import Precision
from tests.support import (
    MODELS,
    NO_DROPOUT,
    checkpoint_names,
    evaluation,
    losses,
    metrics,
    plan,
    run,
    same_bits,
    weights,
    write_architecture,
    write_rows,
)

TOKENS = "transformer.embeddings.token.weight"


def series(save_path, name, split="train"):
    return [line[name] for line in metrics(save_path, split)]


@pytest.mark.parametrize("model", MODELS)
def test_accumulation_equals_one_large_batch(model, training):
    write_architecture(training["config_path"], **NO_DROPOUT)
    options = training | {"model": model, "sort_pool_size": 0, "use_nsp": True, "use_entropy": True, "max_steps": 10}
    run("train", **options | {"batch_size": 9, "save_path": "large"}).ok()
    run("train", **options | {"batch_size": 3}, gradient_accumulation_steps=3).ok()
    for name in ("loss", "grad_norm", "epoch"):
        assert series("out", name) == pytest.approx(series("large", name), rel=1e-4)


@pytest.mark.parametrize(("model", "layers"), [("UnifiedTransformer", 1), ("Plato", 2), ("NSPModel", 3)])
def test_recomputing_runs_the_layers_twice_and_changes_no_bit(model, layers, training, monkeypatch):
    calls, forward = [], SelfAttention.forward
    monkeypatch.setattr(
        SelfAttention, "forward", lambda self, *inputs: calls.append(self.training) or forward(self, *inputs)
    )
    run("train", **training | {"model": model, "save_path": "plain"}).ok()
    plain_calls = sum(calls)
    run("train", **training | {"model": model}, use_recompute=True, checkpointing_every_n_layers=layers).ok()
    assert sum(calls) == 3 * plain_calls
    assert same_bits("plain/latest", "out/latest")


def test_one_seed_governs_the_run(training):
    for name, seed in (("first", 1), ("again", 1), ("other", 2)):
        run("train", **training | {"save_path": name}, seed=seed).ok()
    assert same_bits("first/latest", "again/latest")
    assert np.abs(weights("first/latest")[TOKENS] - weights("other/latest")[TOKENS]).mean() > 0.1


def test_dropout_differs_from_step_to_step_and_is_off_in_validation(training, tmp_path):
    one_row = write_rows(tmp_path / "one.tsv", 1)
    run("train", **training | {"train_file": one_row, "lr": 0}, validation_steps=1).ok()
    assert len(set(series("out", "loss"))) == 6
    assert len(set(series("out", "loss", "valid"))) == 1


def test_the_dropout_option_replaces_every_rate_and_is_kept(training, tmp_path):
    write_architecture(training["config_path"], embedding_dropout_prob=0.3)
    options = training | {"train_file": write_rows(tmp_path / "one.tsv", 1), "lr": 0}
    run("train", **options, dropout=0).ok()
    assert len(set(series("out", "loss"))) == 1
    del options["config_path"]
    run("train", **options | {"save_path": "kept"}, init_params="out/latest").ok()
    assert series("kept", "loss") == series("out", "loss")
    run("train", **options | {"save_path": "again"}, init_params="out/latest", dropout=0.2).ok()
    assert len(set(series("again", "loss"))) == 6


@pytest.mark.parametrize(
    ("limits", "steps"), [({"max_steps": 0, "num_epochs": 2}, 16), ({"max_steps": 12, "num_epochs": 9}, 12)]
)
def test_warm_up_and_decay_are_worked_out_from_the_data(limits, steps, training):
    run("train", **training | limits, gradient_accumulation_steps=2, lr_scheduler="linear", warmup_ratio=0.25).ok()
    rates = np.interp(range(1, steps + 1), [0, steps / 4, steps], [0, 0.01, 0])
    assert series("out", "lr") == pytest.approx(list(rates))


def test_the_warm_up_rises_from_warmup_lr_init(training):
    run("train", **training | {"max_steps": 5}, warmup_steps=4, warmup_lr_init=0.002, lr_scheduler="constant").ok()
    assert series("out", "lr") == pytest.approx([0.004, 0.006, 0.008, 0.01, 0.01])
    run("train", **training | {"save_path": "b"}, warmup_steps=4, warmup_lr_init=0.1).refused("above learning_rate")


def test_start_step_moves_the_counter_and_not_the_schedule(training):
    run("train", **training | {"max_steps": 103}, start_step=100, warmup_steps=4, save_steps=2).ok()
    assert series("out", "step") == [101, 102, 103]
    assert series("out", "lr") == pytest.approx([0.0025, 0.005, 0.0075])
    assert "step_102" in checkpoint_names("out")


@pytest.mark.parametrize(
    ("options", "decay"),
    [({"layer_decay": 0.5}, 0.5), ({"layer_scale": True}, 0.65), ({"layer_decay": 0.5, "layer_scale": False}, 1)],
)
def test_layer_decay_scales_each_layers_update(options, decay, training):
    run("train", **training | {"max_steps": 1, "lr": 0, "save_path": "before"}).ok()
    run("train", **training | {"max_steps": 1}, **options).ok()
    before, after = weights("before/latest"), weights("out/latest")
    names = ("lm_head.dense.weight", "transformer.layers.1.mlp.up.weight", "transformer.layers.0.mlp.up.weight", TOKENS)
    moved = [np.abs(after[name] - before[name]).max() for name in names]  # Adam's first update is the rate itself
    assert moved == pytest.approx([0.01 * decay**depth for depth in range(4)], rel=1e-3)


@pytest.mark.parametrize("option", [{"ema_decay": 0.75}, {"ema_alpha": 0.25}])
def test_the_average_is_what_is_validated_and_saved(option, training):
    run("train", **training | {"max_steps": 1, "lr": 0, "save_path": "initial"}).ok()
    run("train", **training | {"save_path": "plain"}, save_steps=1).ok()
    run("train", **training, **option, validation_steps=2).ok()
    expected = weights("initial/latest")[TOKENS]
    for step in range(1, 7):
        expected = 0.75 * expected + 0.25 * weights(f"plain/step_{step}")[TOKENS]
    np.testing.assert_allclose(weights("out/latest")[TOKENS], expected, atol=1e-6)
    assert losses("out") == losses("plain")
    run("evaluate", init_params="out/latest", eval_file=training["valid_file"]).ok()
    assert evaluation("output")["loss"] == pytest.approx(losses("out", "valid")[-1][1], rel=1e-5)


@pytest.fixture
def spoil(monkeypatch):
    """Multiplies the loss of some training steps by a factor, or with `gradient` only their gradient."""

    def install(factors, gradient=False):
        forward, calls = UnifiedTransformer.forward, []

        def spoilt(self, batch):
            terms = forward(self, batch)
            calls.extend([1] * self.training)
            if self.training and (factor := factors.get(len(calls))):
                total = terms["lm_loss"].total * (1 if gradient else factor)
                total.register_hook(lambda incoming: incoming * (factor if gradient else 1))
                terms["lm_loss"] = terms["lm_loss"]._replace(total=total)
            return terms

        monkeypatch.setattr(UnifiedTransformer, "forward", spoilt)

    return install


@pytest.mark.parametrize(
    ("factor", "gradient", "reason"),
    [(math.nan, False, "not finite"), (math.inf, True, "not finite"), (1000.0, False, "spike")],
)
def test_an_unfit_step_reaches_neither_the_weights_nor_the_moments(factor, gradient, reason, spoil, training):
    spoil({2: factor, 3: factor, 5: factor}, gradient)
    limits = {"max_nonfinite_steps": 3, "global_norm_spike_count_threshold": 3, "global_norm_spike_threshold": 50}
    outcome = run("train", **training, **limits, use_skip_data_by_global_norm=True, save_steps=1, ema_decay=0.5).ok()
    assert f"Step 2 is skipped ({reason})" in outcome.err
    assert [line.get("skipped") for line in metrics("out")] == [None, reason, reason, None, reason, None]
    assert same_bits("out/step_1", "out/step_3")
    assert not same_bits("out/step_3", "out/step_4")


@pytest.mark.parametrize(
    ("factor", "options", "message"),
    [
        (math.nan, {"max_nonfinite_steps": 3}, "Stopped at step 5"),
        (1e3, {"global_norm_spike_threshold": 50, "check_for_global_norm": True}, "Stopped at step 3"),
        (math.nan, {"check_for_nan_in_loss_and_grad": True}, "Stopped at step 3"),
        (
            1e3,
            {
                "use_skip_data_by_global_norm": True,
                "global_norm_spike_threshold": 50,
                "global_norm_spike_count_threshold": 2,
            },
            "Stopped at step 4",
        ),
    ],
)
def test_too_many_unfit_steps_stop_the_run(factor, options, message, spoil, training):
    spoil(dict.fromkeys(range(3, 7), factor))
    run("train", **training, **options, validation_steps=2).refused(message, list(options)[-1])
    assert np.isfinite(weights("out/latest")[TOKENS]).all()


def test_a_run_that_really_diverges_stops_with_finite_checkpoints(training):
    run("train", **training | {"lr": 1e30, "max_steps": 50}, save_steps=1).refused("not finite", "learning_rate")
    assert all(
        np.isfinite(tensor).all() for name in checkpoint_names("out") for tensor in weights(f"out/{name}").values()
    )


def test_the_loss_scale_adapts_resumes_and_does_not_change_the_update(spoil, training, monkeypatch):
    """A CPU has no float16, so the products stay float32 and overflows are injected."""
    run("train", **training | {"save_path": "unscaled", "max_steps": 2}).ok()
    monkeypatch.setattr("knover.commands.building.start_precision", lambda options: Precision("float16"))
    monkeypatch.setattr(Precision, "autocast", lambda self: nullcontext())
    spoil({3: math.inf, 4: math.inf}, gradient=True)
    options = training | {"amp_loss_scaling": 64, "incr_every_n_steps": 2, "max_nonfinite_steps": 1}
    run("train", **options | {"max_steps": 3}).ok()
    run("train", **options, resume_training=True).ok()
    assert series("out", "loss_scale") == [64, 128, 128, 64, 64, 128]
    for name in ("loss", "grad_norm"):
        assert series("out", name)[:2] == pytest.approx(series("unscaled", name), rel=1e-6)


def test_train_on_inputs_learns_the_context_and_validates_on_the_reply(training):
    job = plan("train", **training, train_on_inputs=True)
    example = list(job.data)[1]
    task = build_task(job)
    assert list(task.batch([example], for_training=True).label_ids) == [
        token for token in example.record.token_ids if token != 1
    ]
    assert list(task.batch([example], for_training=False).label_ids) == example.record.reply_ids

    run("train", **training, train_on_inputs=True).ok()
    assert plan("interact", init_params="out/latest").architecture.context_attention == "causal"
    run("evaluate", init_params="out/latest", eval_file=training["valid_file"]).ok()
    assert evaluation("output")["loss"] == pytest.approx(losses("out", "valid")[-1][1], rel=1e-5)
    run("train", **training | {"save_path": "next"}, train_on_inputs=True, init_params="out/latest").ok()


def test_train_on_inputs_refuses_a_context_that_sees_its_labels(training, trained):
    weights_too = {"init_params": trained["UnifiedTransformer"], "context_attention": "causal"}
    for options in ({"context_attention": "bidirectional"}, weights_too):
        run("train", **training, train_on_inputs=True, **options).refused(
            "train_on_inputs needs a causal context", "both ways"
        )
