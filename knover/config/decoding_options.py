"""Options that turn a context into a reply."""

from dataclasses import dataclass
from typing import Any, ClassVar

from knover.config.schema import EVALUATE, INFER, REPLY_JOBS, SELF_CHAT, option


@dataclass(frozen=True)
class InferenceOptions:
    """Inference"""

    JOBS = INFER
    WHEN: ClassVar[dict[str, Any]] = {"task": "DialogGeneration"}

    do_generation: bool = option(True, "false scores each row's tgt instead of writing a reply.")
    tgt_as_prefix: bool = option(False, "Make each reply continue the row's tgt.", when={"do_generation": True})


@dataclass(frozen=True)
class DecodingOptions:
    """Decoding"""

    JOBS = REPLY_JOBS | EVALUATE
    WHEN: ClassVar[dict[str, Any]] = {"task": "DialogGeneration", "do_generation": True}

    decoding_strategy: str = option(
        "topk_sampling",
        "How tokens are chosen.",
        choices=("topk_sampling", "topp_sampling", "topk_topp_sampling", "beam_search"),
    )
    topk: int = option(
        10,
        "Tokens to sample from; 1 is greedy.",
        when={"decoding_strategy": ("topk_sampling", "topk_topp_sampling")},
        at_least=1,
    )
    topp: float = option(
        0.9,
        "Probability mass to sample from; with topk, a share of theirs.",
        when={"decoding_strategy": ("topp_sampling", "topk_topp_sampling")},
        above=0,
        at_most=1,
    )
    beam_size: int = option(10, "Beam width.", when={"decoding_strategy": "beam_search"}, at_least=1)
    temperature: float = option(1.0, "Divides the logits.", above=0)
    num_samples: int = option(
        1,
        "Candidates for each context, and for each of Plato's latent values.",
        when={"decoding_strategy": ("topk_sampling", "topp_sampling", "topk_topp_sampling")},
        at_least=1,
    )
    min_dec_len: int = option(1, "Steps during which EOS is barred.", at_least=0)
    max_dec_len: int = option(64, "Most tokens in a reply, EOS included. A chat model's default is 256.", at_least=1)
    min_total_len: int = option(
        0, "EOS is also barred until the input and the reply have this many tokens.", at_least=0
    )
    max_total_len: int = option(0, "A reply also stops when they have this many. 0: no limit.", at_least=0)
    ignore_unk: bool = option(True, "Bar the unknown token.")
    length_average: bool = option(True, "decode_score is the mean log-probability, not the sum.")
    length_penalty: float = option(
        0.0, "The sum is divided by ((5 + length) / 6) to this power.", when={"length_average": False}
    )
    ngram_blocking: int = option(
        0, "Bar n-grams of this size that a context turn or the reply already has. 0: off.", at_least=0
    )
    repetition_penalty: float = option(
        1.0,
        "Divides the positive logits, and multiplies the negative ones, of tokens in the input or the reply.",
        above=0,
    )
    generate_seed: int = option(11, "Seeds sampling. Each example has its own stream.")
    mem_efficient: bool = option(False, "Decode one context at a time: the same replies in less memory.")


@dataclass(frozen=True)
class RankingOptions:
    """Ranking"""

    JOBS = REPLY_JOBS | EVALUATE
    WHEN: ClassVar[dict[str, Any]] = DecodingOptions.WHEN

    ranking_score: str = option(
        "decode_score",
        "The score that picks the reply. consensus_score is a candidate's mean F1 with the others.",
        choices=("decode_score", "nsp_score", "consensus_score"),
    )
    nsp_init_params: str = option(
        "",
        "The reranker: any NSPModel checkpoint. It decides only with ranking_score=nsp_score.",
        aliases=("nsp_inference_model_path",),
        is_input_path=True,
    )
    nsp_config_path: str = option(
        "",
        "Architecture JSON for a reranker in Knover's format. Unset: the generator's.",
        when={"nsp_init_params": True},
        is_input_path=True,
    )
    repetition_ngram: int = option(3, "A candidate that repeats an n-gram of this size loses 1000.", at_least=1)
    filter_cross_repetition: bool = option(True, "So does one that shares such an n-gram with a context turn.")
    is_cn: bool = option(False, "Count characters, not words, and drop spaces next to Chinese characters.")


@dataclass(frozen=True)
class SelfChatOptions:
    """Self-chat"""

    JOBS = SELF_CHAT

    num_episode: int = option(10, "Episodes that open with Hi!", when={"in_file": ""}, at_least=1)
    num_turn: int = option(10, "Exchanges in an episode, of two replies each.", at_least=1)
    partner_init_params: str = option("", "Another model, for the side that opens.", is_input_path=True)
    out_format: str = option(
        "",
        "Knover's list of lists, or JSON Lines that train directly. Unset: messages for a .jsonl out_file, else json.",
        choices=("json", "messages"),
    )
