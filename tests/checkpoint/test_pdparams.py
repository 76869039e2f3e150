"""The .pdparams files of Knover's dygraph branch and of PaddleNLP.

Both projects build their model from Paddle's own layers. So does this file, and Paddle's paddle.save writes it.
"""

import json
import os
import pickle
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from hypothesis import given
from hypothesis import strategies as st
from paddle import nn

import knover
from knover.checkpoint.opening import open_checkpoint
from knover.checkpoint.pdparams.pickle_file import PickledArray, read_pickled_dict
from knover.common.errors import UserError
from tests.checkpoint.test_loading import Trap
from tests.support import (
    NO_DROPOUT,
    ROOT,
    TOKENIZER,
    evaluation,
    losses,
    output_rows,
    plan,
    run,
    weights,
    write,
    write_architecture,
    write_rows,
)

WIDTH, HEADS = 16, 2


def encoder(is_pre_norm):
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0, "gelu", normalize_before=is_pre_norm)
    return nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH) if is_pre_norm else None)


class Network(nn.Layer):
    def randomised(self):
        rng = np.random.default_rng(0)
        for weight in self.parameters():  # values that float16 and bfloat16 hold exactly
            weight.set_value((rng.integers(-40, 40, weight.shape) / 64).astype(np.float32))
        return self

    def reply_loss(self, record):
        ids = [paddle.to_tensor([part[:-1]]) for part in (record.token_ids, record.type_ids, record.pos_ids)]
        visible = np.tril(np.ones((len(record) - 1, len(record) - 1), bool))
        visible[:, : record.reply_start] = True
        logits = self(*ids, paddle.to_tensor(visible))[0, record.reply_start :]
        return F.cross_entropy(logits, paddle.to_tensor(record.reply_ids), reduction="sum")


class Dygraph(Network):
    def __init__(self, is_pre_norm=True, is_tied=True):
        super().__init__()
        self.token_embedding, self.type_embedding = nn.Embedding(1001, WIDTH), nn.Embedding(3, WIDTH)
        self.pos_embedding = nn.Embedding(300, WIDTH)
        self.input_norm = nn.Identity() if is_pre_norm else nn.LayerNorm(WIDTH)
        self.encoder = encoder(is_pre_norm)
        self.lm_trans_fc, self.lm_trans_norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.is_tied = is_tied
        if is_tied:
            self.lm_logits_bias = self.create_parameter([1001], is_bias=True)
        else:
            self.lm_out_fc = nn.Linear(WIDTH, 1001)

    def forward(self, tokens, types, positions, visible):
        hidden = self.token_embedding(tokens) + self.type_embedding(types) + self.pos_embedding(positions)
        hidden = self.lm_trans_norm(F.gelu(self.lm_trans_fc(self.encoder(self.input_norm(hidden), visible))))
        return hidden @ self.token_embedding.weight.T + self.lm_logits_bias if self.is_tied else self.lm_out_fc(hidden)


class PaddleNlp(Network):
    def __init__(self, vocab_size=1001):
        super().__init__()
        self.unified_transformer, tables, self.lm_head = nn.Layer(), nn.Layer(), nn.Layer()
        tables.word_embeddings, tables.position_embeddings = nn.Embedding(vocab_size, WIDTH), nn.Embedding(512, WIDTH)
        tables.token_type_embeddings = nn.Embedding(2, WIDTH)
        self.unified_transformer.embeddings, self.unified_transformer.encoder = tables, encoder(True)
        self.lm_head.transform, self.lm_head.layer_norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.lm_head.decoder_weight = tables.word_embeddings.weight
        self.lm_head.decoder_bias = self.create_parameter([vocab_size], is_bias=True)

    def forward(self, tokens, types, positions, visible):
        tables, head = self.unified_transformer.embeddings, self.lm_head
        hidden = tables.word_embeddings(tokens) + tables.token_type_embeddings(types)
        hidden = self.unified_transformer.encoder(hidden + tables.position_embeddings(positions), visible)
        return head.layer_norm(F.gelu(head.transform(hidden))) @ head.decoder_weight.T + head.decoder_bias


PADDLE_NLP_KEYS = {
    "vocab_size": 1001,
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "intermediate_size": 4 * WIDTH,
    "normalize_before": True,
    "role_type_size": None,
    "mask_token_id": 1000,
}


@pytest.fixture
def dygraph(tmp_path):
    """The options that a conf of the dygraph branch has."""
    shape = write_architecture(tmp_path / "tiny.json", **NO_DROPOUT)
    return {"model": "UnifiedTransformer", **TOKENIZER, "config_path": shape, "init_params": "12L.pretrain"}


def assert_scores_as(network, **options):
    options |= {"infer_file": write_rows(Path("rows.tsv"), 3), "do_generation": False}
    outcome = run("infer", **options).ok()
    expected = [network.reply_loss(example.record).item() for example in plan("infer", **options).data]
    assert np.array(output_rows("output"), float).ravel() == pytest.approx(expected, rel=1e-4)
    return outcome


