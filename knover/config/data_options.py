"""Options that turn files into batches."""

from dataclasses import dataclass

from knover.common.registry import DATA_FORMATS, TOKENIZERS
from knover.config.jobs import DATA_JOBS, FILE_JOBS, LIVE_JOBS, RECORD_JOBS, SCORED_JOBS, TOKENIZER_JOBS, TRAIN
from knover.config.schema import option

_KNOVERS = {"tokenizer": "SentencePieceTokenizer"}
_PRETRAINED = {"tokenizer": "HuggingFaceTokenizer"}
_ADDS_TOKENS = {"jobs": TRAIN, "when": _PRETRAINED}


@dataclass(frozen=True)
class TokenizerOptions:
    """The tokenizer"""

    JOBS = TOKENIZER_JOBS

    tokenizer: str = option(
        "SentencePieceTokenizer",
        "The kind of tokenizer. JiebaTokenizer cuts Chinese into words before SentencePiece.",
        choices=TOKENIZERS,
        is_recorded=True,
    )
    vocab_path: str = option("", "Lines of token[TAB id], or a tokenizer.json.", required=True, is_input_path=True)
    spm_model_file: str = option("", "The SentencePiece model.", when=_KNOVERS, required=True, is_input_path=True)
    specials_path: str = option("", "Tokens that are never split, one on each line.", when=_KNOVERS, is_input_path=True)
    added_tokens: str = option(
        "",
        "Tokens to add to a pretrained model, separated by spaces or as a JSON list. They are trained, also with LoRA.",
        **_ADDS_TOKENS,
    )
    eot_tokens: str = option(
        "", "Tokens that end a turn besides eos_token, listed as in added_tokens. New ones are added.", **_ADDS_TOKENS
    )
    bos_token: str = option("", "Replace the tokenizer's bos_token. A new token is added.", **_ADDS_TOKENS)
    eos_token: str = option("", "Replace the tokenizer's eos_token. A new token is added.", **_ADDS_TOKENS)
    unk_token: str = option("", "Replace the tokenizer's unk_token. A new token is added.", **_ADDS_TOKENS)
    pad_token: str = option(
        "", "Replace the tokenizer's pad_token, which only exported models use. A new token is added.", **_ADDS_TOKENS
    )
    do_lower_case: bool = option(False, "Lower-case the input.", when=_KNOVERS, is_recorded=True)
    do_normalization: bool = option(
        True, "Apply NFKD, drop accents and control characters, straighten quotes.", when=_KNOVERS, is_recorded=True
    )
    chat_template: str = option(
        "",
        "A Jinja file, its text, or one of alpaca, chatml, chatml_tools, gemma, llama3, mistral, phi3, plain and "
        "zephyr. own,NAME uses NAME only if the model has no template. Unset: the model's own, or else plain.",
        when=_PRETRAINED,
        is_input_path=True,
    )
    chat_template_kwargs: str = option(
        "", 'Variables for the chat template, as JSON, such as {"enable_thinking": false}.', when=_PRETRAINED
    )
    template_date: str = option(
        "",
        "The date that a chat template prints, as YYYY-MM-DD. Unset: the day on which the run first started.",
        when=_PRETRAINED,
        is_recorded=True,
    )


