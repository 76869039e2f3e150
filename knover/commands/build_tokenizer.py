"""A SentencePiece tokenizer that keeps every character, and an architecture JSON that fits it."""

import io
import json
import logging
import shlex
from dataclasses import dataclass
from pathlib import Path

import sentencepiece

from knover.commands.corpus import read_corpus
from knover.common.errors import UserError, counted
from knover.common.seeds import derive_seed
from knover.common.writing import new_folder
from knover.config.jobs import DATA_JOBS
from knover.config.schema import option
from knover.data.increments import increment_of
from knover.data.tokenizers.sentence_piece import VERBATIM_MARK
from knover.planning.job_spec import JobSpec
from knover.planning.option_checks import check_text_data
from knover.planning.plan import ToolPlan

logger = logging.getLogger(__name__)

_MOST_TEXTS = 1_000_000
_LONGEST_TEXT = 1000
_ARCHITECTURE = {
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "type_vocab_size": 3,
    "role_type_size": 8,
    "latent_type_size": 20,
    "hidden_act": "gelu",
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.0,
    "initializer_range": 0.02,
    "pre_encoder_cmd": "d",
    "preprocess_cmd": "n",
    "postprocess_cmd": "da",
}


@dataclass(frozen=True)
class BuildTokenizerOptions:
    """Building a tokenizer"""

    vocab_size: int = option(8000, "The most tokens. A small corpus gives fewer.", at_least=300)


def run(plan: ToolPlan) -> None:
    texts = _sample(plan)
    model = _train(texts, plan.options.of(BuildTokenizerOptions).vocab_size)
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    # [MASK] takes the mark's id, so that the model can never write the mark.
    pieces = [
        "[MASK]" if piece == VERBATIM_MARK else piece for piece in processor.id_to_piece(list(range(len(processor))))
    ]
    target = Path(plan.options.run.save_path)
    with new_folder(target) as folder:
        folder.mkdir()
        (folder / "spm.model").write_bytes(model)
        (folder / "vocab.txt").write_text("".join(f"{piece}\t{index}\n" for index, piece in enumerate(pieces)), "utf-8")
        (folder / "model.json").write_text(json.dumps({"vocab_size": len(pieces), **_ARCHITECTURE}, indent=2) + "\n")
    files = {"vocab_path": "vocab.txt", "spm_model_file": "spm.model", "config_path": "model.json"}
    conf = "".join(f"\n{option}={shlex.quote(str(target / name))}" for option, name in files.items())
    logger.info(f"Built {len(pieces):,} tokens from {counted(len(texts), 'distinct turn')}. For your conf:{conf}")


def _sample(plan: ToolPlan) -> list[str]:
    """The distinct turns, with long ones in parts. A large corpus gives a seeded sample of them."""
    seed = plan.options.run.random_seed
    texts: set[str] = set()
    before = None
    for _, row in read_corpus(plan):
        turns = increment_of(row, before).added
        if not before or before.system != row.system or before.knowledge != row.knowledge:
            turns += [item.content for item in row.background()]
        before = row
        for turn in turns:
            text = " ".join(turn.split())
            texts.update(text[start : start + _LONGEST_TEXT] for start in range(0, len(text), _LONGEST_TEXT))
        if len(texts) > 2 * _MOST_TEXTS:
            texts = set(sorted(texts, key=lambda text: derive_seed(seed, text))[:_MOST_TEXTS])
    if not texts:
        raise UserError(f"{plan.options.files.input_file} has no text to learn from.")
    return sorted(texts, key=lambda text: derive_seed(seed, text))[:_MOST_TEXTS]


def _train(texts: list[str], vocab_size: int) -> bytes:
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            normalization_rule_name="identity",
            byte_fallback=True,
            control_symbols=[VERBATIM_MARK],
            minloglevel=2,
        )
    except RuntimeError as error:
        if "required_chars" not in str(error):
            raise
        needed = len(set("".join(texts))) + 260
        raise UserError(
            f"vocab_size={vocab_size} is too small for this text's characters. Set it above {needed}."
        ) from None
    return model.getvalue()


SPEC = JobSpec(
    name="build_tokenizer",
    summary="Build a tokenizer and a matching model JSON (in save_path) from your own data (input_file).",
    run=run,
    kinds=DATA_JOBS,
    options=(BuildTokenizerOptions,),
    also_takes=("input_file", "save_path", "random_seed"),
    check=check_text_data,
    data_option="input_file",
    reading={"use_role": True, "allows_open_end": True, "needs_labels": False},
    writes_new_folder=True,
)
