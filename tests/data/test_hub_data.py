"""Data sets by name. The hub is a stand-in on loopback, which the real huggingface_hub client talks to."""

import hashlib
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import constants

from knover.common.errors import UserError
from knover.data.files import absolute, expand, source_text, split_tagged
from knover.data.formats.base import Reading
from knover.data.hub_layout import files_by_split
from knover.data.rows import RowReader
from tests.support import run, write

COMMIT = "c" * 40


def chats(*numbers):
    return [
        {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": str(n)}]} for n in numbers
    ]


def parquet(records):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), content)
    return content.getvalue()


REPOSITORIES = {
    "ferry/desk": {
        "README.md": b"",
        "data/train-00000-of-00002.parquet": parquet(chats(*range(6))),
        "data/train-00001-of-00002.parquet": parquet(chats(*range(6, 10))),
        "data/validation-00000-of-00001.parquet": parquet(chats(10)),
        "data/test-00000-of-00001.parquet": parquet(chats(11)),
    },
    "ferry/languages": {"en/a.json": json.dumps(chats(1)).encode(), "zh/b.json": json.dumps(chats(2)).encode()},
}
CARDS = {"ferry/languages": {"configs": [{"config_name": name, "data_files": f"{name}/*"} for name in ("en", "zh")]}}


class StandInHub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.requests.append(path)
        _, owner, name, *rest = path.removeprefix("/api").strip("/").split("/")
        repository = f"{owner}/{name}"
        if name == "gated":
            self.answer(403, **{"X-Error-Code": "GatedRepo"})
        elif repository not in REPOSITORIES:
            self.answer(404, **{"X-Error-Code": "RepoNotFound"})
        elif rest and rest[1] not in ("main", COMMIT):
            self.answer(404, **{"X-Error-Code": "RevisionNotFound"})
        elif path.startswith("/api"):
            siblings = [{"rfilename": file} for file in REPOSITORIES[repository]]
            info = {"id": repository, "sha": COMMIT, "siblings": siblings, "cardData": CARDS.get(repository)}
            self.answer(200, json.dumps(info).encode())
        else:
            content = REPOSITORIES[repository][unquote("/".join(rest[2:]))]
            self.answer(200, content, **{"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest()})

    do_HEAD = do_GET

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def requests(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), StandInHub)
    server.requests, endpoint = [], f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    # The client reads its environment once, when it is imported.
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    # Older clients keep their own copy of the template, and would ask the real hub.
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE
    monkeypatch.setattr("huggingface_hub.file_download.HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    yield server.requests
    server.shutdown()
    server.server_close()


def replies(value, option="train_file", file_format="file"):
    paths = expand(option, value, file_format, [Path()], "")
    return [int(row.reply.content) for row in RowReader(paths, Reading()).read(lambda _, row: row)]


def test_each_option_reads_its_usual_split_and_downloads_no_other(requests):
    assert replies("ferry/desk") == list(range(10))
    assert not any("validation" in path or "test" in path for path in requests)
    assert replies("ferry/desk", "valid_file") == [10]
    assert replies("hf://datasets/ferry/desk", "infer_file") == replies("ferry/desk#test") == [11]


def test_subsets_files_and_revisions():
    assert replies(source_text("ferry/languages", "zh", "train", "main", is_hub=True)) == [2]
    assert replies("hf://datasets/ferry/languages/en/a.json#train") == [1]
    assert replies("hf://datasets/ferry/desk/data/train-*1-of*") == [6, 7, 8, 9]


def test_the_cache_serves_later_runs_and_a_resolved_conf_is_pinned(requests):
    replies("ferry/desk")
    requests.clear()
    fixed = absolute("ferry/desk#train[:2]", "file", [Path()])
    assert fixed == f"hf://datasets/ferry/desk@{COMMIT}#train[:2]"
    assert split_tagged(f"{fixed},hard:a.tsv[1:]", [Path()]) == [("valid", fixed), ("hard", "a.tsv[1:]")]
    assert (replies(fixed), len(replies("ferry/desk")), requests) == ([0, 1], 10, [])


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [(":20%", [0, 1]), ("80%:", [8, 9]), ("5:7", [5, 6]), ("-1:", [9]), (":100", list(range(10)))],
)
def test_a_slice_runs_over_the_shards(bounds, expected, tmp_path):
    assert replies(f"ferry/desk#train[{bounds}]") == expected
    write(tmp_path / "a.tsv", "src\ttgt\n" + "".join(f"Hi\t{n}\n" for n in range(3)))
    write(tmp_path / "b.tsv", "src\ttgt\n" + "".join(f"Hi\t{n}\n" for n in range(3, 10)))
    assert replies(f"*.tsv[{bounds}]", file_format="glob") == expected


def test_a_local_file_s_splits(tmp_path):
    write(tmp_path / "all.json", json.dumps({"train": chats(1, 2), "dev": chats(3), "hard": chats(4)}))
    write(tmp_path / "take#2", json.dumps(chats(5)))
    assert replies("all.json\nall.json#hard\nall.json[1:]\ntake#2") == [1, 2, 4, 2, 5]
    assert replies("all.json", "valid_file") == [3]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("ferry/dsek", "train_file: ferry/dsek does not exist as a local file, and the hub has no data set"),
        ("ferry/gated", "gated.*HF_TOKEN"),
        ("ferry/desk@old", "no revision old"),
        ("ferry/desk#dev", "no split called dev. It has test, train, validation"),
        ("ferry/desk[20:]", "takes none of the 10 records"),
        ("ferry/languages", "has the subsets en, zh. Name one, as in hf://datasets/ferry/languages/en"),
        ("hf://datasets/ferry/languages/de", "nothing called de. It has the subsets en, zh"),
        ("hf://ferry", "not a data set's address"),
        ("a.tsv#dev", "a.tsv has no splits"),
        ("a.json#dev", "a.json has no splits"),
        ("a.txt[:1]", "a slice"),
    ],
)
def test_a_wrong_source_is_explained(value, message, tmp_path):
    write(tmp_path / "a.tsv", "src\ttgt\nHi\t1\n")
    write(tmp_path / "a.json", json.dumps(chats(1)))
    write(tmp_path / "a.txt", "text:Hi\tlabels:1\n")
    with pytest.raises(UserError, match=message):
        replies(value)


