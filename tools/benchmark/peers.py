"""The peers' side of the speed benchmark. GPT-2's layers have the shapes of ours."""

import json
import os
from pathlib import Path
from typing import Any

from knover.runtime.device import usable_cores
from tools.benchmark import workloads as w


def prepare(work: str, files: w.Files) -> None:
    if work not in ("sample", "beam", "greedy") or _converted(work, files).exists():
        return
    from ctranslate2.converters import TransformersConverter

    if work != "greedy":
        from tokenizers import Tokenizer, models
        from transformers import PreTrainedTokenizerFast

        _gpt2(w.LARGE).save_pretrained(_original(work, files))
        words = models.WordLevel({str(number): number for number in range(w.LARGE["vocab_size"])}, "0")
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer(words), unk_token="0", bos_token="1", eos_token="2"
        )
        tokenizer.save_pretrained(_original(work, files))
    TransformersConverter(_original(work, files)).convert(str(_converted(work, files)), quantization="float32")


def start_ctranslate2(work: str, variant: str, files: w.Files) -> w.Round:
    precision, _, library = variant.partition(" ")
    if library == "mkl":  # not its default on AMD, but faster there for many rows
        os.environ.update(CT2_USE_MKL="1", CT2_PACKED_GEMM="1", CT2_USE_EXPERIMENTAL_PACKED_GEMM="1")
    import ctranslate2

    folder = _converted(work, files)
    generator = ctranslate2.Generator(str(folder), compute_type=precision, intra_threads=usable_cores())
    vocabulary = json.loads((folder / "vocabulary.json").read_text())
    length = w.GREEDY_TOKENS if work == "greedy" else w.REPLY_TOKENS
    options = {
        "sample": {"sampling_topk": w.TOP_K, "num_hypotheses": w.CANDIDATES},
        "beam": {"beam_size": w.BEAMS, "num_hypotheses": w.BEAMS},
        "greedy": {"num_hypotheses": 1},
    }[work]

    def reply(seed: int) -> None:
        prompt = [vocabulary[token] for token in w.random_ids(seed, w.CONTEXT_TOKENS)]
        (result,) = generator.generate_batch(
            [prompt], min_length=length, max_length=length, include_prompt_in_result=False, **options
        )
        assert [len(ids) for ids in result.sequences_ids] == [length] * options["num_hypotheses"]

    return reply


def start_transformers(work: str, _variant: str, files: w.Files) -> w.Round:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(usable_cores())
    if work == "train":
        return _trainer(_gpt2(w.SMALL), files.batches(work))
    if work == "lora":
        return lora_trainer(files.batches(work), recompute=False)
    model = AutoModelForCausalLM.from_pretrained(_original(work, files), dtype=torch.float32)
    length = w.GREEDY_TOKENS if work == "greedy" else w.REPLY_TOKENS
    options = {
        "sample": {"do_sample": True, "top_k": w.TOP_K, "num_return_sequences": w.CANDIDATES},
        "beam": {"num_beams": w.BEAMS, "num_return_sequences": w.BEAMS},
        "greedy": {"do_sample": False, "num_return_sequences": 1},
    }[work]

    def reply(seed: int) -> None:
        prompt = torch.tensor([w.random_ids(seed, w.CONTEXT_TOKENS)])
        with torch.inference_mode():
            ids = model.generate(prompt, min_new_tokens=length, max_new_tokens=length, pad_token_id=0, **options)
        assert ids.shape == (options["num_return_sequences"], w.CONTEXT_TOKENS + length)

    return reply


def lora_trainer(batches_path: Path, recompute: bool) -> w.Round:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(usable_cores())
    model = AutoModelForCausalLM.from_pretrained(w.CHAT_MODEL, dtype=torch.float32)
    if recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    adapted = get_peft_model(model, LoraConfig(r=w.LORA_RANK, lora_alpha=16, target_modules="all-linear"))
    return _trainer(adapted, batches_path)


def _trainer(model: Any, batches_path: Path) -> w.Round:
    import torch
    from torch.nn.utils.rnn import pad_sequence

    batches = json.loads(batches_path.read_text())
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-4, fused=True)
    model.train()

    def train(_seed: int) -> None:
        for batch in batches:
            rows = [torch.tensor(row) for row in batch]
            ids = pad_sequence([row[:, 0] for row in rows], batch_first=True)
            labels = pad_sequence([row[:, 1] for row in rows], batch_first=True, padding_value=-100)
            mask = pad_sequence([torch.ones(len(row)) for row in rows], batch_first=True)
            model(ids, attention_mask=mask, labels=labels, shift_labels=labels, use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()

    return train


def _gpt2(shape: dict[str, Any]) -> Any:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=shape["vocab_size"],
        n_positions=shape["max_position_embeddings"],
        n_embd=shape["hidden_size"],
        n_layer=shape["num_hidden_layers"],
        n_head=shape["num_attention_heads"],
        activation_function="gelu",
        bos_token_id=1,
        eos_token_id=2,
    )
    return GPT2LMHeadModel(config)


def _original(work: str, files: w.Files) -> str:
    return w.CHAT_MODEL if work == "greedy" else str(files.folder / "gpt2")


def _converted(work: str, files: w.Files) -> Path:
    return files.folder / ("ctranslate2_chat" if work == "greedy" else "ctranslate2_large")