@pytest.mark.parametrize(("protocol", "dtype"), [(2, "float32"), (3, "float16"), (4, "bfloat16")])
def test_each_protocol_and_type(protocol, dtype, dygraph):
    network = Dygraph().randomised()
    state = {name: weight.astype(dtype) for name, weight in network.state_dict().items()}
    paddle.save(state, "12L.pretrain.pdparams", protocol)
    assert "warning" not in assert_scores_as(network, **dygraph).err


def test_post_norm_and_an_untied_output_layer(dygraph, backend):
    network = Dygraph(is_pre_norm=False, is_tied=False).randomised()
    paddle.save(network.state_dict(), "12L.pretrain.pdparams")
    options = dygraph | {"weight_sharing": False, "backend": backend, "init_params": "12L.pretrain.pdparams"}
    assert 'Add "normalize_before": false' in assert_scores_as(network, **options).err
    write_architecture(dygraph["config_path"], normalize_before=False)
    assert "warning" not in assert_scores_as(network, **options).err


def test_fused_projections_also_under_lora(dygraph):
    network = Dygraph().randomised()
    state = {name: weight.numpy() for name, weight in network.state_dict().items()}
    for name in [name for name in state if "q_proj" in name]:
        parts = [np.split(state.pop(name.replace("q_proj", f"{part}_proj")), HEADS, -1) for part in "qkv"]
        columns = [part[head] for head in range(HEADS) for part in parts]
        state[name.replace("q_proj", "qkv_proj")] = np.concatenate(columns, -1)
    paddle.save(state, "12L.pretrain.pdparams")
    write_architecture(dygraph["config_path"], fuse_qkv=True)
    assert "warning" not in assert_scores_as(network, **dygraph).err
    run("train", **dygraph, train_file="rows.tsv", do_eval=False, max_steps=1, lr=0, lora_rank=2, save_path="lora").ok()
    assert_scores_as(network, init_params="lora/latest")


@pytest.mark.parametrize(("types", "words"), [(2, "left out"), (4, "need training")])
def test_the_type_table_is_cut_or_grown_with_a_warning(types, words, dygraph):
    network = Dygraph().randomised()
    paddle.save(network.state_dict(), "12L.pretrain.pdparams")
    write_architecture(dygraph["config_path"], type_vocab_size=types)
    assert words in assert_scores_as(network, **dygraph).err


def test_training_goes_on_from_a_pdopt_as_paddles_optimiser_does(dygraph):
    data = {"train_file": write_rows(Path("rows.tsv"), 1), "do_eval": False, "max_steps": 4, "log_steps": 1}
    network = Dygraph().randomised()
    schedule = paddle.optimizer.lr.LambdaDecay(0.01, lambda _: np.float64(1))
    optimizer = paddle.optimizer.AdamW(schedule, parameters=network.parameters(), weight_decay=0.0)
    (example,) = plan("train", **dygraph | {"init_params": ""}, **data).data
    expected = []
    for step in range(4):
        if step == 2:
            paddle.save(network.state_dict(), "step_2.pdparams")
            paddle.save(optimizer.state_dict(), "step_2.pdopt")
        loss = network.reply_loss(example.record) / len(example.record.reply_ids)
        expected.append((step + 1, loss.item()))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()
    run("train", **dygraph | {"init_params": ""}, **data, init_checkpoint="step_2", lr=0.01, max_grad_norm=0).ok()
    np.testing.assert_allclose(losses("output"), expected[2:], rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", {**PADDLE_NLP_KEYS, "model_type": "unified_transformer"}),
        ("model_config.json", {"init_args": [PADDLE_NLP_KEYS], "init_class": "UnifiedTransformerLMHeadModel"}),
    ],
)
def test_a_folder_from_paddlenlp_needs_no_other_option(name, content):
    network, folder = PaddleNlp().randomised(), write(Path("saved", name), json.dumps(content)).parent
    paddle.save(network.state_dict(), "saved/model_state.pdparams", protocol=2)
    for path in TOKENIZER.values():
        shutil.copy(path, folder)
    assert "warning" not in assert_scores_as(network, init_params=folder).err
    run("evaluate", init_params=folder, eval_file="rows.tsv").ok()
    expected = evaluation("output")["loss"]
    replies = write(
        Path("same.txt"), "".join(line.split("\t")[1] for line in Path("rows.tsv").read_text().splitlines(True)[1:])
    )
    run("score_replies", eval_file="rows.tsv", replies_file=replies, similarity_model=folder, save_path="same").ok()
    assert evaluation("same")["similarity"] == pytest.approx(1, abs=1e-4)
    run("expand_embedding", param_path=folder, save_path="wide", embedding_name="type", embedding_new_size=3).ok()
    assert len(weights("wide")["transformer.embeddings.token_type.weight"]) == 3
    run("evaluate", init_params="wide", eval_file="rows.tsv").ok()
    assert evaluation("output")["loss"] == expected
    run("expand_embedding", param_path=folder, save_path=folder, embedding_new_size=600).refused("not in place")


