"""Our embeddings, against sentence-transformers'."""

import json

import numpy as np
import pytest

import knover
from knover.common.errors import UserError
from knover.retrieval.encoder import load_encoder
from tests.pretrained.oracle import edit_json, need, save_tiny
from tests.support import EXAMPLE, run, write

sentence_transformers = pytest.importorskip("sentence_transformers")

TEXTS = ["Is it raining?", "", "Then let us WALK to the café, all the way round the lake. " * 30, "你好 🙂", "Yes"]
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def save_sentence_encoder(folder, family="bert", pooling=None, normalize=True, **settings):
    """In the files of the releases that wrote most of the hub's models."""
    save_tiny(folder, family, template=None)
    kinds = {"": "Transformer", "1_Pooling": "Pooling"} | ({"2_Normalize": "Normalize"} if normalize else {})
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(kinds.items())
    ]
    write(folder / "modules.json", json.dumps(modules))
    pooling = {"word_embedding_dimension": 24, **(pooling or {"pooling_mode_mean_tokens": True})}
    write(folder / "1_Pooling" / "config.json", json.dumps(pooling))
    write(folder / "sentence_bert_config.json", json.dumps({"max_seq_length": 40, "do_lower_case": False}))
    write(folder / "config_sentence_transformers.json", json.dumps(settings))
    return folder


def assert_same_vectors(name, backend="auto", texts=TEXTS):
    ours, theirs = load_encoder(str(name), backend=backend), sentence_transformers.SentenceTransformer(str(name))
    for kind, encode in (("text", theirs.encode), ("query", theirs.encode_query), ("passage", theirs.encode_document)):
        np.testing.assert_allclose(ours.embed(texts, kind), encode(texts), atol=1e-4, rtol=0)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_with_prompts(tmp_path, backend, include_prompt):
    prompts = {"query": "ask: ", "document": "it is so: ", "plain": "well, "}
    pooling = {"pooling_mode": MODES, "include_prompt": include_prompt}
    folder = save_sentence_encoder(
        tmp_path / "model", pooling=pooling, normalize=False, prompts=prompts, default_prompt_name="plain"
    )
    assert_same_vectors(folder, backend)


@pytest.mark.parametrize("family", ["roberta", "distilbert"])
def test_other_encoders_normalised_and_shortened(tmp_path, family):
    pooling = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}
    assert_same_vectors(save_sentence_encoder(tmp_path / "model", family, pooling, truncate_dim=30))


def test_a_decoder_with_last_token_pooling(tmp_path):
    folder = save_sentence_encoder(tmp_path / "model", "qwen2", {"pooling_mode_lasttoken": True})
    edit_json(folder / "tokenizer_config.json", pad_token="<|endoftext|>")
    assert_same_vectors(folder, texts=["Is it raining?", "Yes", "Then let us walk. " * 30])


def test_a_folder_as_the_installed_release_saves_it(tmp_path):
    old = save_sentence_encoder(tmp_path / "old", prompts={"query": "ask: "})
    sentence_transformers.SentenceTransformer(str(old)).save(str(tmp_path / "new"), create_model_card=False)
    assert_same_vectors(tmp_path / "new")


def test_a_module_that_is_not_implemented_is_refused(tmp_path):
    folder = save_sentence_encoder(tmp_path / "model")
    write(folder / "modules.json", (folder / "modules.json").read_text().replace(".Normalize", ".Dense"))
    with pytest.raises(UserError, match="Transformer, Pooling, Dense"):
        load_encoder(str(folder))


def test_a_checkpoint_of_ours_is_mean_pooled(trained):
    onnx, paddle = (load_encoder(str(trained["NSPModel"]), backend=name) for name in ("onnx", "paddle"))
    vectors = onnx.embed(TEXTS)
    np.testing.assert_allclose(vectors, paddle.embed(TEXTS), atol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    assert onnx.embed([]).shape == (0, 16)
    assert onnx.fingerprint == paddle.fingerprint != load_encoder(str(trained["Plato"])).fingerprint


def test_a_fine_tuned_encoder_goes_back_to_sentence_transformers(tmp_path):
    base = save_sentence_encoder(tmp_path / "base", pooling={"pooling_mode": "cls"}, prompts={"query": "ask: "})
    rows = EXAMPLE / "faq_test.jsonl"
    job = {"documents": EXAMPLE / "faq.csv", "train_file": rows, "valid_file": rows, "max_steps": 2, "lr": 0.01}
    run("train", task="SentenceEmbedding", init_params=base, lora_rank=2, **job).ok()
    run("export_hf", init_params="output/latest", save_path="exported").ok()
    ours = load_encoder("output/latest").embed(TEXTS, "query")
    theirs = sentence_transformers.SentenceTransformer("exported").encode_query(TEXTS)
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)
    assert np.abs(ours - load_encoder(str(base)).embed(TEXTS, "query")).max() > 1e-3


def test_a_sentence_encoder_is_loaded_as_one(tmp_path):
    folder = save_sentence_encoder(tmp_path / "model")
    expected = sentence_transformers.SentenceTransformer(str(folder)).encode(TEXTS)
    np.testing.assert_allclose(knover.load(folder).embed(TEXTS), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "paraphrase-multilingual-MiniLM-L12-v2"])
def test_real_models(name):
    assert_same_vectors(need(f"sentence-transformers/{name}"))