@dataclass(frozen=True)
class RecordOptions:
    """Records"""

    JOBS = RECORD_JOBS

    max_src_len: int = option(
        128,
        "Context budget, plus any unused knowledge budget. The oldest turns go first.",
        at_least=3,
        is_recorded=True,
    )
    max_tgt_len: int = option(128, "Reply budget, BOS and EOS included.", at_least=2, is_recorded=True)
    max_knowledge_len: int = option(
        0, "Knowledge budget. Set it to 0 yourself to leave out a knowledge column.", at_least=0, is_recorded=True
    )
    max_seq_len: int = option(256, "Where it is set, it must cover the three budgets.", at_least=1)
    truncate_first_turn: bool = option(
        False, "Shorten the first turn rather than drop it.", when=_KNOVERS, is_recorded=True
    )
    knowledge_position: str = option(
        "post_src",
        "Knowledge after or before the context.",
        choices=("post_src", "pre_src"),
        when=_KNOVERS,
        is_recorded=True,
    )
    knowledge_style: str = option(
        "original", "Order of the knowledge items.", choices=("original", "reversed"), is_recorded=True
    )
    knowledge_truncate: str = option(
        "right", "The end of the knowledge to cut.", choices=("left", "right"), is_recorded=True
    )
    position_style: str = option(
        "continuous",
        "relative: the reply counts from 0, and what precedes it counts down to max_tgt_len.",
        choices=("continuous", "relative"),
        when=_KNOVERS,
        is_recorded=True,
    )
    use_role: bool = option(False, "Add speaker embeddings.", is_recorded=True, is_in_json=True)
    system_prompt: str = option(
        "",
        "A chat model's system turn. Knowledge or a persona is added to it. Unset: the template's own.",
        when={"tokenizer": "HuggingFaceTokenizer", "task": "DialogGeneration"},
        is_recorded=True,
    )
    persona: str = option(
        "", "Knowledge that stays for every turn of a chat, as items joined by [SEP].", jobs=LIVE_JOBS
    )

    @property
    def total_budget(self) -> int:
        return self.max_src_len + self.max_knowledge_len + self.max_tgt_len


@dataclass(frozen=True)
class BatchOptions:
    """Reading and batching"""

    JOBS = FILE_JOBS

    data_format: str = option(
        "raw", "What the files hold. raw tells the text formats apart by itself.", jobs=DATA_JOBS, choices=DATA_FORMATS
    )
    file_format: str = option(
        "file",
        "What a data path names: one file, a list of files, or a pattern.",
        jobs=DATA_JOBS,
        choices=("file", "filelist", "glob"),
    )
    encoding: str = option(
        "",
        "The encoding of data files, file lists and openers, such as gbk or cp1252. Unset: UTF-8.",
        jobs=DATA_JOBS,
    )
    field_names: str = option(
        "",
        "Which of your columns or keys is which, as in src=text,label=category. A name left empty is not read.",
        jobs=DATA_JOBS,
    )
    role_names: str = option(
        "", "Which of your speakers has which role, as in user=guest,assistant=host.", jobs=DATA_JOBS
    )
    reply_turns: str = option(
        "auto",
        "Which of a conversation's turns are replies. auto: the assistant's, or all where speakers have no roles.",
        jobs=DATA_JOBS,
        choices=("auto", "assistant", "all"),
    )
    skip_bad_rows: bool = option(False, "Skip and count bad rows, instead of stopping at the first.", jobs=DATA_JOBS)
    max_eval_rows: int = option(
        0,
        "Score only this many rows of each validation or evaluation set, the same in every run. 0: all.",
        jobs=SCORED_JOBS,
        at_least=0,
    )
    in_tokens: bool = option(
        False, "batch_size counts padded tokens, not examples.", conf_defaults={"train": True, "evaluate": True}
    )
    batch_size: int = option(
        16,
        "Examples, tokens or self-chat episodes in a batch.",
        at_least=1,
        conf_defaults={"train": 8192, "evaluate": 8192, "infer": 1, "self_chat": 2},
    )
    sort_pool_size: int = option(
        65536, "Sort by length within pools of this size, then shuffle the batches. 0: off.", jobs=TRAIN, at_least=0
    )
    shuffle_pool_size: int = option(
        0, "Shuffle within pools of this size, where they are not sorted. 0: off.", jobs=TRAIN, at_least=0
    )
    group_by_length: bool | None = option(
        None,
        "true: sort by length. false: shuffle the pool and do not sort it. Unset: as the pool sizes say.",
        jobs=TRAIN,
    )
    drop_remainder: bool = option(
        False, "Leave out a batch that has fewer than batch_size examples.", jobs=TRAIN, when={"in_tokens": False}
    )
    sample_packing: bool = option(
        False,
        "Pack short dialogues into one sequence, unseen by each other. batch_size then counts sequences as long as "
        "the three budgets, or with in_tokens real tokens.",
        jobs=SCORED_JOBS,
    )
    neg_pool_size: int = option(
        65536, "Negative replies come from pools of this many rows.", jobs=SCORED_JOBS, at_least=2
    )
