"""cp_degree, ep_degree and mixtures with sharded weights, on real ranks, against one process. Dropout is on."""

import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from knover.parallel.token_share import divide_heads
from knover.runtime import kernels
from tests.distributed.many_jobs import run_on_ranks
from tests.distributed.test_training import assert_same_run, curves, on_ranks
from tests.support import (
    EXPERTS,
    figures,
    metrics,
    run,
    same_bits,
    short_training,
    write,
    write_architecture,
    write_rows,
)
from tests.tasks.test_preferences import pairs

CP, EP, MP = {"cp_degree": 2}, {"ep_degree": 2}, {"mp_degree": 2}
SHARDED = {"use_sharding": True, "shard_weights": True}
MODERN = {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "position_type": "rotary",
    "norm_type": "rms_norm",
    "qk_norm": True,
    "sliding_window": 5,
    "window_pattern": "SF",
    "gated_mlp": True,
}
UNEVEN_HEADS = MODERN | {
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "hidden_size": 36,
    "attention_probs_dropout_prob": 0,
}
MIXTURE = EXPERTS | {"num_experts": 4}
SPARSE = EXPERTS | {"num_experts": 16, "num_experts_per_token": 1}  # an expert, or all of a rank's, may get no token
PLATO = {"model": "Plato", "use_nsp": True, "use_recompute": True}
PACKED = {"sample_packing": True, "in_tokens": True, "batch_size": 150}
LORA = {"lora_rank": 2}

# The number of ranks, their layout, the architecture's keys, and what else the job sets.
CASES = {
    "cp-bidirectional_contexts": (2, CP, {}, {"gradient_accumulation_steps": 2, "max_grad_norm": 0.1}),
    "cp-packed_rows_and_windows": (2, CP, MODERN, PACKED | {"context_attention": "causal", "use_recompute": True}),
    "cp-heads_that_do_not_divide": (2, CP, UNEVEN_HEADS, {"recompute_attention": True, "optimizer": "Muon"}),
    "cp-one_key_head_plain_kernels": (2, CP, MODERN | {"num_key_value_heads": 1}, {"plain_kernels": True}),
    "cp-Plato": (2, CP, {}, PLATO),
    "cp-one_wanted_token": (2, CP, {}, {"model": "NSPModel", "batch_size": 1, "use_mlm": False}),
    "cp-LoRA": (2, CP, MODERN, LORA | {"lora_dropout": 0.2, "use_recompute": True}),
    "cp-DPO": (2, CP, {}, LORA | {"task": "DPO"}),
    "cp-a_mixture": (2, CP, MIXTURE, {"use_recompute": True}),
    "sharded-a_mixture": (2, SHARDED, SPARSE, {"batch_size": 1, "gradient_accumulation_steps": 2}),
    "sharded-a_mixture_in_8_bits": (2, SHARDED, SPARSE, LORA | {"load_in_8bit": True}),
    "sharded-rows_of_one_length": (2, SHARDED, {}, {"batch_size": 2, "sort_pool_size": 0}),
    "ep-accumulated": (2, EP, MIXTURE, {"gradient_accumulation_steps": 2, "max_grad_norm": 0.1, "ema_decay": 0.5}),
    "ep-idle_ranks": (2, EP, SPARSE, {"model": "NSPModel", "batch_size": 1, "use_mlm": False}),
    "ep-Plato": (2, EP, MIXTURE, PLATO | {"optimizer": "Muon"}),
    "ep-LoRA": (2, EP, SPARSE, LORA | {"lora_target_modules": "up", "batch_size": 1}),
    "ep-sharded_moments": (2, EP | {"use_sharding": True}, MIXTURE, {}),
    "four-cp_and_dp": (4, CP, {}, {}),
    "four-cp_and_mp": (4, CP | MP, MODERN, LORA | {"lora_dropout": 0.2}),
    "four-cp_ep_and_sharded": (4, CP | EP | SHARDED, SPARSE, PLATO),
    "four-ep_and_dp": (4, EP, SPARSE, {"batch_size": 2}),
    "four-ep_and_mp": (4, EP | MP, MIXTURE, {}),
    "four-ep_and_sharded": (4, EP | SHARDED, SPARSE, {"batch_size": 2}),
}


def rows_of_one_length(path):
    """One rank's batch needs no padding for its keys, and so has a shorter graph than the other's."""
    rows = [("yes yes", "no"), ("yes", "no no"), ("yes yes yes", "no"), ("yes", "no no")]
    return write(path, "src\ttgt\n" + "".join(f"{source}\t{target}\n" for source, target in rows))


def options_of(case, folder):
    _, _, keys, work = CASES[case]
    options = short_training(folder, num_rows=32, num_valid_rows=1, **keys) | {"lr": 0.003, "max_steps": 3}
    if "lora_rank" in work:
        run("train", **options | {"max_steps": 1, "save_path": folder / "base"}).ok()
        options["init_params"] = folder / "base" / "latest"
    if work.get("task") == "DPO":
        options |= dict.fromkeys(("train_file", "valid_file"), pairs(folder / "pairs.jsonl"))
    if "one_length" in case:
        options["train_file"] = rows_of_one_length(folder / "train.tsv")
    return options | work


