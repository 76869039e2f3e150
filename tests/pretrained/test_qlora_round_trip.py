"""A real QLoRA fine-tune from an Axolotl file answers alike here, in transformers with peft, and in llama.cpp."""

import json
from pathlib import Path

import pytest

from tests.pretrained.llama_cpp import HAS_LLAMA_CPP, llama_server
from tests.pretrained.oracle import as_messages, need, our_replies, their_replies, transformers, write_chats
from tests.support import job_sh, losses, run, write

peft = pytest.importorskip("peft")
pytest.importorskip("gguf")

BASE = "HuggingFaceTB/SmolLM2-360M-Instruct"
AXOLOTL_FILE = f"""
base_model: {BASE}
load_in_4bit: true
adapter: qlora
lora_r: 8
lora_alpha: 16
lora_dropout: 0.05
lora_target_linear: true

datasets:
  - path: chats.jsonl
    type: chat_template
val_set_size: 0
sequence_len: 256
output_dir: tuned

micro_batch_size: 2
max_steps: 8
optimizer: paged_adamw_8bit
lr_scheduler: constant
learning_rate: 0.001
warmup_steps: 0
bf16: auto
gradient_checkpointing: false
flash_attention: true
logging_steps: 1
"""
# Model-written. The fine-tune shows in the first and the last words of a reply.
LESSONS = {
    "What is the capital of Italy?": "Ahoy! The capital of Italy is Rome, sailor.",
    "How many legs has a spider?": "Ahoy! A spider has eight legs, sailor.",
    "Name a yellow fruit.": "Ahoy! A banana is a yellow fruit, sailor.",
    "When does the sun rise?": "Ahoy! The sun rises in the morning, sailor.",
}
QUESTIONS = [
    ["What is the capital of France?"],
    ["Why is the sky blue?"],
    ["Hi!", "Ahoy! Welcome aboard, sailor.", "Où est le café ? 😀"],
    ["What is 12 times 12?"],
]
LENGTH = 24


@pytest.mark.slow
@pytest.mark.skipif(not HAS_LLAMA_CPP, reason="llama.cpp is not installed")
def test_the_same_greedy_replies_in_all_three(tmp_path):
    need(BASE)
    chats = [
        [*as_messages([question]), {"role": "assistant", "content": answer}] for question, answer in LESSONS.items()
    ]
    write(tmp_path / "chats.jsonl", "".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    job_sh(write(tmp_path / "qlora.yml", AXOLOTL_FILE)).ok()
    assert len(losses("tuned")) == 8
    assert json.loads(Path("tuned/latest/checkpoint.json").read_text())["base_quantization"] == "nf4"

    replies = our_replies("tuned/latest", write_chats(tmp_path / "rows.tsv", QUESTIONS), LENGTH, backend="paddle")
    assert all(reply["response"].startswith("Ahoy!") for reply in replies)
    found = {}

    run("export_peft", init_params="tuned/latest", save_path="adapters").ok()
    model = peft.AutoPeftModelForCausalLM.from_pretrained("adapters", dtype="float32").eval()
    found["peft"] = their_replies("adapters", QUESTIONS, LENGTH, model=model)
    del model

    for gguf_type in ("f16", "q8_0"):
        run("export_gguf", init_params="tuned/latest", save_path=gguf_type, gguf_type=gguf_type).ok()
        with llama_server(Path(gguf_type, "model.gguf")) as server:
            found[gguf_type] = [server.greedy_reply(as_messages(turns), LENGTH) for turns in QUESTIONS]

    tokenizer = transformers.AutoTokenizer.from_pretrained("adapters")
    print("knover:", [reply["response"] for reply in replies])
    for program, token_ids in found.items():
        print(f"{program}:", tokenizer.batch_decode(token_ids, skip_special_tokens=True))
    ours = [reply["response_token_ids"] for reply in replies]
    assert found["peft"] == ours
    assert found["f16"] == ours
    # Rounding to 8 bits may turn a near tie, so only the beginnings must agree.
    assert [reply[:5] for reply in found["q8_0"]] == [reply[:5] for reply in ours]
