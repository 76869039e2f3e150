"""Pipeline stages through job.sh, against one process with the same batches in each step. Dropout is on."""

import re
from pathlib import Path

import numpy as np
import paddle
import pytest

from knover.common.errors import UserError
from knover.config.model_config import ModelConfig
from knover.config.stages import plan_stages
from knover.models.narrow_weights import named_weights
from knover.models.unified_transformer import UnifiedTransformer
from knover.parallel.pipeline_weights import keep_own_stage
from tests.distributed.test_training import assert_same_run, curves, on_ranks, optimizer_mb
from tests.support import (
    EXPERTS,
    TINY,
    job_sh,
    metrics,
    run,
    same_bits,
    write,
    write_architecture,
    write_conf,
    write_rows,
)
from tests.tasks.test_preferences import pairs

TOKEN_TABLE = "transformer.embeddings.token.weight"


def config(**changes):
    return ModelConfig(**TINY | changes)


@pytest.mark.parametrize(
    ("shape", "pp_degree", "given", "sizes"),
    [
        ({"num_hidden_layers": 10}, 4, "", [3, 3, 2, 2]),
        ({"num_hidden_layers": 10}, 3, "2, 5,3", [2, 5, 3]),
        ({"num_hidden_layers": 9}, 2, "-1,+2", [3, 6]),
        ({"num_hidden_layers": 6, "n_layer_per_block": 2}, 2, "", [4, 2]),
    ],
)
def test_dividing_the_layers(shape, pp_degree, given, sizes):
    stages = plan_stages(config(**shape), pp_degree, given)
    assert [len(stage.depths) for stage in stages] == sizes
    assert [depth for stage in stages for depth in stage.depths] == list(range(shape["num_hidden_layers"]))


@pytest.mark.parametrize("given", ["6", "2,2", "6,0", "3;3", "2,2,2", "-3,+3", "+1,2", "3,3"])
def test_a_wrong_division_is_refused_with_one_that_works(given):
    with pytest.raises(UserError, match=r"layers_per_stage=.* 4,2\."):
        plan_stages(config(num_hidden_layers=6, n_layer_per_block=2), 2, given)


@pytest.mark.parametrize("is_tied", [True, False])
def test_each_weight_is_on_one_stage_but_a_tied_table(is_tied):
    shape, held = config(num_hidden_layers=3, weight_sharing=is_tied, emb_size=8, emb_mapping_in=True), []
    for stage in plan_stages(shape, 3):
        with paddle.LazyGuard():
            model = UnifiedTransformer(shape, None, None)
        everything = set(named_weights(model))
        keep_own_stage(model, stage)
        assert set(named_weights(model)) == everything - set(model.weights_elsewhere)
        held.append(set(named_weights(model)))
    first, middle, last = held
    assert first | middle | last == everything
    assert middle == {name for name in everything if name.startswith("transformer.layers.1.")}
    assert TOKEN_TABLE in first and first & last == ({TOKEN_TABLE} if is_tied else set())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pp_degree": 3, "nproc_per_node": 3}, ["only 2 layers", "lower pp_degree"]),
        ({"layers_per_stage": "2,1"}, ["layers_per_stage=2,1", "Try 1,1"]),
        ({"model": "Plato"}, ["runs the layers once", "Plato"]),
        ({"nproc_per_node": 1}, ["pp_degree=2 is 2", "1 rank"]),
    ],
)
def test_what_a_pipeline_cannot_take_is_refused_at_the_start(options, words, training):
    run("train", **training | {"pp_degree": 2, "nproc_per_node": 2} | options).refused(*words)


@pytest.fixture
def micro_batches(training, tmp_path):
    """An epoch has two steps of three batches, and one of a single batch."""
    return training | {
        "train_file": write_rows(tmp_path / "train.tsv", 26),
        "gradient_accumulation_steps": 3,
        "validation_steps": 2,
        "lr": 0.003,
        "log_dir": tmp_path / "log",
    }


def logged_norms(out):
    lines = re.findall(r"^\[\w+_norm\]\[1\] .*", out, re.MULTILINE)
    return [{name: float(norm) for name, norm in re.findall(r"(\S+): ([^,]+)", line)} for line in lines]


