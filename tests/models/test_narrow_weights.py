"""Frozen weights in 16, 8 and 4 bits."""

import shutil

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

from knover.checkpoint.native import NativeCheckpoint
from knover.commands.building import build_task
from knover.config.weight_options import WeightFormat, WeightOptions
from knover.models import cross_entropy, narrow_products
from knover.models.narrow_products import QuantizedMatrix
from knover.models.narrow_weights import named_weights
from knover.runtime.quantization import quantize, quantized_bytes, rounded
from tests.support import EXPERTS, evaluation, losses, plan, run, same_bits, weights, write_architecture

TABLE = "transformer.embeddings.token.weight"


def random(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@pytest.fixture
def lora(training, trained):
    names = ("train_file", "valid_file", "batch_size", "lr", "max_steps", "log_steps", "save_path")
    return {name: training[name] for name in names} | {"lora_rank": 2, "init_params": trained["UnifiedTransformer"]}


def loss_of(checkpoint, **options):
    run("evaluate", init_params=checkpoint, eval_file="valid.tsv", **options).ok()
    return evaluation("output")["loss"]


@given(st.integers(1, 150), st.integers(1, 150), st.sampled_from([("int8", 1 / 254), ("nf4", 0.152)]))
def test_rounding_stays_within_half_a_step_for_any_shape(inputs, outputs, case):
    scheme, half_step = case
    matrix = random(inputs, outputs)
    matrix[:, 0] = 0
    error = np.abs(rounded(matrix, scheme) - matrix).max()
    assert error <= 1.001 * half_step * np.abs(matrix).max()
    assert sum(part.nbytes for part in quantize(matrix, scheme)) == quantized_bytes(matrix.size, scheme)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(128, 96), (40, 24)])
def test_four_bits_round_as_bitsandbytes_does(shape):
    torch, functional = pytest.importorskip("torch"), pytest.importorskip("bitsandbytes.functional")
    matrix = random(*shape)
    theirs = functional.dequantize_4bit(*functional.quantize_4bit(torch.tensor(matrix.T.copy()), quant_type="nf4"))
    np.testing.assert_allclose(rounded(matrix, "nf4"), theirs.numpy().T, atol=1e-6)


@pytest.mark.parametrize("held", ["int8", "nf4", "bfloat16", "float16", "bfloat16 table"])
def test_a_sliced_product_and_its_gradient_are_those_of_the_widened_matrix(held, monkeypatch):
    monkeypatch.setitem(narrow_products.WEIGHTS_PER_SLICE, "cpu", 1)
    matrix, upstream = random(23, 151), random(5, 151)
    hidden = paddle.to_tensor(random(5, 23), stop_gradient=False)
    if held in ("int8", "nf4"):
        weight, widened = QuantizedMatrix([23, 151], held), rounded(matrix, held)
        weight.set_value(matrix)
        assert np.array_equal(weight.dequantize_on_device(slice(3, 40)), weight.dequantize_on_host(slice(3, 40)))
    else:
        weight = paddle.to_tensor(matrix).astype(held.split()[0])
        widened = weight.astype("float32").numpy()
    if "table" in held:
        product = narrow_products.project_onto_table(hidden, weight.T.contiguous())
    else:
        product = narrow_products.linear(hidden, weight, paddle.ones([151])) - 1
    product.backward(paddle.to_tensor(upstream))
    np.testing.assert_allclose(product.numpy(), hidden.numpy() @ widened, atol=1e-4)
    np.testing.assert_allclose(hidden.grad.numpy(), upstream @ widened.T, atol=1e-4)


def test_frozen_weights_follow_the_compute_type():
    assert WeightOptions().weight_format("float32") == WeightFormat("float32")
    assert WeightOptions().weight_format("float16") == WeightFormat("float16")
    assert WeightOptions(weight_dtype="float32").weight_format("bfloat16") == WeightFormat("float32")
    assert WeightOptions(load_in_4bit=True).weight_format("float32") == WeightFormat("bfloat16", "nf4")
    assert WeightOptions(load_in_8bit=True).weight_format("float16") == WeightFormat("float16", "int8")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("model", ["UnifiedTransformer", "Plato", "NSPModel"])
def test_every_model_runs_in_half_the_memory(model, dtype, training, trained):
    task = build_task(plan("evaluate", init_params=trained[model], eval_file="valid.tsv", weight_dtype=dtype))
    held = {name: weight.dtype for name, weight in task.model.named_parameters()}
    assert held[TABLE] == held["transformer.layers.1.mlp.down.weight"] == getattr(paddle, dtype)
    assert held["transformer.layers.1.before_mlp.norm.weight"] == paddle.float32
    exact, narrow = loss_of(trained[model]), loss_of(trained[model], weight_dtype=dtype)
    assert narrow == pytest.approx(exact, rel=5e-3)
    assert (
        "Back end: Paddle"
        in run("infer", init_params=trained[model], infer_file="valid.tsv", weight_dtype=dtype).ok().out
    )


