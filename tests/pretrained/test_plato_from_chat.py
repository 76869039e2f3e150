"""Plato that starts from a chat model, with LoRA, and the features that its latent values meet in a server."""

import json

import pytest

import knover
from tests.pretrained.oracle import save_tiny
from tests.serving.servers import serving_in_process
from tests.support import run, write

REPLIES = ["yes please", "no thanks"]
QUESTION = [{"role": "user", "content": "Would you like some tea? " * 4}]
SCHEMA = {"type": "object", "properties": {"size": {"enum": ["small", "large"]}}, "required": ["size"]}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plato")
    records = [{"messages": [*QUESTION, {"role": "assistant", "content": reply}]} for reply in REPLIES]
    data = write(folder / "chats.jsonl", "\n".join(map(json.dumps, records)))
    schedule = {"lr": 0.02, "lr_scheduler": "constant", "max_steps": 60}
    return {"train_file": data, "valid_file": data, "lora_rank": 4, **schedule}


@pytest.fixture(scope="module")
def plato(job):
    folder = job["train_file"].parent
    base = save_tiny(folder / "llama", "llama")
    options = {"latent_type_size": 2, "lora_modules_to_save": "lm_head", "save_path": folder / "out"}
    run("train", **job, **options, model="Plato", init_params=base).ok()
    return folder / "out" / "latest"


def test_each_latent_value_learns_its_own_reply(plato, backend):
    candidates = knover.load(plato, backend=backend, temperature=0, max_dec_len=12).candidates(QUESTION)
    assert sorted(item.text for item in candidates) == sorted(REPLIES)


def test_a_served_latent_value_is_not_mixed_up_by_the_prefix_cache(plato, tmp_path):
    documents = write(tmp_path / "tea.txt", "We have some tea.")
    options = {"max_dec_len": 12, "documents": documents, "embedding_model": "none", "min_relevance": 0}
    opened = [*QUESTION, {"role": "assistant", "content": "no"}]
    bot = knover.load(plato, **options)
    with serving_in_process(init_params=plato, **options, block_size=2, max_batch_tokens=8) as server:
        for messages in (QUESTION, opened, QUESTION, opened):
            for latent_id in (0, 1):
                request = {"temperature": 0, "logprobs": True, "latent_id": latent_id}
                answer = server.post(json={"messages": messages, **request}).json()
                [choice], expected = answer["choices"], bot.respond(messages, **request)
                assert (choice["message"]["content"], answer["sources"]) == (expected.text, expected.sources)
                found = [token["logprob"] for token in choice["logprobs"]["content"]]
                assert found == pytest.approx([token.logprob for token in expected.logprobs], abs=1e-3)
        assert server.scheduler.metrics.registry.get_sample_value("knover_cached_prompt_tokens_total") > 0

        tools = [{"type": "function", "function": {"name": "pour", "parameters": SCHEMA}}]
        answer = server.post(json={"messages": QUESTION, "tools": tools, "tool_choice": "required", "max_tokens": 90})
        call = answer.json()["choices"][0]["message"]["tool_calls"][0]
        assert json.loads(call["function"]["arguments"])["size"] in ("small", "large")


def test_a_later_stage_can_add_tokens(plato, job):
    run("merge_lora", init_params=plato, save_path="merged").ok()
    options = {"init_params": "merged", "added_tokens": "<cup>"}
    assert "Clustered" not in run("train", **job | {"max_steps": 1}, **options).ok().out
    assert len(knover.load("output/latest", backend="paddle", max_dec_len=2).candidates(QUESTION)) == 2


def test_only_onnx_has_a_place_for_the_latent_values(plato):
    for tool in ("export_hf", "export_gguf"):
        run(tool, init_params=plato, save_path="exported").refused("latent values", "save_inference_model")
    run("save_inference_model", init_params=plato, inference_model_path="exported").ok()
    candidates = knover.load("exported", temperature=0, max_dec_len=12).candidates(QUESTION)
    assert sorted(item.text for item in candidates) == sorted(REPLIES)
