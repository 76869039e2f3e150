import re

import numpy as np
import paddle
import pytest

from knover.config.training_options import StepOptions
from knover.training.adamw import Trained
from knover.training.muon import Muon, orthogonalised
from tests.support import EXPERTS, losses, run, run_conf, weights, write_architecture, write_conf, write_rows

SHAPES = [(12, 40), (40, 12), (16, 16)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("scale", [1e-8, 1e4])
def test_singular_values_become_about_one_and_the_vectors_stay(shape, scale):
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=shape), full_matrices=False)
    matrix = left * np.geomspace(scale, scale / 100, min(shape)) @ right
    in_own_basis = left.T @ orthogonalised(paddle.to_tensor(matrix, "float32")).numpy() @ right.T
    values = np.diag(in_own_basis)
    assert 0.65 < values.min() <= values.max() < 1.25
    np.testing.assert_allclose(in_own_basis, np.diag(values), atol=1e-3)


def test_no_gradient_is_no_step():
    assert not orthogonalised(paddle.zeros([3, 5])).numpy().any()


@pytest.mark.parametrize("shape", SHAPES)
def test_steps_follow_pytorchs(shape):
    torch = pytest.importorskip("torch")
    start, *gradients = np.random.default_rng(1).normal(size=(6, *shape)).astype(np.float32)
    ours, theirs = paddle.to_tensor(start), torch.nn.Parameter(torch.tensor(start))
    muon = Muon({"w": Trained(ours, 0.5, True)}, StepOptions(weight_decay=0.1, muon_momentum=0.8))
    oracle = torch.optim.Muon([theirs], lr=0.1, weight_decay=0.1, momentum=0.8, adjust_lr_fn="match_rms_adamw")
    for gradient in gradients:
        muon.step(0.2, {"w": paddle.to_tensor(gradient)})
        theirs.grad = torch.tensor(gradient)
        oracle.step()
    expected = theirs.detach().numpy()
    assert np.linalg.norm(ours.numpy() - expected) < 0.03 * np.linalg.norm(expected - start)  # theirs is in bfloat16


def test_it_takes_the_layers_matrices_and_leaves_the_rest_to_adamw(training):
    options = training | {"max_steps": 1}
    run("train", **options | {"save_path": "adamw"}).ok()
    run("train", **options, optimizer="Muon").ok()
    plain, ours = weights("adamw/latest"), weights("out/latest")
    matrices = {name for name in ours if ours[name].ndim == 2 and ".layers." in name}
    assert {name for name in ours if not np.array_equal(ours[name], plain[name])} == matrices


@pytest.mark.parametrize("kind", ["experts", "lora"])
def test_it_trains_experts_and_adapters(kind, training, trained, tmp_path):
    if kind == "experts":
        write_architecture(training["config_path"], **EXPERTS)
    extra = {"init_params": trained["UnifiedTransformer"], "lora_rank": 4} if kind == "lora" else {}
    options = training | {"train_file": write_rows(tmp_path / "one.tsv", 1), "max_steps": 30, "lr": 0.03} | extra
    run("train", **options, optimizer="Muon", dropout=0).ok()
    (_, first), *_, (_, last) = losses("out")
    assert last < first - 0.1


def test_the_dry_run_counts_its_one_moment(training):
    write_architecture(training["config_path"], hidden_size=256)
    estimate = run("train", **training, optimizer="Muon", dry_run=True).ok().out
    real = run("train", **training | {"max_steps": 1}, optimizer="Muon").ok().out
    megabytes = float(re.search(r"Optimiser state: ([\d.]+) MB", real)[1])
    assert float(re.search(r"optimizer +([\d.]+) MB", estimate)[1]) == pytest.approx(megabytes, abs=0.06)


def test_a_run_is_resumed_with_the_optimiser_that_it_had(training):
    plain = training | {"save_path": "plain"}
    run("train", **plain).ok()
    run("train", **plain | {"max_steps": 9}, resume_training=True, optimizer="Muon").refused("trained with AdamW")
    run("train", **training, optimizer="Muon").ok()
    run("train", **training | {"max_steps": 9}, resume_training=True).refused("optimizer=Muon, set that again")


@pytest.mark.parametrize("layout", [{"use_sharding": True}, {"mp_degree": 2}], ids=str)
def test_divided_matrices_are_refused(layout, training, tmp_path):
    conf = write_conf(tmp_path / "a.conf", "train", folder="distributed", **training, **layout, optimizer="Muon")
    run_conf(conf, nproc_per_node=2).refused("optimizer=Muon needs each matrix whole")
