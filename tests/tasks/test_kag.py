"""PlatoKAG in every mode, against a plain NumPy network."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import knover
from knover.checkpoint.knover_folder import knover_name
from knover.checkpoint.opening import open_checkpoint
from tests.serving.servers import serving_in_process
from tests.support import (
    TINY,
    TOKENIZER,
    evaluation,
    job_sh,
    losses,
    output_rows,
    plan,
    run,
    same_bits,
    weights,
    write,
    write_architecture,
    write_conf,
)
from tests.tasks.plain_kag import ROWS, PlainKag, item_part, query_part


def table(name="rows.tsv", most=9):
    lines = [
        f"{topic}\t{' [SEP] '.join(turns)}\t{' [SEP] '.join(items[:most])}\t{tgt}\n"
        for topic, turns, items, tgt in ROWS
    ]
    return write(Path(name), "topic\tsrc\tknowledge\ttgt\n" + "".join(lines))


def joint_training(**changes):
    options = {"do_kag_training": True, "select_top_k": 2, "train_file": table(), "do_eval": False, "batch_size": 3}
    return options | {"lr": 0.01, "max_steps": 2, "log_steps": 1, "save_path": "out"} | changes


@pytest.mark.parametrize(
    ("layout", "top_k", "most", "style", "batch_size"),
    [
        ((True, True), 2, 4, "original", 3),
        ((False, False), 32, 32, "original", 2),
        ((True, False), 3, 4, "reversed", 1),
    ],
)
def test_the_joint_loss(layout, top_k, most, style, batch_size):
    network = PlainKag(*layout)
    joint = {"do_kag_training": True, "select_top_k": top_k, "max_knowledge_num": most, "knowledge_style": style}
    run("evaluate", **network.options(), **joint, eval_file=table(), batch_size=batch_size).ok()
    expected = network.joint(top_k, most, -1 if style == "reversed" else 1)
    assert {name: evaluation("output")[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_the_gradients_of_both_halves_are_the_plain_losss_slopes():
    network = PlainKag()
    run("train", **network.options(), **joint_training(max_steps=1, beta1=0, max_grad_norm=0)).ok()
    checkpoint = open_checkpoint("", "out/latest")
    assert set(map(knover_name, checkpoint.shapes)) == set(network.generator.variables)
    for name in (
        "selector.pooler.weight",
        "selector.transformer.layers.0.mlp.up.weight",
        "transformer.layers.1.mlp.up.bias",
    ):
        gradient = checkpoint.training_tensor("moment1", name)  # with beta1=0, the gradient itself
        direction, values = gradient / np.linalg.norm(gradient), network.generator.variables[knover_name(name)]
        values += 1e-4 * direction
        above = network.joint(2, 32)["loss"]
        values -= 2e-4 * direction
        slope = (above - network.joint(2, 32)["loss"]) / 2e-4
        values += 1e-4 * direction
        assert slope == pytest.approx(np.linalg.norm(gradient), rel=1e-2)


def test_the_generator_alone(backend):
    network = PlainKag()
    options = network.options() | {"task": "KnowledgeAugmentedGeneration", "backend": backend}
    expected = [network.token_losses(topic, turns, items[0], reply) for topic, turns, items, reply in ROWS]
    run("evaluate", **options, eval_file=table(most=1)).ok()
    assert evaluation("output")["ppl"] == pytest.approx(np.exp(np.concatenate(expected).mean()), rel=1e-4)

    fields = "tokens_num,token_lm_loss,gt_response"
    run("infer", **options, infer_file="rows.tsv", do_generation=False, multi_eval=True, output_name=fields).ok()
    found = [(int(count), float(loss), text) for count, loss, text in output_rows("output")]
    assert found == [
        (len(own), pytest.approx(own.mean(), abs=1e-4), row[3]) for own, row in zip(expected, ROWS, strict=True)
    ]

    run("infer", **options, infer_file="rows.tsv", topk=1, max_dec_len=4, output_name="candidates").ok()
    for (topic, turns, items, _), (cell,) in zip(ROWS, output_rows("output"), strict=True):
        ids = json.loads(cell)[0]["response_token_ids"]
        assert network.log_probabilities(topic, turns, items[0], ids).argmax(-1)[:-1].tolist() == ids


def test_vectors_as_text_and_as_an_array(backend):
    network = PlainKag()
    options = network.options() | {"task": "DenseEmbedding", "backend": backend}
    assert "is a PlatoKAG" not in run("infer", **options, infer_file=table(), output_name="data_id,emb").ok().err
    expected = [network.query_vector(topic, turns) for topic, turns, *_ in ROWS]
    np.testing.assert_allclose([json.loads(cell) for _, cell in output_rows("output")], expected, atol=1e-4)

    items = write(Path("items.tsv"), "\n".join(["tgt", *ROWS[0][2], "no [SEP] A dog"]))
    outcome = run("infer", **options, infer_file=items, embedding_type="knowledge", save_name="doc_emb.npy").ok()
    two_items = network.vector(item_part("no") + item_part("A dog")[1:], [0, 1, 2, 1, 2, 3])
    array = np.load("output/doc_emb.npy")
    assert array.dtype == np.float64 and "no src" not in outcome.err and len(output_rows("output")) == 3
    np.testing.assert_allclose(array, [*map(network.item_vector, ROWS[0][2]), two_items], atol=1e-4)


def test_each_half_can_be_exported():
    network = PlainKag()
    options = network.options()
    run("save_inference_model", **options, task="DenseEmbedding", inference_model_path="selector").ok()
    run("infer", init_params="selector", infer_file=table(most=1), save_name="src.npy").ok()
    np.testing.assert_allclose(np.load("output/src.npy")[0], network.query_vector(*ROWS[0][:2]), atol=1e-4)
    run("save_inference_model", **options, inference_model_path="generator").ok()
    run("infer", init_params="generator", infer_file="rows.tsv", do_generation=False).ok()
    expected = network.token_losses("book", ROWS[0][1], ROWS[0][2][0], ROWS[0][3]).sum()
    assert float(output_rows("output")[0][0]) == pytest.approx(expected, rel=1e-4)


def test_python_embeds_with_the_selector():
    network = PlainKag()
    options = network.options()
    bot = knover.load(options.pop("init_params"), **options)
    np.testing.assert_allclose(bot.embed(ROWS[0][2]), list(map(network.item_vector, ROWS[0][2])), atol=1e-4)


def test_the_server_answers_with_sources_and_embeds():
    network = PlainKag()
    documents = write(Path("facts.md"), "It is red.\n")
    options = network.options() | {"max_knowledge_len": 20}  # the passage has its file's name as a title
    with serving_in_process(**options, documents=documents, chat_topic="book", max_dec_len=2) as server:
        answer = server.post(json={"model": "any", "messages": [{"role": "user", "content": "Well?"}]})
        embedded = server.post("/v1/embeddings", json={"model": "any", "input": "A dog"}).json()
    assert [source["text"] for source in answer.json()["sources"]] == ["It is red."]
    np.testing.assert_allclose(embedded["data"][0]["embedding"], network.item_vector("A dog"), atol=1e-4)


def test_the_array_has_a_row_for_every_row():
    options = PlainKag().options() | {"task": "DenseEmbedding", "max_topic_len": 0, "save_name": "src"}
    run("infer", **options, infer_file=table()).refused("line 3", "no context and no topic")
    assert "topic left out" in run("infer", **options, infer_file="rows.tsv", skip_bad_rows=True).ok().err
    assert np.load("output/src.npy").any(axis=1).tolist() == [True, False, True]
    run("infer", **options, infer_file=write(Path("empty.tsv"), "src\n")).ok()
    assert np.load("output/src.npy").shape == (0, TINY["hidden_size"])
    chat = write(Path("chat.jsonl"), '{"messages": [{"role": "user", "content": "Hi"}]}\n')
    run("infer", **options, infer_file=chat).ok()
    assert np.load("output/src.npy").shape == (1, TINY["hidden_size"])


def test_a_tokenized_file_gives_the_same_records_whether_its_topic_is_text_or_pieces():
    options = PlainKag().options() | {"do_kag_training": True}
    run("pre_tokenize", **TOKENIZER, input_file=table(), output_file="pieces.tsv").ok()
    header, *lines = Path("pieces.tsv").read_text().splitlines(keepends=True)
    assert lines[0].startswith("▁book\t")
    as_knover_does = [row[0] + line[line.index("\t") :] for row, line in zip(ROWS, lines, strict=True)]
    write(Path("mixed.tsv"), header + "".join(as_knover_does))
    expected = [example.record for example in plan("evaluate", **options, eval_file="rows.tsv").data]
    for name in ("pieces.tsv", "mixed.tsv"):
        found = plan("evaluate", **options, eval_file=name, data_format="tokenized").data
        assert [example.record for example in found] == expected


def test_resuming_and_recomputing_change_nothing():
    options = PlainKag().options() | {"dropout": 0.1}
    run("train", **options, **joint_training(max_steps=3, save_path="whole")).ok()
    run("train", **options, **joint_training(), use_recompute=True).ok()
    run("train", **options, **joint_training(max_steps=3), resume_training=True).ok()
    assert same_bits("whole/latest", "out/latest")


def test_lora_adapts_both_halves():
    options = PlainKag().options()
    run("train", **options, **joint_training(), lora_rank=2, valid_file="rows.tsv").ok()
    assert weights("out/latest")["selector.transformer.layers.0.mlp.up.lora_b"].any()
    run("merge_lora", init_params="out/latest", save_path="merged").ok()
    arrays = []
    for start in ({"init_params": "out/latest"}, {"init_params": "merged"}, options):
        run("infer", **start, task="DenseEmbedding", infer_file="rows.tsv", save_name="src.npy").ok()
        arrays.append(np.load("output/src.npy"))
    np.testing.assert_allclose(arrays[0], arrays[1], atol=1e-6)
    assert np.abs(arrays[0] - arrays[2]).max() > 0.01
    run("infer", init_params="out/latest", infer_file=table(most=1), max_dec_len=2).ok()


def test_where_the_selector_starts_from(trained):
    options = {"model": "PlatoKAG", "init_params": trained["UnifiedTransformer"], "max_knowledge_len": 20}
    training = joint_training(
        lr=0, max_steps=1, train_file=write(Path("a.tsv"), "src\tknowledge\ttgt\nHi\ta [SEP] b\tNo")
    )
    assert "random weights" in run("train", **options, **training, dry_run=True).ok().out
    outcome = run("train", **options, **training, selector_init_params=trained["NSPModel"]).ok()
    assert "starting fresh: selector.pooler.weight, selector.pooler.bias." in outcome.out
    found = weights("out/latest")
    for prefix, model in (("", "UnifiedTransformer"), ("selector.", "NSPModel")):
        for name, values in weights(trained[model]).items():
            assert not name.startswith("transformer.") or (found[prefix + name] == values).all()
    alone = training | {"do_kag_training": False, "save_path": "alone", "dry_run": True}
    assert "will lack the selector" in run("train", init_params="out/latest", **alone).ok().err


def test_knovers_starting_point_has_no_pooler_and_is_grown_name_by_name():
    options = PlainKag().options()
    for path in Path("params").glob("dual_pool_fc.*"):
        path.unlink()
    sizes = {"dual_encoder_sent_embedding": 5, "sent_embedding": 5, "word_embedding": 1004, "mask_lm_out_fc.b_0": 1004}
    for name, size in sizes.items():
        run(
            "expand_embedding", param_path="params", save_path="params", embedding_name=name, embedding_new_size=size
        ).ok()
    write_architecture(options["config_path"], type_vocab_size=5, vocab_size=1004)
    run("infer", **options, task="DenseEmbedding", infer_file=table()).refused("lacks dual_pool_fc.w_0")
    assert "starting fresh: dual_pool_fc.w_0, dual_pool_fc.b_0." in run("train", **options, **joint_training()).ok().out


def test_a_chat_has_a_topic_and_a_persona():
    network = PlainKag()
    chat = {"chat_topic": "book", "persona": "no", "topk": 1, "max_dec_len": 3}
    options = network.options()
    run(
        "infer",
        **options,
        topk=1,
        max_dec_len=3,
        infer_file=write(Path("a.tsv"), "topic\tsrc\tknowledge\nbook\tHi\tno"),
    ).ok()
    assert f"[Bot]: {output_rows('output')[0][0]}\n" in run("interact", **options, **chat, stdin="Hi\n").ok().out


def test_the_selector_searches_documents(trained):
    network = PlainKag()
    options = network.options() | {"max_topic_len": 0}
    texts, turns = ["It is new.", "It is red.", "A dog is here.", "At six.", "At ten."], ["Hello", "Well?"]
    documents = write(Path("facts.jsonl"), "".join(json.dumps({"text": text}) + "\n" for text in texts))
    query = query_part("", turns)[2:]  # without the topic's two tokens
    matches = np.array([network.item_vector(text) for text in texts]) @ network.vector(
        query, network.positions(len(query))
    )
    ranked = [texts[index] for index in np.argsort(-matches)]  # no text shares a word with the turns

    def sources(**more):
        asked = {"infer_file": write(Path("a.tsv"), "src\n" + " [SEP] ".join(turns)), "max_dec_len": 2}
        outcome = run("infer", **asked, documents=documents, output_name="sources", **more).ok()
        return [source["text"] for source in json.loads(output_rows("output")[0][0])], outcome.out

    assert sources(**options)[0] == ranked[:1]
    run(
        "train",
        **options,
        **joint_training(lr=0, max_steps=1, train_file=write(Path("b.tsv"), "src\tknowledge\ttgt\na\tb\tc")),
    ).ok()
    other = {"init_params": trained["UnifiedTransformer"], "max_knowledge_len": 40, "min_relevance": 0}
    found, log = sources(**other, embedding_model="out/latest")
    assert found == ranked[:3] and "Model: KnowledgeSelector" in log and "Model: PlatoKAG" not in log
    run("infer", **options, infer_file="a.tsv").refused("no knowledge column")


@pytest.mark.parametrize(
    ("job", "changes", "words"),
    [
        ("evaluate", {"max_topic_len": 290}, "max_topic_len + max_src_len"),
        ("evaluate", {"max_seq_len": 33}, "is 35, but max_seq_len is 33"),
        ("evaluate", {"data_format": "numerical"}, "cannot read numerical"),
        ("evaluate", {"eval_file": "no_topic.tsv"}, "no topic column"),
        ("evaluate", {"config_path": "three_types.json"}, "A topic needs a type_vocab_size of 4"),
        ("evaluate", {"do_kag_training": True, "generation_metrics": True}, "knowledge chosen"),
        ("evaluate", {"do_kag_training": True, "max_knowledge_len": 0}, "budget for each candidate"),
        (
            "evaluate",
            {"do_kag_training": True, "model": "Plato", "task": "KnowledgeAugmentedGeneration"},
            "model=PlatoKAG",
        ),
        ("evaluate", {"do_kag_training": True, "documents": "rows.tsv"}, "Unset documents"),
        ("infer", {"save_name": "a.npy"}, "save_name holds vectors"),
        ("infer", {"task": "DenseEmbedding", "save_name": "../a.npy"}, "Remove its folder"),
        ("infer", {"task": "DenseEmbedding", "init_params": "generator"}, "has no selector"),
        ("infer", {"task": "DenseEmbedding", "model": "UnifiedTransformer"}, "does task=DialogGeneration"),
        ("interact", {"task": "DenseEmbedding"}, "cannot write replies"),
    ],
)
def test_wrong_options(job, changes, words):
    options = PlainKag().options() | {"eval_file": table(), "infer_file": "rows.tsv"}
    write(Path("no_topic.tsv"), "src\tknowledge\ttgt\nHi\ta\tb\n")
    write_architecture(Path("three_types.json"))
    shutil.copytree("params", "generator", ignore=shutil.ignore_patterns("*dual_*"))
    run(job, **options | changes).refused(words)


@pytest.mark.slow
@pytest.mark.parametrize("degrees", [{"batch_size": 1}, {"batch_size": 2, "mp_degree": 2}])
def test_two_ranks_train_as_one(degrees):
    options = PlainKag().options() | joint_training(batch_size=2, sort_pool_size=0, in_tokens=False, max_steps=3)
    run("train", **options | {"save_path": "one"}).ok()
    job_sh(write_conf(Path("a.conf"), "train", **options | degrees, nproc_per_node=2)).ok()
    np.testing.assert_allclose(losses("out"), losses("one"), rtol=1e-4)
