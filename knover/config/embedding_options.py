"""Options that say how a sentence encoder turns a text into a vector."""

from dataclasses import dataclass
from typing import Any, ClassVar

from knover.common.errors import excerpt
from knover.config.jobs import MODEL_JOBS
from knover.config.schema import option

POOLING_MODES = ("mean", "cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


def check_pooling(text: str) -> None:
    for mode in text.split(","):
        if mode not in POOLING_MODES:
            raise ValueError(f"expected some of {', '.join(POOLING_MODES)}, joined by commas, found {excerpt(mode)}.")


@dataclass(frozen=True)
class EmbeddingOptions:
    """SentenceEncoder"""

    JOBS = MODEL_JOBS
    WHEN: ClassVar[dict[str, Any]] = {"model": "SentenceEncoder"}

    pooling: str = option(
        "mean",
        "How the tokens' states become one vector. Several modes, joined by commas, are concatenated. "
        "A sentence-transformers folder sets this option and the next eight.",
        choices=POOLING_MODES,
        check_other=check_pooling,
        is_recorded=True,
    )
    normalize_embeddings: bool = option(True, "Scale each vector to length 1.", is_recorded=True)
    embedding_size: int = option(0, "Keep only a vector's first values. 0: all.", at_least=0, is_recorded=True)
    max_text_len: int = option(
        0, "The tokens of a text that are read. 0: as many as the model has positions.", at_least=0, is_recorded=True
    )
    query_prompt: str = option("", "Text that goes in front of a query, such as 'query: '.", is_recorded=True)
    passage_prompt: str = option("", "Text that goes in front of a passage.", is_recorded=True)
    text_prompt: str = option("", "Text that goes in front of any other text that is embedded.", is_recorded=True)
    pool_prompt: bool = option(True, "Include the prompt's tokens in the pooling.", is_recorded=True)
    lower_case_texts: bool = option(False, "Lower-case each text before it is tokenized.", is_recorded=True)
