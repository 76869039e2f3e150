"""Every way to store the same rows gives the same result."""

import gzip

import pytest

from tests.support import EXAMPLE, MODELS, ROOT, TOKENIZER, losses, output_rows, run, shell, write, write_rows

GROUNDED = (
    "src\tknowledge\ttgt\n"
    "Hi!\x011 [SEP] Héllo, 世界.\x012\tI cook.\x012 [SEP] It is noon.\tMe too!\x013\n"
    "Is it raining? [SEP]  [SEP] Is it?\t\tNo [SEP] never.\n"
)
GROUNDING = {"use_role": True, "max_knowledge_len": 8, "position_style": "relative"}


def converted(raw, **options):
    files = {"raw": raw, "tokenized": raw.with_suffix(".pieces"), "numerical": raw.with_suffix(".ids.gz")}
    run("pre_tokenize", input_file=raw, output_file=files["tokenized"], **TOKENIZER).ok()
    run("pre_numericalize", input_file=raw, output_file=files["numerical"], **TOKENIZER, **options).ok()
    return files


@pytest.mark.parametrize("model", MODELS)
def test_three_formats_give_the_same_losses(model, training, tmp_path):
    results = []
    for name, path in converted(write(tmp_path / "rows.tsv", GROUNDED), **GROUNDING).items():
        options = {
            "model": model,
            "data_format": name,
            "train_file": path,
            "valid_file": path,
            "save_path": tmp_path / name,
        }
        run("train", **training | options | GROUNDING).ok()
        results.append(losses(tmp_path / name) + losses(tmp_path / name, "valid"))
    assert len(results[0]) == 7
    assert results[0] == results[1] == results[2]


def test_three_formats_give_the_same_reranked_replies(trained, tmp_path):
    results = []
    for name, path in converted(write_rows(tmp_path / "rows.tsv", 5)).items():
        reranking = {"nsp_init_params": trained["NSPModel"], "ranking_score": "nsp_score", "num_samples": 3}
        run(
            "infer",
            init_params=trained["Plato"],
            infer_file=path,
            data_format=name,
            output_name="candidates",
            **reranking,
        ).ok()
        results.append(output_rows("output"))
    assert results[0] == results[1] == results[2]


def test_a_file_a_list_and_a_pattern_give_the_same_rows(trained, tmp_path):
    header, *rows = write_rows(tmp_path / "all.tsv", 9).read_text().splitlines(keepends=True)
    write(tmp_path / "my parts" / "1.tsv", "".join([header, *rows[:4]]))
    write(tmp_path / "my parts" / "2.tsv.gz", gzip.compress("".join([header, *rows[4:]]).encode()))
    write(tmp_path / "my parts" / "list", "1.tsv\nmy parts/2.tsv.gz\n")
    results = []
    for file_format, value in {"file": "all.tsv", "filelist": "my parts/list", "glob": "my parts/*.tsv*"}.items():
        run(
            "infer",
            init_params=trained["UnifiedTransformer"],
            infer_file=value,
            file_format=file_format,
            output_name="data_id,response",
        ).ok()
        results.append(output_rows("output"))
    assert [row[0] for row in results[0]] == list("012345678")
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize(
    ("script", "shipped"),
    [
        ("pre_tokenized.sh", "train_tokenized.tsv"),
        ("pre_tokenize.sh", "train_tokenized.tsv"),
        ("pre_numericalize.sh", "train.numerical.tsv"),
    ],
)
def test_the_tool_scripts_make_the_shipped_files(script, shipped, tmp_path):
    shell(ROOT / "knover" / "tools" / script, "--input_file", EXAMPLE / "train.tsv", "--output_file", "my out.tsv").ok()
    assert (tmp_path / "my out.tsv").read_text() == (EXAMPLE / shipped).read_text()


def test_labels_are_not_lost_in_conversion(tmp_path):
    labelled = write(tmp_path / "rows.tsv", "src\ttgt\tlabel\nHi\tHello\t0\n")
    run("pre_numericalize", input_file=labelled, output_file="ids", **TOKENIZER).refused("label column")
    run("pre_tokenize", input_file=labelled, output_file="pieces", **TOKENIZER).ok()
    assert (tmp_path / "pieces").read_text() == "src\ttgt\tlabel\n▁Hi\t▁Hello\t0\n"


def test_a_failed_conversion_leaves_the_old_output(tmp_path):
    bad = write(tmp_path / "rows.tsv", (EXAMPLE / "valid.tsv").read_text() + "no tab\n")
    old = write(tmp_path / "out" / "pieces", "old")
    run("pre_tokenize", input_file=bad, output_file=old, **TOKENIZER).refused("line 72")
    assert [path.read_text() for path in old.parent.iterdir()] == ["old"]


def test_a_tool_does_not_write_over_its_input(tmp_path):
    rows = write_rows(tmp_path / "rows.tsv", 3)
    run("pre_numericalize", input_file=rows, output_file="./rows.tsv", **TOKENIZER).refused("output_file", "input")
    assert rows.read_text().startswith("src")