def test_loose_files_of_a_chinese_model(tmp_path):
    jieba = pytest.importorskip("jieba")
    sentencepiece = pytest.importorskip("sentencepiece")
    text = (ROOT / "data" / "example_zh" / "dialogues.tsv").read_text().replace("[SEP]", "\n").splitlines()
    with open("plato-mini-spm.model", "wb") as file:
        settings = {"vocab_size": 900, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(text), model_writer=file, **settings)
    model = sentencepiece.SentencePieceProcessor("plato-mini-spm.model")
    pieces = [*map(model.id_to_piece, range(len(model))), "[MASK]", "[CHAT]"]
    write(Path("plato-mini-vocab.txt"), "".join(f"{piece}\t{index}\n" for index, piece in enumerate(pieces)))
    paddle.save(PaddleNlp(len(pieces)).randomised().state_dict(), "plato-mini.pdparams")
    published = json.loads(Path(open_checkpoint("", "plato-mini").options["config_path"]).read_text())
    assert (published["num_hidden_layers"], published["vocab_size"]) == (6, 30001)

    small = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": HEADS, "inner_hidden_size": 4 * WIDTH}
    write(tmp_path / "shapes" / "plato-mini.json", json.dumps(published | small | {"vocab_size": len(pieces)}))
    with mock.patch("knover.checkpoint.pdparams.side_files._PUBLISHED_JSON", tmp_path / "shapes"):
        job = plan("infer", init_params="plato-mini", infer_file=write(Path("a.tsv"), "src\n[CHAT]你去过杭州吗\n"))
        reply = knover.load("plato-mini").reply("你去过杭州吗", max_dec_len=12, min_dec_len=11)
        run(
            "train",
            init_params="plato-mini",
            train_file=write(Path("b.tsv"), "src\ttgt\n你好\t你好\n"),
            do_eval=False,
            max_steps=1,
        ).ok()
    words = list(jieba.Tokenizer().cut("你去过杭州吗"))
    assert len(words) > 2
    expected = [1, len(pieces) - 1, *(token for word in words for token in model.encode(word)), 2, 1]
    assert next(iter(job.data)).record.token_ids == expected
    assert reply and not any(f" {char}" in reply for char in reply if "一" <= char <= "鿿")
    assert plan("interact", init_params="output/latest").tokenizer.encode("[CHAT]你去过杭州吗") == expected[1:-2]


def test_arrays_in_slices_in_pairs_and_in_column_order():
    values = np.arange(3000, dtype=np.float32).reshape(30, 100)
    content = {
        "a@@.0": values.ravel()[:2000],
        "a@@.1": values.ravel()[2000:],
        "b": ("linear_0.w_0", values),
        "c": values.T,
    }
    content["UnpackBigParamInfor@@"] = {"a": {"OriginShape": (30, 100), "slices": ["a@@.0", "a@@.1"]}}
    found = read_pickled_dict(write(Path("a.pdparams"), pickle.dumps(content, 2)))
    assert sorted(found) == ["a", "b", "c"]
    for name, expected in (("a", values), ("b", values), ("c", values.T)):
        np.testing.assert_array_equal(found[name].read(), expected)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (pickle.dumps({"token_embedding.weight": Trap()}, 2), "mkdir', which is never run"),
        (pickle.dumps({"token_embedding.weight": Trap()}, 4), "mkdir', which is never run"),
        (pickle.dumps({"a": np.array([Trap()])}, 4), "other than numbers"),
        (pickle.dumps({"ernie.pooler.dense.weight": np.zeros((2, 2))}, 4), "it has ernie.pooler.dense.weight"),
        (pickle.dumps({"a": np.zeros(900)}, 4)[:-2000], "damaged or incomplete"),
        (b"", "not written by paddle.save"),
        (b"<html>Not found</html>", "starts with '<html>"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_refused_and_not_run(content, words, dygraph):
    write(Path("12L.pretrain.pdparams"), content)
    run("interact", **dygraph).refused("12L.pretrain.pdparams", words)
    assert not os.path.exists("executed")


def test_weights_that_do_not_fit_are_an_error(dygraph):
    state = Dygraph().state_dict()
    del state["encoder.layers.1.linear1.bias"]
    paddle.save(state, "models/a.pdparams")
    run("interact", **dygraph | {"init_params": "models"}, dry_run=True).refused(
        "lacks transformer.layers.1.mlp.up.bias"
    )
    paddle.save(state, "models/b.pdparams")
    run("interact", **dygraph | {"init_params": "models"}).refused("Choose one of models/a.pdparams, models/b.pdparams")


@given(protocol=st.sampled_from([2, 4]), place=st.integers(0, 400), byte=st.integers(0, 255))
def test_a_changed_byte_never_ends_in_a_traceback(protocol, place, byte):
    data = bytearray(pickle.dumps({"a": np.ones((2, 3), np.float32), "b": ("name", np.ones(2, np.float16))}, protocol))
    data[place % len(data)] = byte
    try:
        for array in read_pickled_dict(write(Path("a.pdparams"), bytes(data))).values():
            if isinstance(array, PickledArray):
                assert array.read().shape == array.shape
    except UserError as error:
        assert "a.pdparams" in str(error)
