"""Every architecture key, from Knover's variable files to outputs, against a plain NumPy network."""

import json

import numpy as np
import pytest

from tests.models.plain_numpy import PlainNetwork
from tests.support import TINY, TOKENIZER, evaluation, output_rows, plan, run, weights, write, write_architecture

POST_NORM = {"pre_encoder_cmd": None, "preprocess_cmd": None, "postprocess_cmd": None}
VARIANTS = {
    "pre-norm": ({}, {}),
    "post-norm by default": (POST_NORM, {}),
    "narrow embeddings": ({"emb_size": 6, **POST_NORM}, {}),
    "mapped embeddings": ({"emb_mapping_in": True}, {}),
    "untied, no bias": ({"weight_sharing": False, "cls_bias": False, "emb_size": 10}, {}),
    "own head sizes": ({"key_size": 3, "value_size": 5, "inner_hidden_size": 7, "num_attention_heads": 3}, {}),
    "shared layers": ({"num_hidden_layers": 4, "n_layer_per_block": 2}, {}),
    "relu, epsilon, bare head": ({"hidden_act": "relu", "epsilon": 0.001, "post_cls_cmd": ""}, {}),
    "large epsilon": ({"epsilon": 0.001}, {}),
    "roles and relative positions": (
        {},
        {"use_role": True, "position_style": "relative", "knowledge_position": "pre_src"},
    ),
}
ROWS = "src\tknowledge\ttgt\nHi! [SEP] Hello, how are you?\tI have a cat.\tFine, thanks.\nIs it raining?\t\tNo.\n"


@pytest.fixture(params=VARIANTS)
def case(request, tmp_path):
    keys, options = VARIANTS[request.param]
    options = {
        **TOKENIZER,
        **options,
        "config_path": write_architecture(tmp_path / "model.json", **keys),
        "max_knowledge_len": 16,
        "save_path": tmp_path / "out",
    }
    data = write(tmp_path / "rows.tsv", ROWS)
    records = [example.record for example in plan("evaluate", model="Plato", eval_file=data, **options).data]
    return PlainNetwork(TINY | keys), records, data, options


def test_unified_transformer(case, backend, tmp_path):
    network, records, data, options = case
    options["backend"] = backend
    expected = [network.reply_loss(record)[0] for record in records]
    folder = network.save(tmp_path / "params")
    run("infer", model="UnifiedTransformer", init_params=folder, infer_file=data, do_generation=False, **options).ok()
    assert [float(row[0]) for row in output_rows(tmp_path / "out")] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("model", ["UnifiedTransformer", "Plato"])
def test_cached_decoding_scores_its_tokens_as_the_plain_network_does(model, case, backend, tmp_path):
    network, records, data, options = case
    options["backend"] = backend
    network.plato_losses(records[0], mask_id=1000)
    folder = network.save(tmp_path / "params")
    decoding = {"num_samples": 2, "max_dec_len": 5, "min_dec_len": 0, "ignore_unk": False, "length_average": False}
    run("infer", model=model, init_params=folder, infer_file=data, output_name="candidates", **decoding, **options).ok()
    for (cell,), record in zip(output_rows(tmp_path / "out"), records, strict=True):
        for candidate in json.loads(cell):
            tokens = candidate["response_token_ids"]
            slot = network.variables["latent_embedding"][:, candidate["latent_id"]] if model == "Plato" else None
            hidden = network.reply_loss(record.with_reply(tokens), slot)[1]
            log_probs = network.log_probabilities(hidden[-len(tokens) :], "mask_lm")
            without_mask = log_probs - np.log1p(-np.exp(log_probs[:, 1000:]))
            assert candidate["decode_score"] == pytest.approx(without_mask[range(len(tokens)), tokens].sum(), rel=1e-4)


def test_plato(case, tmp_path):
    network, records, data, options = case
    lm, bow, entropy = np.sum([network.plato_losses(record, mask_id=1000) for record in records], axis=0)
    tokens = sum(len(record.reply_ids) for record in records)
    folder = network.save(tmp_path / "params")
    run(
        "evaluate",
        model="Plato",
        init_params=folder,
        eval_file=data,
        use_entropy=True,
        entropy_loss_coef=0.5,
        **options,
    ).ok()
    expected = {"lm_loss": lm / tokens, "bow_loss": bow / tokens, "entropy_loss": entropy / 2}
    expected["loss"] = (lm + bow) / tokens + 0.5 * entropy / 2
    assert {name: evaluation(tmp_path / "out")[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    run("infer", model="Plato", init_params=folder, infer_file=data, do_generation=False, **options).ok()
    assert sum(float(row[0]) for row in output_rows(tmp_path / "out")) == pytest.approx(lm, rel=1e-4)


@pytest.mark.parametrize("style", ["bidirectional", "unidirectional"])
def test_nsp_model_from_float16_files(style, case, backend, tmp_path):
    network, records, data, options = case
    options["backend"] = backend
    expected = [network.nsp_score(record, style == "bidirectional") for record in records]
    folder = network.save(tmp_path / "params", dtype="<f2")
    run("infer", model="NSPModel", init_params=folder, infer_file=data, attention_style=style, **options).ok()
    assert [float(row[0]) for row in output_rows(tmp_path / "out")] == pytest.approx(expected, rel=1e-4)


def test_a_causal_context(tmp_path):
    options = {**TOKENIZER, "model": "UnifiedTransformer", "max_knowledge_len": 16, "context_attention": "causal"}
    options["config_path"] = write_architecture(tmp_path / "model.json")
    data = write(tmp_path / "rows.tsv", ROWS)
    network = PlainNetwork(TINY | {"context_attention": "causal"})
    expected = [network.reply_loss(example.record)[0] for example in plan("evaluate", eval_file=data, **options).data]
    run("infer", init_params=network.save(tmp_path / "params"), infer_file=data, do_generation=False, **options).ok()
    assert [float(row[0]) for row in output_rows("output")] == pytest.approx(expected, rel=1e-4)


def test_new_weights_are_a_truncated_normal(training):
    run("train", **training | {"lr": 0, "max_steps": 1}).ok()
    saved = weights(training["save_path"] / "latest")
    tokens = saved["transformer.embeddings.token.weight"]
    assert 0.39 < np.abs(tokens).max() <= 0.4
    assert tokens.std() == pytest.approx(0.2 * 0.8796, rel=0.02)
    assert not saved["lm_head.dense.bias"].any()
    assert (saved["transformer.after_layers.norm.weight"] == 1).all()
