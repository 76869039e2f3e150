"""transformers as the judge, and tiny random models made with it. Importing this skips where it is not installed."""

import copy
import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from knover.backends.base import Pass
from knover.checkpoint.opening import open_checkpoint
from knover.commands.building import build_task
from knover.common.errors import UserError
from knover.data.batch import Sequences
from tests.support import EXAMPLE, output_rows, plan, run, write

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
torch.set_num_threads(1)

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHATS = [
    ["Hi!"],
    ["Is it raining?", "Not yet.", "Then let us walk to the café, all the way round the lake."],
    ["你好 🙂", "Yes?"],
]
SIZES = {
    "vocab_size": 420,
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
}
LLAMA = SIZES | {"intermediate_size": 40, "max_position_embeddings": 256, "num_key_value_heads": 2}
BERT = SIZES | {"intermediate_size": 40, "max_position_embeddings": 130}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
LONGROPE = {"rope_type": "longrope", "rope_theta": 500.0, "short_factor": [1.0, 1.5], "long_factor": [2.0, 5.0]}
WINDOW = {"sliding_window": 7}
GEMMA = LLAMA | WINDOW | {"head_dim": 8, "query_pre_attn_scalar": 5}
GEMMA_3_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 4.0},
}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 12}
DEEPSEEK = LLAMA | {"num_key_value_heads": 4, "q_lora_rank": 10, "kv_lora_rank": 14, "rms_norm_eps": 1e-3}
DEEPSEEK |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "v_head_dim": 5, "first_k_dense_replace": 1}
DEEPSEEK |= {"n_routed_experts": 12, "moe_intermediate_size": 8, "n_shared_experts": 2}
DEEPSEEK |= {"n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
# Every window and every original context is shorter than the rows of the tests.
DECODERS = {
    "llama": ("LlamaForCausalLM", LLAMA | {"tie_word_embeddings": True}),
    "llama 3": (
        "LlamaForCausalLM",
        LLAMA | {"head_dim": 16, "rope_parameters": LLAMA_3 | {"original_max_position_embeddings": 32}},
    ),
    "llama with biases": (
        "LlamaForCausalLM",
        LLAMA | {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1},
    ),
    "mistral": ("MistralForCausalLM", LLAMA | WINDOW),
    "mixtral": ("MixtralForCausalLM", LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2": ("Qwen2ForCausalLM", LLAMA),
    "qwen2 moe": (
        "Qwen2MoeForCausalLM",
        LLAMA | QWEN_EXPERTS | {"shared_expert_intermediate_size": 20, "mlp_only_layers": [0]},
    ),
    "qwen3": (
        "Qwen3ForCausalLM",
        LLAMA | WINDOW | {"head_dim": 16, "use_sliding_window": True, "max_window_layers": 1, "rope_parameters": YARN},
    ),
    "qwen3 moe": ("Qwen3MoeForCausalLM", LLAMA | QWEN_EXPERTS | {"norm_topk_prob": True}),
    "gemma2": ("Gemma2ForCausalLM", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 6.0}),
    "gemma3": (
        "Gemma3ForCausalLM",
        GEMMA | {"num_hidden_layers": 3, "sliding_window_pattern": 2, "rope_parameters": GEMMA_3_ROPE},
    ),
    "phi3": (
        "Phi3ForCausalLM",
        LLAMA
        | WINDOW
        | {"hidden_size": 32, "original_max_position_embeddings": 10}
        | {"rope_parameters": LONGROPE | {"partial_rotary_factor": 0.5}},
    ),
    "smollm3": (
        "SmolLM3ForCausalLM",
        LLAMA | WINDOW | {"num_hidden_layers": 3, "no_rope_layer_interval": 2, "use_sliding_window": True},
    ),
    "ernie4_5": ("Ernie4_5ForCausalLM", LLAMA | {"head_dim": 8, "use_bias": True}),
    "deepseek v3": (
        "DeepseekV3ForCausalLM",
        DEEPSEEK | {"rope_parameters": YARN | {"mscale": 1.3, "mscale_all_dim": 0.707}},
    ),
    "deepseek v3 with direct queries": (
        "DeepseekV3ForCausalLM",
        DEEPSEEK
        | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True}
        | {"n_group": 1, "topk_group": 1, "norm_topk_prob": False},
    ),
    "gpt2": ("GPT2LMHeadModel", SIZES | {"n_positions": 256, "n_inner": 40}),
    "gpt2 untied": ("GPT2LMHeadModel", SIZES | {"n_positions": 256, "tie_word_embeddings": False}),
}
MIXTURES = ["mixtral", "qwen2 moe", "qwen3 moe"]
ROBERTA = BERT | {"type_vocab_size": 1, "pad_token_id": 0}
DISTILBERT = SIZES | {"hidden_dim": 40, "max_position_embeddings": 130, "pad_token_id": 0}
ENCODERS = {
    "bert": ("BertForPreTraining", BERT),
    "cross-encoder": ("BertForSequenceClassification", BERT | {"num_labels": 1}),
    "roberta": ("RobertaForMaskedLM", ROBERTA),
    "distilbert": ("DistilBertForMaskedLM", DISTILBERT),
}
LABELS = {"id2label": {0: "other", 1: "cards, lost", 2: "退款"}}
CLASSIFIERS = {
    "bert classifier": ("BertForSequenceClassification", BERT | LABELS),
    "xlm-roberta classifier": ("XLMRobertaForSequenceClassification", ROBERTA | LABELS),
    "distilbert classifier": ("DistilBertForSequenceClassification", DISTILBERT | LABELS),
}
TINY_MODELS = DECODERS | ENCODERS | CLASSIFIERS


