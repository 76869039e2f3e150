"""The options with which compare and report ask a language model which replies are better."""

from dataclasses import dataclass

from knover.config.schema import option

_WITH_A_URL = {"judge_url": True}


@dataclass(frozen=True)
class JudgeOptions:
    """A language model as the judge"""

    judge_url: str = option(
        "", "The base URL of an OpenAI-compatible server, such as http://127.0.0.1:8088/v1. The rows are sent to it."
    )
    judge_model: str = option("", "The model to ask. Unset: the server's only one.", when=_WITH_A_URL)
    judge_api_key: str = option("", "The server's key, if it needs one.", when=_WITH_A_URL, is_secret=True)
    judge_criteria: str = option(
        "The better reply fits the conversation, agrees with the knowledge, and is specific and natural.",
        "What the judge is told to look for.",
        when=_WITH_A_URL,
    )
    judge_rows: int = option(200, "Judge a sample of this many rows. 0: all.", when=_WITH_A_URL, at_least=0)
    judge_concurrency: int = option(4, "Requests at a time.", when=_WITH_A_URL, at_least=1, at_most=256)
    judge_retries: int = option(4, "How often a failed request is sent again.", when=_WITH_A_URL, at_least=0)
    judge_timeout: float = option(120.0, "Seconds to wait for an answer.", when=_WITH_A_URL, above=0)
