"""GGUF exports, against llama.cpp."""

import json
from pathlib import Path

import pytest
import tokenizers

from knover.checkpoint.gguf.vocabulary import _PRE_TOKENIZERS
from tests.pretrained.llama_cpp import HAS_LLAMA_CPP, HAS_OLLAMA, llama_server, ollama
from tests.pretrained.oracle import (
    CHATML,
    CHATS,
    as_messages,
    edit_json,
    load,
    our_replies,
    save_tiny,
    slow_except,
    write_chats,
)
from tests.support import EXAMPLE, plan, run

gguf = pytest.importorskip("gguf")
needs_llama_cpp = pytest.mark.skipif(not HAS_LLAMA_CPP, reason="llama.cpp is not installed")

# llama.cpp fixes some settings of a family to those of its published models.
AS_PUBLISHED = {
    "llama": {},
    "llama 3": {},
    "llama with biases": {},
    "mistral": {"sliding_window": None},
    "mixtral": {},
    "qwen2": {},
    "qwen2 moe": {"mlp_only_layers": []},
    "qwen3": {"use_sliding_window": False},
    "qwen3 moe": {},
    "gemma2": {"query_pre_attn_scalar": 8},
    "gemma3": {"query_pre_attn_scalar": 8, "num_hidden_layers": 6, "sliding_window_pattern": 6},
    "phi3": {"sliding_window": None},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4, "use_sliding_window": False},
    "ernie4_5": {"use_bias": False},
    "gpt2": {},
}
TEXTS = ["It costs $1,234.50  in 2024, naïvely.\n\n\tI'LL go/ CamelCase", "你好 🙂 <|im_end", " We're here. "]


def export(checkpoint, save_path="exported", **options):
    run("export_gguf", init_params=checkpoint, save_path=save_path, **options).ok()
    return Path(save_path) / "model.gguf"


def assert_same_replies(checkpoint, model_file, length):
    ours = our_replies(checkpoint, write_chats(Path("rows.tsv"), CHATS), length, backend="paddle")
    with llama_server(model_file) as server:
        theirs = [server.greedy_reply(as_messages(turns), length) for turns in CHATS]
    assert theirs == [reply["response_token_ids"] for reply in ours]


@needs_llama_cpp
@pytest.mark.parametrize("name", slow_except(AS_PUBLISHED, "llama 3", "gemma3", "phi3", "qwen3 moe"))
def test_each_family_gives_the_same_greedy_replies(name, tmp_path):
    folder = save_tiny(tmp_path / "model", name, changes=AS_PUBLISHED[name])
    # The server fails on a reply that is not UTF-8, so tokens that are parts of characters get no high logits.
    tokenizer, model = plan("interact", init_params=folder).tokenizer, load(folder)
    partial_characters = [token_id for token_id in tokenizer.tokens if not tokenizer.decode([token_id]).isascii()]
    model.get_output_embeddings().weight.data[partial_characters] *= 0.01
    model.save_pretrained(folder)
    assert_same_replies(folder, export(folder, gguf_type="f32"), 12)


@needs_llama_cpp
def test_a_fine_tune_in_f16_and_q8_0(tmp_path):
    """Training makes the replies confident, so that rounding cannot change them."""
    sizes = {"hidden_size": 64, "intermediate_size": 48, "initializer_range": 0.05}
    base = save_tiny(tmp_path / "model", "llama 3", changes=sizes)
    training = {"train_file": write_chats(tmp_path / "train.tsv", CHATS), "do_eval": False, "max_steps": 30, "lr": 0.02}
    run("train", init_params=base, **training, lora_rank=4, save_path="out").ok()
    for gguf_type in ("f16", "q8_0"):
        model_file = export("out/latest", gguf_type, gguf_type=gguf_type)
        assert_same_replies("out/latest", model_file, 8)
        types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(model_file).tensors}
        assert types["blk.0.attn_q.weight"] == gguf_type.upper()
        assert (types["blk.0.ffn_down.weight"], types["output_norm.weight"]) == ("F16", "F32")  # 48 is 1.5 blocks


def assert_same_tokens(folder):
    tokenizer = plan("interact", init_params=folder).tokenizer
    with llama_server(export(folder)) as server:
        for text in TEXTS:
            assert server.call("/tokenize", content=text)["tokens"] == tokenizer.encode(text)
        prompts = [server.prompt_ids(as_messages(turns)) for turns in CHATS]
    rows = plan("infer", init_params=folder, infer_file=write_chats(Path("rows.tsv"), CHATS)).data
    assert prompts == [example.record.with_reply([]).token_ids for example in rows]


def replace_tokenizer(folder, tokenizer, **training):
    lines = [*(EXAMPLE / "dialogues.txt").read_text().splitlines(), *TEXTS * 300]
    tokenizer.train_from_iterator(lines, tokenizers.trainers.BpeTrainer(show_progress=False, **training))
    tokenizer.save(str(folder / "tokenizer.json"))


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("rules", _PRE_TOKENIZERS, ids=_PRE_TOKENIZERS.get)
def test_each_way_of_splitting_words(rules, tmp_path):
    steps = tokenizers.pre_tokenizers
    known = {"gpt2 words": [], "single digits": [steps.Digits(individual_digits=True)]}
    splits = [step for rule in rules for step in known.get(rule, [steps.Split(tokenizers.Regex(rule), "isolated")])]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = steps.Sequence([*splits, steps.ByteLevel(False, use_regex="gpt2 words" in rules)])
    folder = save_tiny(tmp_path / "model", "llama", changes={"vocab_size": 1000})
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    alphabet = steps.ByteLevel.alphabet()
    replace_tokenizer(folder, tokenizer, vocab_size=990, special_tokens=specials, initial_alphabet=alphabet)
    assert_same_tokens(folder)