@pytest.fixture(scope="module")
def on_their_ranks(request, tmp_path_factory):
    """Each selected case's folder and options, and the ends of the logs of ranks that failed."""
    selected = [item.callspec.params["case"] for item in request.session.items if "on_their_ranks" in item.fixturenames]
    results = {}
    for num_ranks in sorted({CASES[case][0] for case in selected}):
        folders = {case: tmp_path_factory.mktemp("case") for case in selected if CASES[case][0] == num_ranks}
        options = {case: options_of(case, folder) for case, folder in folders.items()}
        jobs = [("train", options[case] | CASES[case][1] | {"save_path": folders[case] / "ranks"}) for case in folders]
        failures = run_on_ranks(jobs, num_ranks, tmp_path_factory.mktemp("ranks"))
        results |= {case: (folders[case], options[case], failures) for case in folders}
    return results


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_ranks_follow_one_process(case, on_their_ranks, monkeypatch):
    num_ranks, layout, _, _ = CASES[case]
    folder, options, failures = on_their_ranks[case]
    assert (folder / "ranks" / "latest").exists(), failures
    if options.pop("plain_kernels", False):
        monkeypatch.setattr(kernels, "uses_cpu_kernels", lambda: False)
    data_ranks = num_ranks // math.prod(layout.get(name, 1) for name in ("cp_degree", "mp_degree"))
    accumulated = data_ranks * options.get("gradient_accumulation_steps", 1)
    run("train", **options | {"gradient_accumulation_steps": accumulated, "save_path": "alone"}).ok()
    assert_same_run(folder / "ranks", Path("alone"))
    for ours, expected in zip(metrics(folder / "ranks"), metrics("alone"), strict=True):
        for name in expected.keys() & {"acc", "aux_loss", "dropped_share", "expert_imbalance"}:
            assert ours[name] == pytest.approx(expected[name], rel=2e-4), name


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "other"), [(CP, EP), (EP, SHARDED), (SHARDED, CP)], ids=["cp", "ep", "sharded"])
def test_through_job_sh_a_run_resumes_exactly_and_continues_under_another_layout(layout, other, training, tmp_path):
    def with_four_batches_a_step(layout):
        return layout | {"gradient_accumulation_steps": 4 if layout is CP else 2}

    training |= {"config_path": write_architecture(tmp_path / "moe.json", **MIXTURE), "batch_size": 2, "lr": 0.003}
    training |= {"max_steps": 4, "save_steps": 2, "do_eval": False}
    run("train", **training | {"save_path": "alone"}, gradient_accumulation_steps=4).ok()
    assert "warning" not in on_ranks(training, 2, tmp_path, **with_four_batches_a_step(layout)).err.lower()
    assert_same_run(tmp_path / "out", tmp_path / "alone")

    resumed = training | {"init_checkpoint": tmp_path / "out" / "step_2"}
    on_ranks(resumed, 2, tmp_path, **with_four_batches_a_step(layout), save_path="same")
    assert same_bits(tmp_path / "same" / "latest", tmp_path / "out" / "latest")
    on_ranks(resumed, 2, tmp_path, **with_four_batches_a_step(other), save_path="other")
    np.testing.assert_allclose(curves("other")[0], curves("alone")[0][2:], rtol=2e-4)


@pytest.mark.slow
def test_evaluation_gives_one_processs_figures_and_replies(training, tmp_path):
    run("train", **training | {"config_path": write_architecture(tmp_path / "moe.json", **MIXTURE)}).ok()
    options = {"init_params": tmp_path / "out" / "latest", "eval_file": write_rows(tmp_path / "rows.tsv", 5)}
    options |= {"in_tokens": False, "batch_size": 2, "max_dec_len": 6}
    options |= {"generation_metrics": True, "context_ablation": True}
    layouts = {"cp": CP, "ep": EP, "sharded": {"use_sharding": True}}
    jobs = [("evaluate", options | layout | {"save_path": name}) for name, layout in layouts.items()]
    assert not run_on_ranks(jobs, 2, tmp_path)
    run("evaluate", **options, backend="paddle", save_path="alone").ok()
    for name in layouts:
        assert figures(name) == pytest.approx(figures("alone"), abs=1e-4), name


@pytest.mark.parametrize(
    ("layout", "keys", "words"),
    [
        ({"cp_degree": 4}, {}, ["cp_degree=4 is more than the 2 attention heads"]),
        (CP | MP, {}, ["cp_degree=2 is more than", "mp_degree"]),
        (CP, {"num_attention_heads": 3, "hidden_size": 12}, ["does not divide", "attention_probs_dropout_prob"]),
        (EP, {}, ["this model has none"]),
        ({"ep_degree": 4}, EXPERTS, ["ep_degree=4 does not divide the model's 6 experts"]),
    ],
)
def test_a_model_that_a_layout_cannot_take_is_refused_at_the_start(layout, keys, words, training):
    write_architecture(training["config_path"], **keys)
    run("train", **training, **layout, nproc_per_node=4).refused(*words)


@given(kv_heads=st.integers(1, 8), group_size=st.integers(1, 8), num_ranks=st.integers(1, 16))
def test_every_query_head_meets_its_own_key_head_on_one_rank(kv_heads, group_size, num_ranks):
    heads = kv_heads * group_size
    assume(num_ranks <= heads)
    divided = divide_heads(heads, kv_heads, num_ranks)
    assert np.concatenate(divided.query).tolist() == list(range(heads))
    assert np.ptp([len(queries) for queries in divided.query]) <= 1
    for queries, keys in zip(*divided, strict=True):
        assert np.repeat(keys, len(queries) // len(keys)).tolist() == (queries // group_size).tolist()
    if kv_heads % num_ranks == 0:
        assert sum(map(len, divided.key_value)) == kv_heads
