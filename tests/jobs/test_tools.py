import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from knover.checkpoint.opening import open_checkpoint
from tests.checkpoint.test_loading import as_knover_saves
from tests.data.test_conversation_formats import EXPECTED, FILES, read, texts
from tests.support import (
    EXAMPLE,
    ROOT,
    TOKENIZER,
    evaluation,
    job_command,
    job_sh,
    losses,
    output_rows,
    plan,
    run,
    shell,
    weights,
    write,
    write_conf,
)

SCRIPTS = [
    "你好，世界！（全角）",
    "こんにちは、ガギグ ｶﾞ",
    "안녕하세요 반갑습니다",
    "नमस्ते, आप कैसे हैं?",
    "สวัสดีครับ น้ำ",
    "Déjà vu, e\u0301 “ﬁne” — ²",
    "👩‍👧 🦩 ❤️",
]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    rows = write(folder / "rows.tsv", "src\ttgt\n" + "".join(f"{text}\t{text}\n" for text in SCRIPTS[:4]))
    run("build_tokenizer", input_file=rows, save_path=folder / "tokenizer").ok()
    files = {"vocab_path": "vocab.txt", "spm_model_file": "spm.model", "config_path": "model.json"}
    return {"model": "Plato", **{name: folder / "tokenizer" / file for name, file in files.items()}, "eval_file": rows}


@pytest.fixture(scope="module")
def tokenizer(built):
    return plan("evaluate", **built, inspect_data=True).tokenizer


@pytest.mark.parametrize("text", SCRIPTS)
def test_a_built_tokenizer_keeps_every_script_seen_or_not(text, tokenizer):
    assert tokenizer.decode(tokenizer.encode(text)) == text


