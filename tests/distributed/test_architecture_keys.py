"""The keys of current families, with each layer split over two ranks."""

import pytest

from tests.distributed.test_inference import on_two_ranks
from tests.distributed.test_training import assert_same_run
from tests.support import output_rows, run, write_architecture, write_rows

KEYS = {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "key_size": 8,
    "position_type": "rotary",
    "norm_type": "rms_norm",
    "postprocess_cmd": "nda",
    "qk_norm": True,
    "sliding_window": 5,
    "window_pattern": "SF",
    "rope_local_theta": 20.0,
    "partial_rotary_factor": 0.5,
    "attention_softcap": 3.0,
    "final_logit_softcap": 5.0,
    "scale_embeddings": True,
    "gated_mlp": True,
    "num_experts": 4,
    "num_dense_layers": 1,
}
LATENT_ATTENTION = {"multi_latent_attention": True, "kv_lora_rank": 6, "q_lora_rank": 5, "qk_rope_head_dim": 4}
LATENT_ATTENTION |= {"position_type": "rotary", "qk_norm": True, "norm_type": "rms_norm"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "savings"),
    [(KEYS, {}), (LATENT_ATTENTION, {"recompute_layers": 1, "activation_offloading": True})],
    ids=["current families", "latent attention, offloaded"],
)
def test_training_and_decoding_follow_one_process(keys, savings, training, tmp_path):
    training |= {"config_path": write_architecture(tmp_path / "model.json", **keys), "context_attention": "causal"}
    training |= {"lr": 0.003, "max_steps": 3, "gradient_accumulation_steps": 2, "use_recompute": True}
    on_two_ranks("train", **training, **savings, mp_degree=2)
    run("train", **training | {"save_path": "alone"}).ok()
    assert_same_run(tmp_path / "out", tmp_path / "alone")

    sampling = {"init_params": tmp_path / "out" / "latest", "infer_file": write_rows(tmp_path / "rows.tsv", 4)}
    sampling |= {"num_samples": 2, "max_dec_len": 8, "output_name": "response,score"}
    on_two_ranks("infer", **sampling, mp_degree=2, save_path="ranks")
    run("infer", **sampling).ok()
    for (reply, score), expected in zip(output_rows("ranks"), output_rows("output"), strict=True):
        assert (reply, float(score)) == (expected[0], pytest.approx(float(expected[1]), abs=1e-4))
