"""Options that turn a context into a reply."""

from dataclasses import dataclass
from typing import Any, ClassVar

from knover.config.jobs import EVALUATE, REPLY_JOBS
from knover.config.schema import option
from knover.config.score_weights import SCORES, parse_weights


@dataclass(frozen=True)
class DecodingOptions:
    """Decoding"""

    JOBS = REPLY_JOBS | EVALUATE
    WHEN: ClassVar[dict[str, Any]] = {"task": "DialogGeneration", "do_generation": True}
    WHEN_EVALUATING: ClassVar[dict[str, Any]] = {"generation_metrics": True}

    decoding_strategy: str = option(
        "topk_sampling",
        "How tokens are chosen.",
        choices=("topk_sampling", "topp_sampling", "topk_topp_sampling", "beam_search"),
    )
    topk: int = option(
        10,
        "Sample from this many of the likeliest tokens. 1 is greedy decoding.",
        when={"decoding_strategy": ("topk_sampling", "topk_topp_sampling")},
        at_least=1,
    )
    topp: float = option(
        0.9,
        "Sample from the likeliest tokens that together have this probability. With topk, it applies after topk.",
        when={"decoding_strategy": ("topp_sampling", "topk_topp_sampling")},
        above=0,
        at_most=1,
    )
    beam_size: int = option(10, "Beam width.", when={"decoding_strategy": "beam_search"}, at_least=1)
    temperature: float = option(
        1.0, "Divides the logits: below 1 the replies are safer, and above 1 more varied. 0 is greedy.", at_least=0
    )
    min_p: float = option(
        0.0,
        "Never sample a token whose probability is below this share of the likeliest one's. 0: off.",
        when={"decoding_strategy": ("topk_sampling", "topp_sampling", "topk_topp_sampling")},
        at_least=0,
        at_most=1,
    )
    num_samples: int = option(
        1,
        "Candidates for each context, and for each of Plato's latent values.",
        when={"decoding_strategy": ("topk_sampling", "topp_sampling", "topk_topp_sampling")},
        at_least=1,
    )
    latent_id: int | None = option(
        None,
        "Answer with this one of Plato's latent values, counted from 0. Unset: with each.",
        when={"model": "Plato"},
        at_least=0,
    )
    min_dec_len: int = option(
        1, "The fewest tokens in a reply: until then, the end token cannot be chosen.", at_least=0
    )
    max_dec_len: int = option(64, "Most tokens in a reply, EOS included. A chat model's default is 256.", at_least=1)
    min_total_len: int = option(
        0, "A reply cannot end until it and the input together have this many tokens.", at_least=0
    )
    max_total_len: int = option(
        0, "A reply stops when it and the input together have this many tokens. 0: no limit.", at_least=0
    )
    ignore_unk: bool = option(True, "Never write the unknown token.")
    length_average: bool = option(True, "decode_score is the mean log-probability, not the sum.")
    length_penalty: float = option(
        0.0,
        "The summed log-probability is divided by ((5 + length) / 6) to this power.",
        when={"length_average": False},
    )
    ngram_blocking: int = option(
        0, "Never repeat an n-gram of this size from a context turn or from the reply. 0: off.", at_least=0
    )
    repetition_penalty: float = option(
        1.0,
        "Divides the positive logits, and multiplies the negative ones, of tokens in the input or the reply.",
        above=0,
    )
    frequency_penalty: float = option(
        0.0, "Taken off a token's logit for each time that the reply already has it.", at_least=-2, at_most=2
    )
    presence_penalty: float = option(
        0.0, "Taken off a token's logit once, if the reply already has it.", at_least=-2, at_most=2
    )
    logit_bias: str = option(
        "",
        'Numbers from -100 to 100 to add to logits, by token id. JSON such as {"50": -100}, or a JSON file.',
        is_input_path=True,
    )
    ignore_eos: bool = option(False, "Never choose the end token, so that a reply runs to its length limit.")
    stop: str = option("", "A text that ends the reply and is not part of it, or a JSON list of such texts.")
    response_format: str = option(
        "text",
        "text; json_object for any JSON object; or a JSON schema that the reply must fit, or a file that holds one.",
        is_input_path=True,
    )
    tools: str = option(
        "", "Functions that the reply may call: a JSON list in OpenAI's form, or a JSON file.", is_input_path=True
    )
    tool_choice: str = option(
        "",
        "auto, none, required, or the name of the tool to call. Unset: auto for the option tools, while the tools "
        "in a data file only go into the prompt.",
    )
    parallel_tool_calls: bool = option(True, "A reply may have several calls, if the chat template has a form for it.")
    parse_reply: bool = option(
        False,
        "Take a <think> block and tool calls out of the reply's text, into its reasoning and tool_calls. "
        "OpenAI's chat route and Python's respond do so unless this is set to false.",
    )
    logprobs: bool = option(False, "Give each candidate the model's log-probability of each of its tokens.")
    top_logprobs: int = option(
        0, "Also list this many of the likeliest tokens at each place.", when={"logprobs": True}, at_least=0, at_most=20
    )
    generate_seed: int = option(
        11,
        "Seeds sampling. Each example has its own stream. Unless it is set, OpenAI's routes draw a new seed each time.",
    )
    prompt_lookup: bool = option(
        True,
        "Guess tokens from the input and the reply so far, and check several in one pass: the same replies, sooner "
        "where they quote.",
        when={"decoding_strategy": ("topk_sampling", "topp_sampling", "topk_topp_sampling")},
    )
    mem_efficient: bool = option(
        False, "Decode one context at a time: the same replies in less memory.", is_in_json=True
    )
    max_cache_tokens: int = option(
        0,
        "Contexts are decoded together up to about this many tokens in the key-value cache. It changes no reply. "
        "0: what fits in an eighth of the device's memory, and on a CPU at most 12288.",
        when={"mem_efficient": False},
        at_least=0,
    )


