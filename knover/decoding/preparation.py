"""From a request to the model's input and the format of its reply, and from those to a search. No model runs here."""

import copy
import dataclasses
import json
import logging
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple, cast

from knover.common.errors import UserError, excerpt
from knover.config.decoding_options import DecodingOptions
from knover.config.model_config import ModelConfig
from knover.data.builders.base import LAST_TURN_CUT, REPLY_CUT, RecordBuilder, explain_cut
from knover.data.conversation import REASONING
from knover.data.dataset import Example
from knover.data.dialogue import Dialogue, NoRoomError, RowError
from knover.data.live import live_example, raw_example
from knover.data.message import END_OF_THOUGHT, START_OF_THOUGHT, TOOL, USER, Message
from knover.data.record import Record
from knover.decoding import controls
from knover.decoding.constraints import Constraints, barred_ids
from knover.decoding.controls import ControlError, ToolUse
from knover.decoding.draft import Request
from knover.decoding.grammar import grammar_of
from knover.decoding.guide import Guide, Vocabulary
from knover.decoding.reply_format import ReplyFormat
from knover.decoding.reply_text import ReplyText
from knover.decoding.search import BeamSearch, ReplyRules, Sampling, Search, Strategy
from knover.decoding.tool_prompts import ToolPrompts

if TYPE_CHECKING:
    from knover.data.tokenizers.hugging_face import HuggingFaceTokenizer

logger = logging.getLogger(__name__)

_CACHED_TEMPLATES = 8


class Prepared(NamedTuple):
    example: Example
    cuts: list[str]
    """What was cut from the input to fit the length limits."""
    text: ReplyText
    guide: Guide | None
    """Only where the reply is constrained."""
    notes: list[str]