@pytest.mark.slow
def test_two_stages_follow_one_process_resume_exactly_and_continue_under_another_layout(micro_batches, tmp_path):
    options = micro_batches | {"weight_decay": 0.1, "layer_decay": 0.8, "ema_decay": 0.5, "save_steps": 2}
    options |= {"monitor_on": True, "weight_state_format": "log", "monitor_target": r"layers\.1\.mlp|token\."}
    stages = on_ranks(options, 2, tmp_path, pp_degree=2)
    alone = run("train", **options | {"save_path": "alone"}).ok()
    assert_same_run(tmp_path / "out", tmp_path / "alone")
    assert "warning" not in stages.err.lower()
    assert optimizer_mb(stages.out) < optimizer_mb(alone.out)
    assert len(logged_norms(alone.out)) >= 2
    assert logged_norms(stages.out) == [pytest.approx(norms, rel=2e-3) for norms in logged_norms(alone.out)]

    resumed = options | {"init_checkpoint": tmp_path / "out" / "step_2"}
    on_ranks(resumed, 2, tmp_path, pp_degree=2, save_path="again")
    assert same_bits(tmp_path / "again" / "latest", tmp_path / "out" / "latest")
    on_ranks(resumed, 2, tmp_path, mp_degree=2, save_path="split")
    np.testing.assert_allclose(curves("split")[0], curves("out")[0][2:], rtol=2e-4)


@pytest.mark.slow
def test_two_stages_of_two_sharded_replicas(micro_batches, tmp_path):
    """In the epoch's last step, one replica has no batch."""
    options = micro_batches | {"save_steps": 2, "max_steps": 4, "use_recompute": True}
    hybrid = {"pp_degree": 2, "use_sharding": True}
    on_ranks(options, 4, tmp_path, **hybrid)
    in_one_process = options | {"gradient_accumulation_steps": 6}
    run("train", **in_one_process | {"save_path": "alone"}).ok()
    assert_same_run(tmp_path / "out", tmp_path / "alone")

    checkpoint = {"init_checkpoint": tmp_path / "out" / "step_2"}
    on_ranks(options | checkpoint, 4, tmp_path, **hybrid, save_path="again")
    assert same_bits(tmp_path / "again" / "latest", tmp_path / "out" / "latest")
    run("train", **in_one_process | checkpoint | {"save_path": "one"}).ok()
    np.testing.assert_allclose(curves("one")[0], curves("out")[0][2:], rtol=2e-4)


@pytest.mark.slow
def test_three_stages_of_a_mixture_under_the_schedule_of_gpus(micro_batches, tmp_path):
    shape = write_architecture(tmp_path / "moe.json", **EXPERTS, num_hidden_layers=4, weight_sharing=False)
    options = micro_batches | {"config_path": shape, "gradient_accumulation_steps": 5, "max_steps": 3}
    plugin = Path(__file__).with_name("one_f_one_b.py")
    on_ranks(options, 3, tmp_path, pp_degree=3, layers_per_stage="1,2,1", plugins=plugin)
    logs = [path.read_text() for path in sorted((tmp_path / "log").iterdir())]
    run("train", **options | {"save_path": "alone"}).ok()
    assert_same_run(tmp_path / "out", tmp_path / "alone")
    for name in ("aux_loss", "expert_imbalance"):
        expected = [line[name] for line in metrics("alone")]
        assert [line[name] for line in metrics("out")] == pytest.approx(expected, rel=2e-4)
    assert [max(re.findall(r"Micro-batches held: (\d)", log)) for log in logs] == ["3", "2", "1"]


@pytest.mark.slow
def test_dpo_with_lora_on_a_narrow_base(trained, tmp_path):
    """The reference's pass, without the adapters, goes through the stages before the model's own."""
    options = {
        "task": "DPO",
        "init_params": trained["UnifiedTransformer"],
        "train_file": pairs(),
        "valid_file": pairs(),
    }
    options |= {"lora_rank": 2, "lora_dropout": 0.2, "weight_dtype": "bfloat16", "use_recompute": True}
    options |= {"in_tokens": False, "batch_size": 3, "gradient_accumulation_steps": 2, "lr": 0.003, "max_steps": 3}
    on_ranks(options, 2, tmp_path, pp_degree=2, log_steps=1, save_path="out")
    run("train", **options, log_steps=1, save_path="alone").ok()
    assert_same_run(tmp_path / "out", tmp_path / "alone")


TWICE = """
from knover.extend import TASKS, DialogGeneration

@TASKS.register("Twice")
class Twice(DialogGeneration):
    def loss(self, batch):
        return self.terms(batch) | {"again": self.terms(batch)["lm_loss"]}
"""


@pytest.mark.slow
def test_a_plugins_second_pass_stops_the_first_step(micro_batches, tmp_path):
    plugin = {"plugins": write(tmp_path / "twice.py", TWICE), "task": "Twice"}
    conf = write_conf(tmp_path / "job.conf", "train", folder="distributed", **micro_batches | plugin)
    assert "step: 1," not in job_sh(conf, nproc_per_node=2, pp_degree=2).refused("may call the model once").out