@pytest.mark.parametrize("value", ["here/mine", "nowhere/train.jsonl", "./ferry/desk", "a/b/c", "mine"])
def test_a_path_never_reaches_the_hub(value, requests, tmp_path):
    (tmp_path / "here").mkdir()
    with pytest.raises(UserError, match=r"does not exist\. Check the path"):
        replies(value)
    assert requests == []


@pytest.mark.parametrize(
    ("files", "subsets", "expected"),
    [
        (["README.md", ".gitattributes", "chats.jsonl.gz"], [], {"train": [2]}),
        (["dataset_info.json", "my_train1.csv", "dev.csv", "latest.csv"], [], {"train": [1], "validation": [2]}),
        (["test/data-00000-of-00001.arrow", "train/data-00000-of-00001.arrow"], [], {"test": [0], "train": [1]}),
        (["data/train_sft-00000-of-00001-ab12.parquet", "notes.txt"], [], {"train_sft": [0]}),
        (
            ["a.csv", "x/b.csv", "x/y/c.csv"],
            [{"data_files": [{"split": "s", "path": ["x/*", "a.csv"]}]}],
            {"s": [1, 0]},
        ),
        (
            ["a/x.csv", "b/x.csv"],
            [{"config_name": n, "data_dir": n, "default": n == "b"} for n in "ab"],
            {"train": [1]},
        ),
    ],
)
def test_the_hub_s_layouts(files, subsets, expected):
    found = files_by_split("name", files, subsets, "")
    assert found == {split: [files[index] for index in indices] for split, indices in expected.items()}


def test_a_loading_script_is_not_run():
    with pytest.raises(UserError, match="name@refs/convert/parquet"):
        files_by_split("name", ["README.md", "load.py"], [], "")


def test_training_on_a_data_set_by_name(training, tmp_path):
    outcome = run("train", **training | {"train_file": "ferry/desk", "valid_file": "ferry/desk"}).ok()
    assert "reading the split train, 2 files" in outcome.out
    assert "reading the split validation, 1 file" in outcome.out
    assert f"ferry/desk@{COMMIT}" in (tmp_path / "out" / "resolved_train.conf").read_text()