@cache
def train_tokenizer(for_bert):
    lines = (EXAMPLE / "dialogues.txt").read_text().splitlines()
    if for_bert:
        tokenizer = tokenizers.BertWordPieceTokenizer()
        tokenizer.train_from_iterator(lines, vocab_size=400, show_progress=False)
        tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        named = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "cls", "mask", "pad")}
    else:
        tokenizer = tokenizers.ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(
            lines, 420, show_progress=False, special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
        )
        named = {"eos_token": "<|endoftext|>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(tokenizer.to_str()), **named
    )


def save_tiny(folder, name, template=CHATML, dtype="float32", changes=None, **saving):
    kind, settings = TINY_MODELS[name]
    torch.manual_seed(0)
    model_class = getattr(transformers, kind)
    settings = {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": None} | settings | (changes or {})
    model = model_class(model_class.config_class(**copy.deepcopy(settings)))
    with torch.no_grad():  # biases and norms start as zeros and ones, which would hide a mix-up
        routing_biases = [bias for key, bias in model.named_buffers() if key.endswith("e_score_correction_bias")]
        for weight in (*model.parameters(), *routing_biases):
            weight += 0.2 * torch.randn_like(weight) * (weight.ndim == 1)
    model.to(getattr(torch, dtype)).save_pretrained(folder, **saving)
    tokenizer = train_tokenizer(for_bert=name not in DECODERS)
    tokenizer.chat_template = template if name in DECODERS else None
    tokenizer.save_pretrained(folder)
    return folder


@cache
def fetched(name):
    try:
        return bool(open_checkpoint("init_params", name).shapes)
    except UserError as error:
        if "does not exist as a local folder" not in str(error):
            raise
        return False


def need(name):
    """Skip the test unless the hub, or its cache, has this model."""
    if not fetched(name):
        pytest.skip(f"the hub does not serve {name} here")
    return name


def load(name, kind="AutoModelForCausalLM", **settings):
    """With eager attention, because the default kernel leaves out Gemma 2's soft cap."""
    model_class = getattr(transformers, kind)
    return model_class.from_pretrained(str(name), dtype=torch.float32, attn_implementation="eager", **settings).eval()


def slow_except(names, *quick):
    """Parameters for a test, of which only the `quick` ones run without --all."""
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def as_messages(turns, system=None):
    messages = [
        {"role": "user" if (len(turns) - index) % 2 else "assistant", "content": turn}
        for index, turn in enumerate(turns)
    ]
    return [{"role": "system", "content": system}, *messages] if system else messages


def write_chats(path, chats):
    return write(path, "src\ttgt\n" + "".join(f"{' [SEP] '.join(turns)}\tIt is fine.\n" for turns in chats))


def assert_same_logits(name, rows, backends=("paddle", "onnx"), theirs=None):
    theirs = theirs or load(name)
    for backend in backends:
        job = plan("evaluate", init_params=name, eval_file=rows, backend=backend)
        ours = build_task(job)
        records = [example.record for example in job.data]
        sequences = Sequences.of(records)
        logits = ours.backend.logits(Pass(sequences, ours.model.layout(sequences), np.arange(sequences.ends[-1])))
        with torch.no_grad():
            expected = torch.cat([theirs(torch.tensor([record.token_ids])).logits[0] for record in records])
        np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=0)


def assert_same_classes(checkpoint, folder, theirs=None, atol=1e-4):
    """Our probabilities for each label, against transformers' with the folder's own tokenizer."""
    texts = ["I lost my card.", "Can I have my money back?"]
    rows = write(Path("texts.tsv"), "src\n" + "\n".join(texts) + "\n")
    run("infer", init_params=checkpoint, infer_file=rows, output_name="label,probabilities").ok()
    theirs = theirs or load(folder, "AutoModelForSequenceClassification")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for text, (label, probabilities) in zip(texts, output_rows("output"), strict=True):
        with torch.no_grad():
            logits = theirs(**tokenizer(text, return_tensors="pt")).logits[0]
        expected = dict(zip(theirs.config.id2label.values(), logits.softmax(-1).tolist(), strict=True))
        assert json.loads(probabilities) == pytest.approx(expected, abs=atol)
        assert label == max(expected, key=expected.get)


def our_replies(name, rows, length, **options):
    run(
        "infer",
        init_params=name,
        infer_file=rows,
        topk=1,
        min_dec_len=0,
        max_dec_len=length,
        output_name="candidates",
        **options,
    ).ok()
    return [json.loads(row[0])[0] for row in output_rows("output")]


def their_replies(name, chats, length, system=None, model=None, **options):
    model = model or load(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(str(name), padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = tokenizer.apply_chat_template(
        [as_messages(turns, system) for turns in chats], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    stops = np.atleast_1d(options.get("eos_token_id", model.generation_config.eos_token_id)).tolist()
    generated = model.generate(**prompts, do_sample=False, max_new_tokens=length, pad_token_id=stops[0], **options)
    replies = generated[:, prompts["input_ids"].shape[1] :].tolist()
    return [ids[: next((place + 1 for place, token in enumerate(ids) if token in stops), length)] for ids in replies]
