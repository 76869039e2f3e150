"""From a reply's tokens to its text, thought and tool calls: whole, or as far as no later token can change them."""

import codecs
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import NamedTuple

from knover.common.errors import UserError
from knover.data.message import ToolCall
from knover.data.tokenizers.base import Tokenizer, without_chinese_spaces
from knover.decoding.hypothesis import Hypothesis
from knover.decoding.matching import overlap
from knover.decoding.ranking import Candidate
from knover.decoding.reply_format import ReplyFormat, Sections
from knover.decoding.token_logprobs import TokenLogprob

Ids = tuple[int, ...]

_PLAIN = ReplyFormat()


class Reply(NamedTuple):
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: tuple[TokenLogprob, ...] = ()


class ReplyText:
    def __init__(
        self,
        tokenizer: Tokenizer,
        is_cn: bool,
        stop: Sequence[str] = (),
        form: ReplyFormat = _PLAIN,
        markers: Collection[int] = (),
        ignore_eos: bool = False,
    ) -> None:
        """`stop` texts end the reply, and are not part of it. `markers` are the control tokens that `form` reads."""
        self.form = form
        self._tokenizer = tokenizer
        self._is_cn = is_cn and form.allows_text
        self._stop = stop
        self._markers = markers
        # An ending of several tokens is the start of the user's turn, which a raw prompt does not have.
        self._endings = [ending for ending in tokenizer.endings if len(ending) == 1 or not form.is_raw]
        if ignore_eos:
            self._endings = [ending for ending in self._endings if len(ending) == 1]
        # A tokenizer's own decoding tidies white space, and drops the markers.
        has_markers = form.is_parsed and tokenizer.record_style == "chat"
        self._is_verbatim = form.is_raw or form.is_continuation or form.is_constrained or has_markers

    def has_ended(self, ids: Ids) -> bool:
        if len(self._without_ending(ids)) < len(ids):
            return True
        if not self._stop:
            return False
        text = self._decoded(ids)
        return self._stop_index(text, self._sections(text, is_whole=True)) is not None

    def so_far(self, hypothesis: Hypothesis) -> Reply:
        """An unfinished reply, less an end that may be part of a marker, a stop text or a character."""
        return self._reply(hypothesis.token_ids, hypothesis.logprobs, is_whole=False)

    def candidate(self, hypothesis: Hypothesis, decode_score: float) -> Candidate:
        """Of a hypothesis that is done. Raises UserError if its grammar came to a dead end."""
        ids, guide = hypothesis.token_ids, hypothesis.guide
        if guide and guide.problem:
            raise UserError(
                f"The reply cannot be made to fit its schema ({guide.problem}). The schema may be too complex, or need "
                "a character that the model's vocabulary lacks."
            )
        reply = self._reply(ids, hypothesis.logprobs, is_whole=True)
        if not self.has_ended(ids) or (guide and guide.is_cut_short):
            finish_reason = "length"
        elif reply.tool_calls:
            finish_reason = "tool_calls"
        else:
            finish_reason = "stop"
        return Candidate(
            reply.text,
            ids,
            decode_score,
            decode_score,
            reasoning=reply.reasoning,
            tool_calls=reply.tool_calls,
            logprobs=reply.logprobs,
            finish_reason=finish_reason,
        )

    def _reply(self, ids: Ids, logprobs: tuple[TokenLogprob, ...], is_whole: bool) -> Reply:
        if is_whole:
            ids = self._without_ending(ids)
        else:
            ids = ids[: len(ids) - max(overlap(ids, ending) for ending in self._endings)]
        text = self._decoded(ids)
        if not is_whole:
            text = text.rstrip("\ufffd")
        sections = self._answer(text, is_whole)
        answer = self._trimmed(text[sections.start : sections.end], follows_thought=sections.start > 0)
        if logprobs and not self.form.is_raw:  # OpenAI's completions list every token, and its chat those of the text
            logprobs = logprobs[self._tokens_of_answer(ids, is_whole)]
        return Reply(answer, sections.reasoning, sections.tool_calls, logprobs)

    def _answer(self, text: str, is_whole: bool) -> Sections:
        """The sections, with the answer ending before a stop text, or before what may become one."""
        sections = self._sections(text, is_whole)
        if (stop := self._stop_index(text, sections)) is not None:
            return sections._replace(end=stop, tool_calls=())
        if is_whole:
            return sections
        held_back = max((overlap(text[sections.start : sections.end], stop) for stop in self._stop), default=0)
        return sections._replace(end=sections.end - held_back)

    def _sections(self, text: str, is_whole: bool) -> Sections:
        return self.form.sections(text, is_whole) if self.form.is_parsed else Sections("", 0, len(text))

    def _stop_index(self, text: str, sections: Sections) -> int | None:
        """Stop texts count in the answer alone, and not in white space before it that is dropped anyway."""
        start = sections.start
        if not self.form.is_raw and not self.form.is_continuation:
            start = len(text) - len(text[start:].lstrip())
        places = [text.find(stop, start, sections.end) for stop in self._stop]
        return min((place for place in places if place >= 0), default=None)

    def _trimmed(self, answer: str, follows_thought: bool) -> str:
        if self.form.is_raw:
            return answer
        if follows_thought or not self.form.is_continuation:
            return answer.strip() if self._is_verbatim or follows_thought else answer.rstrip()
        spaces = len(answer) - len(answer.lstrip(" "))
        return answer[min(spaces, self.form.given_spaces) :].rstrip()

    def _tokens_of_answer(self, ids: Ids, is_whole: bool) -> slice:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        pieces = [decoder.decode(self._bytes_of(token_id)) for token_id in ids]
        text, ends = "".join(pieces), list(accumulate(map(len, pieces)))
        sections = self._answer(text, is_whole)
        first = bisect_right(ends, sections.start) if sections.start else 0
        if sections.end <= sections.start:
            return slice(0)
        if not is_whole:
            return slice(first, bisect_left(ends, sections.end) + (sections.end in ends))
        return slice(first, len(ids) if sections.end == len(text) else bisect_left(ends, sections.end) + 1)

    def _without_ending(self, ids: Ids) -> Ids:
        for ending in self._endings:
            if ids[-len(ending) :] == ending:
                return ids[: -len(ending)]
        return ids

    def _decoded(self, ids: Ids) -> str:
        if self._is_verbatim:
            text = b"".join(map(self._bytes_of, ids)).decode(errors="replace")
        else:
            text = self._tokenizer.decode(ids)
        return without_chinese_spaces(text) if self._is_cn else text

    def _bytes_of(self, token_id: int) -> bytes:
        if token_id in self._tokenizer.control_ids and token_id not in self._markers:
            return b""
        return self._tokenizer.bytes_of(token_id)
