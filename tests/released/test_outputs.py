"""Every field that release 0.1.0 wrote or served is still there, with the same type. outputs.json lists them."""

import json
from pathlib import Path

import httpx
import pytest

from tests.serving.servers import messages, serving
from tests.support import evaluation, metrics, output_rows, run

HERE = Path(__file__).parent
SAMPLES = HERE / "format_1"
ROWS = SAMPLES / "rows.tsv"
RERANKED = {"init_params": SAMPLES / "plato", "nsp_init_params": SAMPLES / "nsp", "max_dec_len": 4}


def fields(value, path=""):
    """The path and type of every leaf of a JSON value, as in `choices[].index: number`."""
    if isinstance(value, dict):
        return {field for name, item in value.items() for field in fields(item, f"{path}.{name}".lstrip("."))}
    if isinstance(value, list):
        return {field for item in value for field in fields(item, f"{path}[]")}
    kind = {bool: "boolean", int: "number", float: "number", str: "text", type(None): "null"}[type(value)]
    return {f"{path}: {kind}"}


def json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def written_files():
    return {f"file {path.name}" for path in Path("output").iterdir() if not path.name.startswith(".")}


def training(name):
    batches = {"in_tokens": False, "batch_size": 2, "max_steps": 2, "log_steps": 1}
    run("train", init_params=SAMPLES / name, train_file=ROWS, valid_file=ROWS, **batches).ok()
    return fields({"train": metrics("output"), "valid": metrics("output", "valid")}) | written_files()


def evaluating(**options):
    run("evaluate", eval_file=ROWS, **options).ok()
    found = {"evaluation": evaluation("output"), "rows": json_lines("output/evaluation_rows.jsonl")}
    return fields(found) | written_files()


def inference(names, **options):
    run("infer", infer_file=ROWS, output_name=names, **options).ok()
    rows = [dict(zip(names.split(","), row, strict=True)) for row in output_rows("output")]
    parsed = [{name: text if name == "response" else json.loads(text) for name, text in row.items()} for row in rows]
    return fields(parsed) | written_files()


def self_chat():
    return fields(json.loads(run("self_chat", **RERANKED, num_episode=1, num_turn=1).ok().out))


def routes():
    with serving(Path.cwd(), **RERANKED, ranking_score="nsp_score") as server:
        chat = {"model": "any", "messages": messages("hi there")}
        stream = server.post(json=chat | {"stream": True, "stream_options": {"include_usage": True}}).text
        *chunks, last = [line.removeprefix("data: ") for line in stream.splitlines() if line]
        assert last == "[DONE]"
        assert "<html" in httpx.get(server.url, trust_env=False).text
        responses = {
            "completion": server.post(json=chat | {"candidates": True}).json(),
            "chunks": [json.loads(chunk) for chunk in chunks],
            "completion_error": server.post(json=chat | {"n": 99}).json(),
            "/api/chitchat": server.post("/api/chitchat", json={"context": ["hi there"], "extra_infos": [1]}).json(),
            "chitchat_error": server.post("/api/chitchat", json={"context": []}).json(),
        }
        for path in ("/health", "/v1/models", "/v1/models/Knover"):
            responses[path] = httpx.get(server.url + path, trust_env=False).json()
    return fields(responses)


OUTPUTS = {
    "train UnifiedTransformer": lambda: training("base"),
    "train Plato": lambda: training("plato"),
    "train NSPModel": lambda: training("nsp"),
    "evaluate UnifiedTransformer": lambda: evaluating(init_params=SAMPLES / "base", overlap_with=ROWS),
    "evaluate Plato, reranked": lambda: evaluating(**RERANKED, generation_metrics=True),
    "evaluate NSPModel": lambda: evaluating(init_params=SAMPLES / "nsp"),
    "infer replies": lambda: inference("data_id,response,score,candidates", **RERANKED),
    "infer losses": lambda: inference(
        "data_id,lm_loss,tokens_num,ppl", init_params=SAMPLES / "base", do_generation=False
    ),
    "infer NSPModel": lambda: inference("data_id,score", init_params=SAMPLES / "nsp"),
    "self_chat": self_chat,
    "routes": routes,
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_no_field_is_gone(name):
    released = json.loads((HERE / "outputs.json").read_text())[name]
    assert sorted(set(released) - OUTPUTS[name]()) == []
