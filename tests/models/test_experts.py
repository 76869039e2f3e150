import math
import re
from pathlib import Path

import numpy as np
import paddle
import pytest

from knover.config.model_config import ModelConfig
from knover.models.experts import Experts
from tests.support import EXPERTS, MODELS, TINY, metrics, run, same_bits, weights, write_architecture

ROUTINGS = [
    {},
    {"normalize_expert_weights": False, "expert_weight_scale": 2.5},
    {"normalize_expert_weights": False, "router_pre_softmax": False},
    {"num_experts_per_token": 1},
    {"router_activation": "sigmoid", "expert_bias": True, "num_shared_experts": 2, "shared_expert_gate": True},
    {"router_activation": "sigmoid", "num_experts_per_token": 4, "num_expert_groups": 4, "expert_groups_per_token": 2},
    {"expert_capacity_factor": 0.8},
    {"expert_capacity_factor": 0.8, "expert_drop_policy": "position"},
]


def mixture(**keys):
    shape = ModelConfig(**TINY | {"num_experts": 12, "expert_hidden_size": 5} | keys)
    block, rng = Experts(shape), np.random.default_rng(0)
    for weight in block.parameters():
        weight.set_value(rng.normal(0, 0.4, weight.shape).astype("float32"))
    return shape, block, rng.normal(size=(30, 16)).astype("float32")


def token_by_token(shape, block, hidden):
    """The description once more, in loops."""
    choices, mean_scores = [], 0
    for token, row in enumerate(hidden):
        logits = row @ block.router.numpy()
        scores = np.exp(logits) / (np.exp(logits).sum() if shape.router_activation == "softmax" else 1 + np.exp(logits))
        mean_scores += scores / scores.sum() / len(hidden)
        biased = scores + (block.router_bias.numpy() if shape.expert_bias else 0)
        groups = np.split(np.arange(12), shape.num_expert_groups)
        groups.sort(key=lambda group: -sum(sorted(biased[group])[-2:]))
        open_experts = np.concatenate(groups[: shape.expert_groups_per_token or None])
        chosen = sorted(open_experts, key=lambda expert: -biased[expert])[: shape.num_experts_per_token]
        own = scores[chosen] if shape.router_pre_softmax else np.exp(logits[chosen]) / np.exp(logits[chosen]).sum()
        own = own / own.sum() if shape.normalize_expert_weights and len(own) > 1 else own
        choices += [(token, *pair) for pair in zip(chosen, own * shape.expert_weight_scale, strict=True)]
    output, balance = np.zeros_like(hidden), 0
    for expert in range(12):
        queue = [(token, weight) for token, chosen, weight in choices if chosen == expert]
        balance += 12 * len(queue) / len(choices) * mean_scores[expert]
        if shape.expert_drop_policy == "probs":
            queue.sort(key=lambda item: -item[1])
        for token, weight in queue[: math.ceil(shape.expert_capacity_factor * len(choices) / 12) or None]:
            output[token] += weight * block.experts[expert](paddle.to_tensor(hidden[[token]])).numpy()[0]
    if shape.num_shared_experts:
        output += block.shared(paddle.to_tensor(hidden)).numpy() / (1 + np.exp(-hidden @ block.shared_gate.numpy()))
    return output, balance


@pytest.mark.parametrize("keys", ROUTINGS)
def test_routing(keys):
    shape, block, hidden = mixture(**keys)
    expected, balance = token_by_token(shape, block, hidden)
    block.calls = []
    output = block(paddle.to_tensor(hidden))
    np.testing.assert_allclose(output.numpy(), expected, atol=1e-4)
    assert float(block.calls[0].balance_loss) == pytest.approx(balance, rel=1e-5)
    assert bool(block.calls[0].dropped) == bool(shape.expert_capacity_factor)
    output.sum().backward()
    assert np.abs(block.router.grad.numpy()).max() > 1e-3


def test_only_the_chosen_experts_compute_and_nothing_is_dropped_outside_training():
    _, block, hidden = mixture(expert_capacity_factor=0.1)
    rows = []
    for expert in block.experts:
        expert.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    block.eval()
    block(paddle.to_tensor(hidden[:1]))
    assert rows == [1, 1]
    block(paddle.to_tensor(hidden))
    assert sum(rows) == 2 + 2 * 30


@pytest.mark.parametrize("model", MODELS)
def test_resuming_and_recomputing_change_no_bit(training, model):
    training |= {"model": model, "config_path": write_architecture(Path("moe.json"), **EXPERTS), "ema_decay": 0.5}
    run("train", **training).ok()
    run("train", **training | {"save_path": "again", "max_steps": 3}, use_recompute=True).ok()
    run("train", **training | {"save_path": "again"}, resume_training=True, recompute_attention=True).ok()
    assert same_bits("out/latest", "again/latest")
    assert weights("out/latest")["transformer.layers.1.mlp.router_bias"].any()
    assert [line["aux_loss"] for line in metrics("out")] == [line["aux_loss"] for line in metrics("again")]


def test_both_kinds_of_balancing_even_out_the_load(training):
    def imbalance(name, **keys):
        shape = write_architecture(Path("moe.json"), num_experts=8, **keys)
        run("train", **training | {"config_path": shape, "save_path": name, "max_steps": 50, "batch_size": 16}).ok()
        return np.mean([line["expert_imbalance"] for line in metrics(name)[-10:]])

    unbalanced = imbalance("none")
    assert imbalance("loss", expert_aux_loss_coef=1) < 0.75 * unbalanced
    assert imbalance("bias", expert_bias=True, expert_bias_update_rate=0.01) < 0.75 * unbalanced


def test_the_load_is_shown(training):
    training["config_path"] = write_architecture(Path("moe.json"), **EXPERTS, num_dense_layers=1)
    out = (
        run("train", **training, print_expert_load=True, tensorboard_dir="b", log_expert_load_to_tensorboard=True)
        .ok()
        .out
    )
    shares = [float(word[:-1]) for word in re.search(r"step: 6, layer 1: (.*)", out)[1].split()]
    assert "layer 0" not in out and sum(shares) == pytest.approx(100, abs=0.3)
    assert max(shares) * 6 / 100 == pytest.approx(metrics("out")[-1]["expert_imbalance"], abs=0.01)
    assert b"expert_load_1/5" in next(Path("b").iterdir()).read_bytes()


@pytest.mark.parametrize(
    ("keys", "word"),
    [
        ({"num_experts_per_token": 7}, "at most 6"),
        ({"num_expert_groups": 4}, "multiple"),
        ({"num_expert_groups": 6, "expert_groups_per_token": 1}, "at most 1"),
        ({"num_dense_layers": 2}, "no layer"),
    ],
)
def test_a_mixture_that_cannot_be(training, keys, word):
    run("train", **training | {"config_path": write_architecture(Path("a.json"), **EXPERTS | keys)}).refused(word)


def test_the_balancing_loss_does_not_make_all_layers_recompute_at_once(training, monkeypatch):
    """Each layer runs again only when the backward pass has left the one above it."""
    events, forward = [], Experts.forward

    def noted(self, hidden):
        events.append("forward")
        hidden.register_hook(lambda _: events.append("backward"))
        return forward(self, hidden)

    monkeypatch.setattr(Experts, "forward", noted)
    training |= {"config_path": write_architecture(Path("moe.json"), **EXPERTS), "max_steps": 1, "do_eval": False}
    run("train", **training, use_recompute=True).ok()
    assert events == ["forward", "forward", "forward", "backward", "forward", "backward"]