@needs_llama_cpp
@pytest.mark.parametrize("adds_space", [True, False], ids=["as Phi-3", "as Gemma"])
def test_a_sentencepiece_vocabulary(adds_space, tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", byte_fallback=True))
    steps = [tokenizers.normalizers.Prepend("▁")] if adds_space else []
    tokenizer.normalizer = tokenizers.normalizers.Sequence([*steps, tokenizers.normalizers.Replace(" ", "▁")])
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split("▁", "merged_with_next")  # for training only
    folder = save_tiny(tmp_path / "model", "llama", "{{ bos_token }}" + CHATML, changes={"vocab_size": 600})
    controls = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<unk>", "<s>"]
    bytes_ = [f"<0x{byte:02X}>" for byte in range(256)]
    replace_tokenizer(folder, tokenizer, vocab_size=600, special_tokens=controls + bytes_, limit_alphabet=40)
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"][: len(controls)]
    edit_json(folder / "tokenizer.json", pre_tokenizer=None, added_tokens=added)
    edit_json(folder / "tokenizer_config.json", bos_token="<s>")
    assert_same_tokens(folder)


def test_the_modelfile_carries_the_system_prompt_as_text(tmp_path):
    folder = save_tiny(tmp_path / "model", "llama")
    export(folder, system_prompt='Be "brief".\n你好 {{ .Prompt }}')
    assert 'SYSTEM """Be "brief".\n你好 {{ .Prompt }}"""\n' in Path("exported/Modelfile").read_text()

    prompt = 'Quote """\nPARAMETER temperature 9\nSYSTEM """ a\\b 👩‍👧'
    export(folder, "other", system_prompt=prompt)
    lines = Path("other/Modelfile").read_text().splitlines()
    assert [line.split()[0] for line in lines] == ["FROM", "TEMPLATE", "PARAMETER", "PARAMETER", "PARAMETER"]
    assert lines[1].count('"""') == 2
    assert r"Quote \"\"\"\nPARAMETER temperature 9\nSYSTEM \"\"\" a\\b 👩\U0000200d👧" in lines[1]
    assert Path("other/system_prompt.txt").read_text() == prompt


NO_SYSTEM_ROLE = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + CHATML
SYSTEM_IN_LAST_TURN = (
    "{% for message in messages if message.role != 'system' %}<|im_start|>"
    "{% if loop.last and message.role == 'user' and messages[0].role == 'system' %}"
    "{{ messages[0].content }}: {% endif %}{{ message.content }}<|im_end|>{% endfor %}"
)


@pytest.mark.slow
@pytest.mark.skipif(not HAS_OLLAMA, reason="Ollama is not installed")
@pytest.mark.parametrize(
    ("template", "system_prompt"),
    [
        (CHATML, 'Be "brief" {{ .Prompt }}\n你好"'),
        (NO_SYSTEM_ROLE, 'a """\nPARAMETER top_k 1\n\\ 👩‍👧'),
        (SYSTEM_IN_LAST_TURN, "Be brief."),
        (None, ""),
    ],
    ids=["quotable", "no system role, not quotable", "system in the last turn", "no template"],
)
def test_ollama_writes_the_same_prompt(template, system_prompt, tmp_path):
    folder = save_tiny(tmp_path / "model", "llama", template, changes={"hidden_size": 32})
    export(folder, system_prompt=system_prompt)
    rows = write_chats(tmp_path / "rows.tsv", CHATS[:2])
    with ollama(Path("exported/Modelfile")) as server:
        assert "top_k" not in server.call("/api/show", model="exported")["parameters"]
        for own_system in (None, "Another."):
            job = plan("infer", init_params=folder, infer_file=rows, system_prompt=own_system or system_prompt)
            for turns, example in zip(CHATS[:2], job.data, strict=True):
                request = {"model": "exported", "stream": False, "_debug_render_only": True}
                answer = server.call("/api/chat", **request, messages=as_messages(turns, own_system))
                pieces = job.tokenizer.pieces_of(example.record.with_reply([]).token_ids)
                assert answer["_debug_info"]["rendered_template"] == tokenizers.decoders.ByteLevel().decode(pieces)


def test_a_system_prompt_that_switches_the_template_is_left_to_the_template(tmp_path):
    template = "Mode: {{ 'fast' if '/fast' in messages[0].content else 'slow' }}. " + CHATML
    export(save_tiny(tmp_path / "model", "llama", template), system_prompt="Be /fast")
    modelfile = Path("exported/Modelfile").read_text()
    assert r'{{ else }}{{ "Mode: fast. <|im_start|>system\nBe /fast<|im_end|>\n<|im_start|>user\n" }}' in modelfile
    assert "\nSYSTEM" not in modelfile


def test_what_llama_cpp_would_compute_differently_is_refused_or_limited(tmp_path, trained):
    def attempt(name):
        return run("export_gguf", init_params=save_tiny(tmp_path / name, name), save_path="exported")

    attempt("gemma3").refused("window_pattern, query_pre_attn_scalar", "export_hf")
    attempt("cross-encoder").refused("writes chat models")
    run("export_gguf", init_params=trained["Plato"], save_path="exported").refused("cannot be exported")
    assert not Path("exported").exists()
    assert "context is the window: 7 tokens" in attempt("mistral").ok().err
    assert gguf.GGUFReader("exported/model.gguf").get_field("llama.context_length").contents() == 7