@dataclass(frozen=True)
class RankingOptions:
    """Ranking"""

    JOBS = REPLY_JOBS | EVALUATE
    WHEN: ClassVar[dict[str, Any]] = DecodingOptions.WHEN
    WHEN_EVALUATING: ClassVar[dict[str, Any]] = DecodingOptions.WHEN_EVALUATING

    ranking_score: str = option(
        "decode_score",
        "The score that picks the reply, or a weighted sum such as 'nsp_score + 0.3*decode_score'. consensus_score is "
        "a candidate's mean F1 with the others, ranking_score is Diamante's own, and length counts its tokens.",
        choices=SCORES,
        check_other=parse_weights,
    )
    nsp_init_params: str = option(
        "",
        "The reranker: any NSPModel checkpoint. It decides only if ranking_score has nsp_score.",
        aliases=("nsp_inference_model_path",),
        is_input_path=True,
    )
    nsp_config_path: str = option(
        "",
        "Architecture JSON for a reranker in Knover's format. Unset: the generator's.",
        when={"nsp_init_params": True},
        is_input_path=True,
    )
    repetition_ngram: int = option(
        3, "A candidate that repeats an n-gram of this size has 1000 taken off its score.", at_least=1
    )
    filter_cross_repetition: bool = option(
        True,
        "Also take 1000 off a candidate that shares such an n-gram with a context turn. The default is false for "
        "chat models and with knowledge, where a good answer often repeats the question's words.",
    )
    is_cn: bool = option(False, "Count characters, not words, and drop spaces next to Chinese characters.")

    @property
    def score_weights(self) -> dict[str, float]:
        return parse_weights(self.ranking_score)


def why_no_such_latent(latent_id: int, num_latents: int) -> str | None:
    if not num_latents:
        return "latent_id is for Plato, and this model has no latent values. Leave it out."
    if latent_id >= num_latents:
        return (
            f"latent_id is {latent_id}, but the model's latent values are 0 to {num_latents - 1}. Choose one of them."
        )
    return None
