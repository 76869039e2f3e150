"""Frozen weights in fewer bits on two real ranks, against one process."""

import numpy as np
import pytest

from tests.support import job_sh, losses, metrics, run, write_architecture, write_conf

SHARDED = {"use_sharding": True, "shard_weights": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("held", "layout"),
    [
        ({"load_in_4bit": True, "weight_dtype": "float16"}, {}),
        ({"weight_dtype": "float16"}, SHARDED),
        ({"load_in_4bit": True}, SHARDED),
        ({"load_in_8bit": True}, SHARDED),
        ({"weight_dtype": "float16"}, {"mp_degree": 2}),
        ({"weight_dtype": "bfloat16"}, {"mp_degree": 2}),
        ({"load_in_4bit": True, "lora_target_modules": "query,down"}, {"mp_degree": 2}),
    ],
    ids=lambda options: ",".join(f"{name}={value}" for name, value in options.items()),
)
def test_two_ranks_learn_what_one_does(held, layout, training, tmp_path):
    write_architecture(training["config_path"], hidden_size=128, inner_hidden_size=128, initializer_range=0.05)
    run("train", **training | {"save_path": "base", "max_steps": 2}).ok()
    options = {name: training[name] for name in ("train_file", "valid_file", "in_tokens", "batch_size", "lr")}
    options |= held | {"init_params": tmp_path / "base/latest", "lora_rank": 2, "max_steps": 3, "log_steps": 1}
    run("train", **options, save_path="one", gradient_accumulation_steps=1 if "mp_degree" in layout else 2).ok()
    conf = write_conf(tmp_path / "job.conf", "train", "distributed", **options, **layout, save_path=tmp_path / "two")
    job_sh(conf, nproc_per_node=2).ok()
    for split in ("train", "valid"):
        np.testing.assert_allclose(losses("two", split), losses("one", split), rtol=2e-5)
    norms = [[line["grad_norm"] for line in metrics(folder)] for folder in ("one", "two")]
    np.testing.assert_allclose(*norms, rtol=1e-3)