class Preparer:
    def __init__(self, builder: RecordBuilder, config: ModelConfig, is_cn: bool) -> None:
        self._builder = builder
        self._config = config
        self._is_cn = is_cn
        self._tokenizer = builder.tokenizer
        self._is_chat_model = builder.tokenizer.record_style == "chat"
        self._tool_prompts = ToolPrompts(builder)
        self._barred = cache(partial(barred_ids, self._tokenizer, config.vocab_size))
        self._builder_with = lru_cache(_CACHED_TEMPLATES)(self._make_builder_with)
        self._logged_notes: set[str] = set()

    def live(self, request: Request) -> Prepared:
        """Raises RowError."""
        options, notes = request.decoding, list[str]()
        self._check_biased_ids(options)
        form = ReplyFormat(is_parsed=options.parse_reply, schema=controls.response_schema(options))
        written = ""
        if request.raw_prompt is not None:
            example, cuts = raw_example(self._builder, self._config, request.raw_prompt, request.data_id)
            form = dataclasses.replace(form, is_raw=self._is_chat_model, is_parsed=False)
            if LAST_TURN_CUT in cuts:
                raise self._last_turn_too_long(example)
        else:
            example, cuts, form = self._of_dialogue(self._builder, request, form, notes)
            written = example.dialogue.reply.content if example.dialogue and example.dialogue.reply else ""
        if 0 < options.max_total_len <= len(example.record):
            raise NoRoomError(
                f"the input takes {len(example.record)} tokens, and max_total_len={options.max_total_len} leaves none "
                "for a reply. Raise max_total_len, or lower max_src_len."
            )
        guide = self._guide(form, written, notes)
        return Prepared(example, cuts, self._text(form, request.stop, options), guide, notes)

    def row(self, example: Example, options: DecodingOptions) -> Prepared:
        """For a row of a file, whose record is built already. Its own tools count only if tool_choice is set."""
        notes: list[str] = []
        try:
            self._check_biased_ids(options)
            form = ReplyFormat(is_parsed=options.parse_reply, schema=controls.response_schema(options))
            written = self._tokenizer.decode(example.record.reply_ids) if form.schema else ""
            if options.tools or options.tool_choice:
                if example.dialogue is None:
                    raise ControlError("tools", "numerical data has no text to add them to. Unset it.")
                request = Request(dataclasses.replace(example.dialogue, reply=None), options, data_id=example.data_id)
                builder = copy.copy(self._builder)  # the row's dialogue has the persona already
                builder.options = dataclasses.replace(builder.options, persona="")
                rebuilt, cuts, form = self._of_dialogue(builder, request, form, notes)
                if rebuilt.record != example.record.with_reply([]):  # otherwise the reader has counted these cuts
                    notes += map(explain_cut, cuts)
                example = dataclasses.replace(example, record=rebuilt.record.with_reply(example.record.reply_ids))
            if form.is_parsed or form.is_constrained:
                form = self._with_thought(form, example.record)
            # Planning has warned of the schemas in the options, and has not seen a row's own.
            guide = self._guide(form, written, notes if options.tool_choice and not options.tools else [])
        except ControlError as error:
            raise UserError(str(error)) from None
        except RowError as error:
            raise UserError(f"The model cannot take row {example.data_id + 1}: {error}") from None
        for note in notes:
            if note not in self._logged_notes:
                self._logged_notes.add(note)
                logger.warning(f"Row {example.data_id + 1}, with its tools: {note} This is not reported again.")
        return Prepared(example, [], self._text(form, (), options), guide, notes)

    def search(self, prompts: Sequence[Prepared], seeds: Sequence[int], options: DecodingOptions) -> Search:
        strategy: Strategy
        if options.decoding_strategy == "beam_search":
            strategy = BeamSearch(len(prompts), options)
        else:
            strategy = Sampling(seeds, options)
        records = [prompt.example.record for prompt in prompts]
        constraints = Constraints(records, self._barred(options.ignore_unk), self._tokenizer, options)
        # Beams compete at each length, so none can run ahead of the others.
        guesses = options.prompt_lookup and options.decoding_strategy != "beam_search"
        rules = []
        for prompt, record in zip(prompts, records, strict=True):
            max_length, lookup_ids = self._max_reply_length(record, options), record.token_ids if guesses else ()
            rules.append(ReplyRules(max_length, prompt.text.has_ended, prompt.guide, lookup_ids))
        return Search(strategy, constraints, rules, self._tokenizer, options)

    def _of_dialogue(
        self, builder: RecordBuilder, request: Request, form: ReplyFormat, notes: list[str]
    ) -> tuple[Example, list[str], ReplyFormat]:
        dialogue = request.dialogue
        if request.template_variables:
            builder, unused = self._builder_with(request.template_variables)
            notes += [f"The model's chat template does not use {excerpt(name)}." for name in unused]
        dialogue = dataclasses.replace(dialogue, tools=controls.tool_definitions(request.decoding) or dialogue.tools)
        use = controls.tool_use(dialogue.tools, request.decoding)
        if use.tools and not use.is_required and not self._is_chat_model:
            notes.append("This model cannot choose to call a tool. It calls one only if tool_choice says that it must.")
            use = ToolUse()
        if use.tools:
            form = dataclasses.replace(form, tool_use=use, call_format=self._tool_prompts.call_format(use))

        example, cuts = self._example(builder, dialogue, use, request.data_id, notes)
        if request.needs_whole_turn and LAST_TURN_CUT in cuts:
            raise self._last_turn_too_long(example)
        if dialogue.reply:
            example, form = self._as_continuation(example, dialogue.reply, cuts, form)
        if form.is_parsed or form.is_constrained:
            form = self._with_thought(form, example.record)
        return example, cuts, form

    def _example(
        self, builder: RecordBuilder, dialogue: Dialogue, use: ToolUse, data_id: int, notes: list[str]
    ) -> tuple[Example, list[str]]:
        if not dialogue.tools and not any(message.tool_calls or message.role == TOOL for message in dialogue.context):
            return live_example(builder, self._config, dialogue, data_id)
        try:
            return live_example(builder, self._config, self._tool_prompts.placed(dialogue, use), data_id)
        except NoRoomError:
            if not use.is_required or self._tool_prompts.template_defines(use):
                raise
        # The grammar still gives a call that fits.
        notes.append("The tools' descriptions do not fit max_src_len, so the model does not see them.")
        return live_example(builder, self._config, self._tool_prompts.as_text(dialogue), data_id)

    def _as_continuation(
        self, example: Example, start: Message, cuts: list[str], form: ReplyFormat
    ) -> tuple[Example, ReplyFormat]:
        """Leave the reply open. Line breaks at its end are kept, but a space belongs to the model's next token."""
        tokenizer, text = self._tokenizer, start.content
        if REPLY_CUT in cuts:
            size = len(tokenizer.encode(text.encode(errors="replace").decode()))
            raise NoRoomError(
                f"the assistant's message to continue has {size:,} tokens, and a reply may have "
                f"{self._builder.options.max_tgt_len:,} with its markers (max_tgt_len). Shorten it."
            )
        ids = list(tokenizer.without_ending(tuple(example.record.reply_ids)))
        line_breaks = text[len(text.rstrip()) :].rstrip(" ")
        if line_breaks and self._is_chat_model:
            ids += tokenizer.encode("." + line_breaks)[len(tokenizer.encode(".")) :] or tokenizer.encode(line_breaks)
        record = example.record.with_reply(ids)
        if record.pos_ids[-1] >= self._config.max_position_embeddings:
            raise NoRoomError(f"it has {len(record):,} tokens, and the model {self._config.max_position_embeddings:,}.")
        form = dataclasses.replace(
            form, is_continuation=bool(text.strip()), given_spaces=len(text) - len(text.rstrip(" "))
        )
        return dataclasses.replace(example, record=record), form

    def _with_thought(self, form: ReplyFormat, record: Record) -> ReplyFormat:
        """Whether a thought is open, or may be opened, depends on what the prompt has after the last message."""
        form = dataclasses.replace(form, is_parsed=form.is_parsed or form.schema is not None)
        if not self._is_chat_model:
            return form
        last_message_end = max((span.stop for span in record.turn_spans or ()), default=record.reply_start)
        _, closed, after = self._tokenizer.spell(record.token_ids[last_message_end:]).rpartition(END_OF_THOUGHT)
        may_think = REASONING in self._builder.abilities and not closed and not record.reply_ids
        return dataclasses.replace(form, starts_in_thought=START_OF_THOUGHT in after, may_think=may_think)

    def _guide(self, form: ReplyFormat, written: str, notes: list[str]) -> Guide | None:
        """`written` is the start of the reply, if the caller gave one."""
        if not form.is_constrained:
            return None
        grammar, not_enforced = grammar_of(form)
        notes += not_enforced
        guide = Guide.of(self._vocabulary, form, grammar)
        if guide.problem:
            raise ControlError(
                "tools" if form.tool_use.tools else "response_format", f"cannot enforce this: {guide.problem}."
            )
        if not written or form.allows_text or form.tool_use.is_required or form.starts_in_thought:
            return guide
        continued = guide.after_text(written.rpartition(END_OF_THOUGHT)[2].lstrip())
        if continued is None:
            raise ControlError(
                "response_format",
                "the message to continue is not the start of JSON that fits the schema, on one line. Leave it out.",
            )
        return continued

    def _text(self, form: ReplyFormat, stop: Sequence[str], options: DecodingOptions) -> ReplyText:
        markers: Sequence[int] = ()
        if form.is_constrained:
            markers = self._all_markers
        elif form.is_parsed:
            markers = self._thought_markers
        stop = stop or controls.stop_option(options)
        return ReplyText(self._tokenizer, self._is_cn, stop, form, markers, options.ignore_eos)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer, self._config.vocab_size, self._all_markers)

    @cached_property
    def _thought_markers(self) -> list[int]:
        return self._control_tokens_in(START_OF_THOUGHT + END_OF_THOUGHT)

    @cached_property
    def _all_markers(self) -> list[int]:
        return self._thought_markers + self._control_tokens_in(self._tool_prompts.fixed_text)

    def _control_tokens_in(self, text: str) -> list[int]:
        tokens = self._tokenizer.tokens
        return sorted(token_id for token_id in self._tokenizer.control_ids if tokens[token_id] in text)

    def _make_builder_with(self, template_variables: str) -> tuple[RecordBuilder, list[str]]:
        """A builder whose template has these variables, and the names that the template does not use."""
        variables = json.loads(template_variables)
        if not self._is_chat_model:
            return self._builder, list(variables)
        tokenizer = cast("HuggingFaceTokenizer", self._tokenizer)
        if reserved := sorted(variables.keys() & tokenizer.template.reserved_names):
            raise ControlError("chat_template_kwargs", f"{reserved[0]} is set from the conversation. Leave it out.")
        used = {name: value for name, value in variables.items() if tokenizer.template.uses(name)}
        unused = [name for name in variables if name not in used]
        if not used:
            return self._builder, unused
        return type(self._builder)(tokenizer.with_template_variables(used), self._builder.options), unused

    def _check_biased_ids(self, options: DecodingOptions) -> None:
        for token_id in controls.logit_biases(options):
            if token_id not in self._tokenizer.tokens or token_id >= self._config.vocab_size:
                raise ControlError(
                    "logit_bias", f"the model has no token {token_id}. Its ids are below {self._tokenizer.size:,}."
                )

    def _last_turn_too_long(self, example: Example) -> NoRoomError:
        assert example.dialogue
        context, options = example.dialogue.context, self._builder.options
        start = max((index for index, message in enumerate(context) if message.role == USER), default=0)
        size = sum(len(self._tokenizer.encode(message.content)) for message in context[start:])
        what = "the last message has" if start == len(context) - 1 else "the last question and what follows it have"
        budget = "max_src_len and max_knowledge_len" if options.max_knowledge_len else "max_src_len"
        return NoRoomError(
            f"{what} {size:,} tokens, and the model's context has {options.max_src_len + options.max_knowledge_len:,} "
            f"({budget}) for that, any system text and the markers. Shorten it, or raise max_src_len."
        )

    def _max_reply_length(self, record: Record, options: DecodingOptions) -> int:
        limit = min(options.max_dec_len, self._config.max_position_embeddings - record.pos_ids[-1])
        if options.max_total_len:
            return min(limit, options.max_total_len - len(record))
        return limit