@pytest.mark.parametrize("option", ["load_in_4bit", "load_in_8bit"])
def test_adapters_on_a_quantised_base_resume_run_and_merge(option, lora):
    options = lora | {option: True, "weight_dtype": "float32", "use_recompute": True, "resume_training": True}
    run("train", **options).ok()
    run("train", **options | {"save_path": "halves", "max_steps": 3}).ok()
    run("train", **options | {"save_path": "halves", option: False}).refused(f"trained with {option}=true")
    run("train", **options | {"save_path": "halves"}).ok()
    assert same_bits("out/latest", "halves/latest")
    assert all(name.endswith(("lora_a", "lora_b")) for name in weights("out/latest"))

    validated = losses("out", "valid")[-1][1]
    assert loss_of("out/latest", weight_dtype="float32", **{option: True}) == pytest.approx(validated, rel=1e-6)
    run("merge_lora", init_params="out/latest", save_path="as_trained", **{option: True}).ok()
    assert loss_of("as_trained") == pytest.approx(validated, rel=1e-6)

    assert f"set {option}=true" in run("merge_lora", init_params="out/latest", save_path="original").ok().out
    assert loss_of("original") == pytest.approx(loss_of("out/latest"), rel=1e-6)
    assert loss_of("original") != pytest.approx(validated, rel=1e-6)


def test_a_quantised_base_teaches_what_its_rounded_weights_would(lora, training, monkeypatch):
    """With experts, an untied output layer, some matrices without adapters, and the loss in chunks."""
    config = write_architecture(training["config_path"], **EXPERTS, weight_sharing=False)
    run("train", **training | {"config_path": config, "save_path": "base"}).ok()
    options = lora | {"init_params": "base/latest", "lora_target_modules": "query,up", "weight_dtype": "float32"}
    run("train", **options | {"lr": 0, "save_path": "idle"}).ok()
    run("merge_lora", init_params="idle/latest", save_path="rounded", load_in_4bit=True).ok()
    run("train", **options | {"init_params": "rounded", "save_path": "wide"}).ok()
    monkeypatch.setattr(cross_entropy, "LOGITS_PER_CHUNK", 7000)
    run("train", **options, load_in_4bit=True).ok()
    np.testing.assert_allclose(losses("out"), losses("wide"), rtol=1e-5)
    model = build_task(plan("evaluate", init_params="out/latest", eval_file="valid.tsv", load_in_4bit=True)).model
    held = named_weights(model)
    assert isinstance(held["transformer.layers.0.mlp.experts.3.down.weight"], QuantizedMatrix)
    assert held["lm_head.weight"].dtype == held[TABLE].dtype == paddle.bfloat16
    assert held["transformer.layers.0.mlp.router"].dtype == paddle.float32


def test_modules_to_save_are_trained_whole_and_stay_with_the_adapters(lora):
    run("train", **lora, lora_modules_to_save="lm_head,norm", load_in_4bit=True).ok()
    base, saved = weights(lora["init_params"]), weights("out/latest")
    whole = set(base) & set(saved)
    assert whole == {name for name in base if name.startswith("lm_head.") or ".norm." in name} | {TABLE}
    assert not any(np.array_equal(base[name], saved[name]) for name in whole)
    validated = losses("out", "valid")[-1][1]
    assert loss_of("out/latest", load_in_4bit=True, weight_dtype="float32") == pytest.approx(validated, rel=1e-6)
    run("train", **lora | {"init_params": "out/latest", "save_path": "on", "lr": 0}).ok()
    assert np.array_equal(weights("on/latest")[TABLE], saved[TABLE])


def test_wrong_confs(lora, trained, monkeypatch):
    base = trained["UnifiedTransformer"]
    run("train", **lora, load_in_4bit=True, load_in_8bit=True).refused("both set")
    run("train", **lora | {"lora_rank": 0}, load_in_4bit=True).refused("needs LoRA")
    run("train", **lora, load_in_4bit=True, nproc_per_node=2, mp_degree=2).refused("no multiple of the 64")
    run("train", **lora, lora_modules_to_save="embed_token").refused("Did you mean embed_tokens?")
    run("train", **lora, lora_target_modules="lm_head").refused("Move it to lora_modules_to_save")
    run("interact", init_params=base, load_in_8bit=True, quantization="int8").refused("needs Paddle")
    run("interact", init_params=base, weight_dtype="bf16", backend="onnx").refused("weight_dtype needs Paddle")
    run("export_hf", init_params=base, load_in_4bit=True).refused("there are none here")
    assert "does not apply" in run("train", **lora | {"lora_rank": 0}, weight_dtype="bfloat16").ok().out
    shutil.rmtree("out")
    run("train", **lora).ok()
    run("train", **lora, resume_training=True, load_in_8bit=True).refused("trained without load_in_8bit")

    read = NativeCheckpoint.weight
    monkeypatch.setattr(NativeCheckpoint, "weight", lambda self, name: read(self, name) * 1e6)
    run("evaluate", init_params=base, eval_file="valid.tsv", weight_dtype="float16").refused("too large for float16")
