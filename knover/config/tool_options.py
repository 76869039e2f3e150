"""Options of the tools that prepare a corpus, a tokenizer or a checkpoint."""

from dataclasses import dataclass

from knover.config.schema import BUILD_TOKENIZER, CONVERT, EXPAND, SPLIT, option

WRITTEN_FORMATS = ("tsv", "csv", "messages", "sharegpt", "alpaca", "parlai", "convai2", "dailydialog")
TABLE_NAMES = {
    "word_embedding": "token",
    "pos_embedding": "position",
    "sent_embedding": "type",
    "role_embedding": "role",
}


@dataclass(frozen=True)
class ToolOptions:
    """Tools"""

    vocab_size: int = option(8000, "The most tokens. A small corpus gives fewer.", jobs=BUILD_TOKENIZER, at_least=300)
    output_format: str = option(
        "",
        "The format to write. Unset: by the output's suffix when converting, the input's when splitting.",
        jobs=CONVERT | SPLIT,
        choices=WRITTEN_FORMATS,
    )
    valid_share: float = option(0.05, "The share of the rows for validation.", jobs=SPLIT, at_least=0, below=1)
    test_share: float = option(0.05, "The share of the rows for testing.", jobs=SPLIT, at_least=0, below=1)
    embedding_name: str = option(
        "pos_embedding",
        "The table to resize; token, position, type and role work too.",
        jobs=EXPAND,
        choices=tuple(TABLE_NAMES),
        words={short: name for name, short in TABLE_NAMES.items()},
    )
    embedding_new_size: int = option(0, "Its new number of rows.", jobs=EXPAND, required=True, at_least=2)
    initializer_range: float = option(
        0.02, "Deviation of the new rows.", jobs=EXPAND, when={"replace_weight": False}, above=0
    )
    replace_weight: bool = option(False, "Give the new rows the deviation of the old ones instead.", jobs=EXPAND)
