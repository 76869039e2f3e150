"""Frozen weights in fewer bits on two real ranks, against one process."""

import numpy as np
import pytest

from tests.support import job_sh, losses, run, write_conf


@pytest.mark.slow
@pytest.mark.parametrize(
    ("held", "layout", "batches_in_a_step"),
    [
        ({"load_in_4bit": True, "weight_dtype": "float16"}, {}, 2),
        ({"weight_dtype": "float16"}, {"use_sharding": True, "shard_weights": True}, 2),
        ({"weight_dtype": "float16"}, {"mp_degree": 2}, 1),
        ({"weight_dtype": "bfloat16"}, {"mp_degree": 2}, 1),
    ],
    ids=["data parallel", "sharded weights", "tensor parallel", "tensor parallel bfloat16"],
)
def test_two_ranks_learn_what_one_does(held, layout, batches_in_a_step, training, trained, tmp_path):
    options = {name: training[name] for name in ("train_file", "valid_file", "in_tokens", "batch_size", "lr")}
    options |= held | {"init_params": trained["UnifiedTransformer"], "lora_rank": 2, "max_steps": 3, "log_steps": 1}
    run("train", **options, save_path="one", gradient_accumulation_steps=batches_in_a_step).ok()
    conf = write_conf(tmp_path / "job.conf", "train", "distributed", **options, **layout, save_path=tmp_path / "two")
    job_sh(conf, nproc_per_node=2).ok()
    for split in ("train", "valid"):
        np.testing.assert_allclose(losses("two", split), losses("one", split), rtol=2e-5)
