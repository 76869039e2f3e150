"""Knover's tokenizer after Chinese word segmentation, which PaddleNLP's Chinese models expect."""

import warnings
from functools import cache
from typing import Any

from knover.common.extras import import_extra
from knover.config.data_options import TokenizerOptions
from knover.data.tokenizers.sentence_piece import SentencePieceTokenizer

# Some of these models start their input with one, to choose chit-chat, knowledge or recommendation.
_TASK_TOKENS = frozenset({"[CHAT]", "[KNOW]", "[RECO]"})


@cache
def _segmenter() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # importing jieba warns of its use of pkg_resources
        segmenter = import_extra("jieba", "data", "Chinese word segmentation").Tokenizer()
    # Its own start-up would print to the terminal, and trust a cache file in the shared temporary folder.
    segmenter.FREQ, segmenter.total = segmenter.gen_pfdict(segmenter.get_dict_file())
    segmenter.initialized = True
    return segmenter


class JiebaTokenizer(SentencePieceTokenizer):
    def __init__(self, options: TokenizerOptions) -> None:
        super().__init__(options)
        self._segmenter = _segmenter()
        self.option_defaults = {**self.option_defaults, "is_cn": True}

    def pieces(self, text: str) -> list[str]:
        words: list[str] = []
        for part in self._special_pattern.split(text) if self._special_pattern else [text]:
            words += [part] if part in self._specials else self._segmenter.cut(part)
        return super().pieces(" ".join(words))

    def _read_specials(self) -> frozenset[str]:
        return super()._read_specials() | _TASK_TOKENS.intersection(self.vocabulary)
