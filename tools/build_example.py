"""Rebuilds the example's data files and the shipped tokenizer from data/example/dialogues.txt.

Usage: python tools/build_example.py
"""

import io
import json
import string
import subprocess
from pathlib import Path

import sentencepiece

ROOT = Path(__file__).resolve().parents[1]
EXAMPLE = ROOT / "data" / "example"
TOKENIZER = ROOT / "package" / "dialog_en"
HELD_OUT = 10
PIECES = 1000
CHATS = 20
ROLES = ("user", "assistant")


def split_dialogues() -> dict[str, list[list[str]]]:
    dialogues = [block.splitlines() for block in (EXAMPLE / "dialogues.txt").read_text().strip().split("\n\n")]
    return {
        "train": dialogues[: -2 * HELD_OUT],
        "valid": dialogues[-2 * HELD_OUT : -HELD_OUT],
        "test": dialogues[-HELD_OUT:],
    }


def table(dialogues: list[list[str]]) -> str:
    """Every turn after the first is a row."""
    rows = [f"{' [SEP] '.join(turns[:index])}\t{turns[index]}" for turns in dialogues for index in range(1, len(turns))]
    return "".join(f"{row}\n" for row in ["src\ttgt", *rows])


def chats(dialogues: list[list[str]]) -> str:
    messages = (
        [{"role": ROLES[index % 2], "content": turn} for index, turn in enumerate(turns)] for turns in dialogues
    )
    return "".join(json.dumps({"messages": chat}) + "\n" for chat in messages)


def write_tokenizer(turns: list[str]) -> None:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*turns, " ".join(string.punctuation)]),
        model_writer=model,
        model_type="bpe",
        vocab_size=PIECES,
        character_coverage=1.0,
        minloglevel=2,
    )
    (TOKENIZER / "spm.model").write_bytes(model.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).id_to_piece(list(range(PIECES)))
    ids = {piece: index for index, piece in enumerate([*pieces, "[MASK]"])} | {"[UNK]": 0, "[CLS]": 1, "[SEP]": 2}
    (TOKENIZER / "vocab.txt").write_text("".join(f"{piece}\t{index}\n" for piece, index in ids.items()), "utf-8")
    (TOKENIZER / "specials.txt").write_text("[SEP]\n")


def main() -> None:
    splits = split_dialogues()
    for name, dialogues in splits.items():
        (EXAMPLE / f"{name}.tsv").write_text(table(dialogues))
        (EXAMPLE / f"{name}_filelist").write_text(f"./data/example/{name}.tsv\n")
    (EXAMPLE / "chats.jsonl").write_text(chats(splits["train"][:CHATS]))
    write_tokenizer([turn for turns in splits["train"] for turn in turns])
    for tool in ("pre_tokenized.sh", "pre_numericalize.sh"):
        subprocess.run([ROOT / "knover" / "tools" / tool], check=True)


if __name__ == "__main__":
    main()