@given(
    st.text(st.characters(exclude_categories=["Cs"], exclude_characters="▁")) | st.sampled_from(["<0x41> [MASK] </s>"])
)
def test_it_round_trips_any_text_up_to_white_space(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == " ".join(text.split())
    assert not {tokenizer.unk_id, tokenizer.bos_id, tokenizer.eos_id, tokenizer.mask_id} & set(ids)


def test_long_words_leave_nothing_in_memory(tokenizer):
    tokenizer.encode("a first word")
    tracemalloc.start()
    for number in range(100):
        tokenizer.encode(f"{number}{'x' * 2000}")
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 100_000  # the words alone are twice that


def test_it_remembers_not_to_normalise_through_a_checkpoint_and_tokenized_data(built):
    rows = built["eval_file"]
    run("train", **built, train_file=rows, valid_file=rows, max_steps=1, lr=1e-3).ok()
    restored = plan("interact", init_params="output/latest").tokenizer
    assert restored.decode(restored.encode(SCRIPTS[2])) == SCRIPTS[2]
    run("pre_tokenize", input_file=rows, output_file="pieces", **built).ok()
    run("evaluate", init_params="output/latest", eval_file="pieces", data_format="tokenized").ok()
    assert evaluation("output")["loss"] == pytest.approx(losses("output", "valid")[0][1])
    assert "do_normalization is set against" in run("evaluate", **built, do_normalization=True).ok().err


def test_building_refuses_to_overwrite_or_to_be_too_small_and_is_pointed_to(built, training, tmp_path):
    run("build_tokenizer", input_file=built["eval_file"], save_path=built["vocab_path"].parent).refused("new or empty")
    many = write(tmp_path / "many.tsv", "tgt\n" + "".join(map(chr, range(0x4E00, 0x5000))))
    run("build_tokenizer", input_file=many, save_path="new", vocab_size=300).refused("too small", "above 772")
    run("train", **training | dict.fromkeys(TOKENIZER, "")).refused("knover.tools.build_tokenizer")


def test_inspecting_shows_the_trained_tokens_and_writes_nothing(training, tmp_path):
    rows = write(tmp_path / "rows.tsv", "src\ttgt\nHi! [SEP] Hello\tYes.\nHi\tYes yes yes yes\n")
    conf = write_conf(tmp_path / "a.conf", "train", **training | {"train_file": rows}, max_tgt_len=5, log_dir="log")
    before = sorted(os.listdir())
    outcome = shell(*job_command(conf, inspect_data=True), PYTHONPROFILEIMPORTTIME="1").ok()
    assert "Row 0: [CLS] ▁Hi ! [SEP] ▁Hello [SEP] [CLS] ⟦▁Yes . [SEP]⟧" in outcome.out
    assert "2 rows, 18 tokens, 7 of them trained." in outcome.out
    assert "1 had its reply cut" in outcome.out
    assert "8 to 8             1 ####" in outcome.out
    assert "valid_file" in outcome.out
    assert "paddle" not in outcome.err
    assert sorted(os.listdir()) == before
    out = run("train", **training | {"train_file": rows}, train_on_inputs=True, inspect_data=True).ok().out
    assert "Row 0: [CLS] ⟦▁Hi ! [SEP] ▁Hello [SEP]⟧ [CLS] ⟦▁Yes . [SEP]⟧" in out


@pytest.mark.parametrize("target", FILES)
@pytest.mark.parametrize("source", ["tsv", "sharegpt"])
def test_converting_keeps_the_rows(source, target, tmp_path):
    run(
        "convert_data", input_file=write(tmp_path / "in", FILES[source]), output_file="out.gz", output_format=target
    ).ok()
    assert texts(read(tmp_path / "out.gz", reply_turns="assistant")[0]) == EXPECTED


def test_converting_keeps_what_it_can_and_says_what_it_cannot(tmp_path):
    grounded = write(tmp_path / "in.tsv", "src\tknowledge\ttgt\nA [SEP] B [SEP] C\tI cook.\tD\n")
    assert "warning" not in run("convert_data", input_file=grounded, output_file="out.jsonl").ok().err
    chat = json.loads(Path("out.jsonl").read_text())["messages"]
    assert [(item["role"], item.get("weight")) for item in chat[:3]] == [
        ("system", None),
        ("user", None),
        ("assistant", 0),
    ]
    err = run("convert_data", input_file=grounded, output_file="out.txt", output_format="dailydialog").ok().err
    assert "reading it back changes 1 of 1 row." in err
    assert "2 more rows" in err
    labelled = write(tmp_path / "in.tsv", "src\ttgt\tlabel\nA\x011\tB\x012\t0\n")
    run("convert_data", input_file=labelled, output_file="out.csv").ok()
    assert read(tmp_path / "out.csv", use_role=True)[0] == read(labelled, use_role=True)[0]


@pytest.mark.parametrize("data_format", ["tsv", "dailydialog"])
def test_a_split_keeps_dialogues_and_their_copies_together(data_format, tmp_path):
    originals = [block.splitlines() for block in (EXAMPLE / "dialogues.txt").read_text().strip().split("\n\n")]
    copies = [[turn.upper().replace(",", " ,") for turn in turns] for turns in originals[:40]]
    retold = [[f"Listen, number {index}.", *turns[1:]] for index, turns in enumerate(originals[40:80])]
    source = write(
        tmp_path / "all", "".join(" __eou__ ".join(turns) + " __eou__\n" for turns in originals + copies + retold)
    )
    run("convert_data", input_file=source, output_file="corpus", output_format=data_format).ok()
    for folder, seed in (("first", 1), ("again", 1), ("other", 2)):
        run("split_data", input_file="corpus", save_path=folder, valid_share=0.2, test_share=0.1, seed=seed).ok()
    parts = {path.stem: texts(read(path)[0]) for path in Path("first").iterdir()}
    assert sorted(row for rows in parts.values() for row in rows) == sorted(texts(read(source)[0]))
    total = sum(map(len, parts.values()))
    assert [len(parts[name]) / total for name in ("valid", "test")] == pytest.approx([0.2, 0.1], abs=0.02)
    long_turns = {
        name: {turn.lower().replace(" ", "") for context, reply in rows for turn in (*context, reply) if len(turn) > 30}
        for name, rows in parts.items()
    }
    assert sum(map(len, long_turns.values())) == len(set().union(*long_turns.values()))
    first, again, other = (next(Path(folder).glob("test.*")).read_text() for folder in ("first", "again", "other"))
    assert first == again != other


def test_one_dialogue_cannot_be_split(tmp_path):
    run("split_data", input_file=write(tmp_path / "one", "A __eou__ B __eou__ C __eou__"), save_path="out").refused(
        "1 unrelated"
    )


def loss_of(checkpoint, **options):
    run("evaluate", init_params=checkpoint, eval_file="valid.tsv", **options).ok()
    return evaluation("output")["loss"]


def test_a_longer_position_table_keeps_the_old_rows_and_can_be_trained(trained, training):
    run(
        "expand_embedding", param_path=trained["Plato"], save_path="long", embedding_new_size=600, replace_weight=True
    ).ok()
    assert loss_of("long") == loss_of(trained["Plato"])
    table = weights("long")["transformer.embeddings.position.weight"]
    assert table[300:].std() == pytest.approx(0.88 * table[:300].std(), rel=0.05)
    rows = write(Path("long.tsv"), "src\ttgt\n" + "very " * 450 + "\tYes\n")
    assert (
        "none were cut"
        in run(
            "train", init_params="long", train_file=rows, valid_file=rows, max_src_len=470, max_steps=1, save_path="out"
        )
        .ok()
        .out
    )


def test_new_special_tokens_can_be_trained(training):
    run("train", **training | {"model": "Plato", "save_path": "base"}, weight_sharing=False).ok()
    run(
        "expand_embedding", param_path="base/latest", save_path="wide", embedding_name="token", embedding_new_size=1002
    ).ok()
    vocabulary = write(Path("vocab.txt"), TOKENIZER["vocab_path"].read_text() + "<slot>\t1001\n")
    rows = write(Path("slots.tsv"), "src\ttgt\nHi\t<slot> <slot>\n")
    tokenizer = {"vocab_path": vocabulary, "specials_path": write(Path("specials.txt"), "<slot>")}
    run(
        "train",
        init_params="wide",
        **tokenizer,
        train_file=rows,
        valid_file=rows,
        max_steps=150,
        lr=0.03,
        save_path="out",
    ).ok()
    run("infer", init_params="out/latest", infer_file=rows, topk=1).ok()
    assert output_rows("output") == [["<slot> <slot>"]]
    run("expand_embedding", param_path="wide", save_path="cut", embedding_name="token", embedding_new_size=9).refused(
        "needs 1001"
    )


@pytest.mark.parametrize("name", ["sent_embedding", "role_embedding", "pos_embedding"])
def test_knovers_folder_is_resized_in_its_own_format(name, training, tmp_path):
    run("train", **training, use_role=True).ok()
    before = open_checkpoint("", str(as_knover_saves("out/latest", tmp_path / "params")))
    run("expand_embedding", param_path="params", save_path="grown", embedding_name=name, embedding_new_size=200).ok()
    after = open_checkpoint("", "grown")
    for key, shape in before.shapes.items():
        assert len(after.weight(key)) == (200 if before.stored_name(key) == name else shape[0])
        kept = min(shape[0], len(after.weight(key)))
        np.testing.assert_array_equal(after.weight(key)[:kept], before.weight(key)[:kept])


def test_the_chinese_recipe_from_a_gbk_file_to_chat(tmp_path):
    recipe = ROOT / "package" / "dialog_zh"
    raw = write(tmp_path / "raw.tsv", (ROOT / "data" / "example_zh" / "dialogues.tsv").read_text().encode("gbk"))
    job_sh(recipe / "split.conf", input_file=raw, encoding="gbk").ok()
    job_sh(recipe / "tokenizer.conf").ok()
    shape = Path("output/dialog_zh/tokenizer/model.json")
    shape.write_text(json.dumps(json.loads(shape.read_text()) | {"hidden_size": 64, "num_hidden_layers": 1}))
    assert "0.00% unknown" in job_sh(recipe / "train.conf", lr=5e-3, max_steps=150).ok().out
    job_sh(recipe / "infer.conf").ok()
    chat = job_sh(recipe / "interact.conf", stdin="你去过杭州吗？\n", persona="杭州 特产 龙井茶").ok().out
    replies = [row[0] for row in output_rows("output/dialog_zh/inference")] + [chat.split("[Bot]: ")[1].splitlines()[0]]
    assert all(" " not in reply and any("一" <= char <= "鿿" for char in reply) for reply in replies)
    assert len(list(recipe.glob("*.conf"))) == 5


def test_a_common_greeting_does_not_tie_dialogues_together(tmp_path):
    rows = "".join(f"Hi\tHello!\nHi [SEP] Hello!\tNumber {index}.\n" for index in range(100))
    assert (
        "100 unrelated"
        in run("split_data", input_file=write(tmp_path / "all", "src\ttgt\n" + rows), save_path="out").ok().out
    )


def test_converting_keeps_line_breaks_and_names_what_it_leaves(tmp_path):
    turns = [("user", "a", 1), ("assistant", "Bad", 0), ("user", "c", 1), ("assistant", "def f():\n\treturn 1", 1)]
    record = {
        "messages": [{"role": role, "content": text, "weight": weight} for role, text, weight in turns],
        "topic": "x",
    }
    err = run("convert_data", input_file=write(tmp_path / "in", json.dumps(record)), output_file="out.tsv").ok().err
    assert texts(read(tmp_path / "out.tsv")[0]) == [(["a", "Bad", "c"], turns[3][1])]
    assert "last_turn_only" in err
    assert "key 'topic' is not used" in err


def test_pre_tokenize_skips_and_warns_like_any_job(tmp_path):
    rows = write(tmp_path / "in.tsv", "src\ttgt\nbad\n你好\t再见\n")
    err = run("pre_tokenize", input_file=rows, output_file="out", **TOKENIZER, skip_bad_rows=True).ok().err
    assert "skipped 1 bad row" in err
    assert "tokens are unknown" in err
