"""A reply's format as a grammar, in the Lark syntax of llguidance."""

import json
import re
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from knover.data.message import END_OF_THOUGHT, START_OF_THOUGHT
from knover.data.templates.tool_calls import ArgumentTags
from knover.decoding.controls import ControlError, Schema, Tool
from knover.decoding.reply_format import ReplyFormat
from knover.decoding.tagged_arguments import listed_arguments, with_definitions

LIMITS = LLParserLimits(verbose_errors=False)

# One line with at most one space at a time. Given free white space, a small model may never stop writing it.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_LENIENT = {"lenient": True, "coerce_one_of": True}
_COMBINING_KEYWORDS = ("allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties")
# The lexer takes the longest match and never goes back. Alternatives that start alike need the same lexemes.
_LEXEME = re.compile(r'"[^"]*"|[,:] |.', re.DOTALL)
_ANYTHING = "/(?s:.*)/"


def grammar_of(form: ReplyFormat) -> tuple[str, list[str]]:
    """The grammar, and a note for each schema that is only partly enforced. Raises ControlError."""
    notes: list[str] = []
    rules = {"SPACE": r"/[ \n]{1,2}/", "thought[lazy]": f"{_ANYTHING} {_string(END_OF_THOUGHT)}"}
    if form.schema:
        rules["json"] = _json_rule(form.schema, "response_format", "the schema", notes)
    for index, tool in enumerate(form.tool_use.tools):
        if form.call_format.tags:
            rules |= _tagged_rules(f"arguments_{index}", tool, form.call_format.tags, notes)
        else:
            rules[f"arguments_{index}"] = _json_rule(tool.parameters, "tools", f"the schema of {tool.name[:60]}", notes)
    if form.tool_use.tools:
        rules |= _call_rules(form)
    rules |= _rules_with_text(form) if form.allows_text else _rules_without_text(form)
    return "\n".join(f"{name}: {body}" for name, body in rules.items()), notes


def _rules_without_text(form: ReplyFormat) -> dict[str, str]:
    answers = []
    if form.tool_use.tools:
        answers.append("calls")
    if not form.tool_use.is_required:
        answers.append("json")
    thought = ""
    if form.starts_in_thought:
        thought = "thought SPACE?"
    elif form.may_think:
        thought = f"({_lexemes(START_OF_THOUGHT)} thought SPACE?)?"
    space = "" if form.starts_in_thought else "SPACE?"
    return {"start": f"{space} {thought} ({' | '.join(answers)})"}


def _rules_with_text(form: ReplyFormat) -> dict[str, str]:
    """Free text, until the model writes the trigger. Inside a thought, the trigger is only text."""
    trigger, opens_thought = _string(form.call_format.trigger), rf"/\s*/ {_string(START_OF_THOUGHT)} {_ANYTHING}"
    rules = {"OPENS_THOUGHT": opens_thought, "own_thought[lazy]": f"OPENS_THOUGHT {_string(END_OF_THOUGHT)}"}
    if form.call_format.marker:
        rules["TEXT"] = _ANYTHING
        rules["lead[lazy]"] = f"TEXT {trigger}"
        rules["first_lead[lazy]"] = f"FIRST_TEXT {trigger}"
    else:
        rules["TRIGGERED"] = rf"/\s*/ {trigger} {_ANYTHING}"
        rules["TEXT"] = f"{_ANYTHING} & ~TRIGGERED"
        rules["lead[lazy]"] = rules["first_lead[lazy]"] = rf"/\s*/ {trigger}"
    rules["FIRST_TEXT"] = "TEXT & ~OPENS_THOUGHT"
    rules["answer"] = "TEXT | lead calls"
    if form.starts_in_thought:
        rules["start"] = "thought answer"
    elif form.is_continuation:
        rules["start"] = "answer"
    else:
        rules["start"] = "own_thought answer | FIRST_TEXT | first_lead calls"
    return rules


def _call_rules(form: ReplyFormat) -> dict[str, str]:
    """The rule `calls`. After free text it lacks the trigger, which the text has ended with."""
    call_format = form.call_format

    def call_after(text: str) -> str:
        alternatives = [
            f"{_lexemes(text + tool.name + call_format.middle)} arguments_{index}"
            for index, tool in enumerate(form.tool_use.tools)
        ]
        return " | ".join(alternatives)

    opening = call_format.opening.removeprefix(call_format.trigger) if form.allows_text else call_format.opening
    # Some templates end the last call with a line break too. That must not commit the model to another call.
    closing = f'{_lexemes(call_format.closing)} "\\n"?'
    rules = {"first_call": call_after(opening), "calls": f"first_call {closing}"}
    if form.tool_use.allows_several and call_format.separator is not None:
        rules["next_call"] = call_after(call_format.separator)
        rules["calls"] = f"first_call next_call* {closing}"
    return rules


def _tagged_rules(name: str, tool: Tool, tags: ArgumentTags, notes: list[str]) -> dict[str, str]:
    """The rule `name`: the tool's arguments in their order, each between tags."""
    rules, parts = {}, []
    for index, argument in enumerate(listed_arguments(tool) or ()):
        value, ending = f"{name}_{index}", _lexemes(tags.after_value)
        if not argument.is_bare_text:
            schema = Schema(with_definitions(argument, tool), tool.parameters.is_strict)
            rules[value] = _json_rule(schema, "tools", f"the schema of {tool.name[:60]}", notes)
        elif "enum" in argument.schema:
            rules[value] = " | ".join(_string(choice + tags.after_value) for choice in argument.schema["enum"])
            ending = ""
        else:
            rules[f"{value}[lazy]"] = f"{_ANYTHING} {_string(tags.after_value)}"
            ending = ""
        part = f"{_lexemes(tags.before_name + argument.name + tags.before_value)} {value} {ending}"
        parts.append(part if argument.is_required else f"({part})?")
    return rules | {name: " ".join(parts) or '""'}


def _json_rule(schema: Schema, option: str, subject: str, notes: list[str]) -> str:
    try:
        definition = _without_unlisted_keys(schema.definition)
    except RecursionError:
        raise ControlError(option, f"{subject} is nested too deeply.") from None
    exact = "%json " + json.dumps({**definition, "x-guidance": _JSON_STYLE})
    problem = _problem_of(exact)
    if not problem:
        return exact
    lenient = "%json " + json.dumps({**definition, "x-guidance": _JSON_STYLE | _LENIENT})
    if schema.is_strict or _problem_of(lenient):
        raise ControlError(option, f"{subject} cannot be enforced: {problem}.")
    notes.append(f"A part of {subject} is not enforced: {problem}.")
    return lenient


def _problem_of(rule: str) -> str:
    message = LLMatcher.validate_grammar(f"start: {rule}", limits=LIMITS)
    message = re.split(r"\n +\d+ \| ", message)[0]  # what follows quotes the grammar
    message = re.sub(r"^at \d+\(\d+\): (failed to \w+ JSON( schema)?: )?|\. Enable '.*", "", message)
    return " ".join(message.split())[:300]


def _without_unlisted_keys(schema: Any) -> Any:
    """Where an object lists its properties and says nothing of others, allow no others. Models would invent them."""
    if not isinstance(schema, dict) or any(keyword in schema for keyword in _COMBINING_KEYWORDS):
        return schema
    schema = dict(schema)
    if "items" in schema:
        schema["items"] = _without_unlisted_keys(schema["items"])
    properties, required = schema.get("properties"), schema.get("required", [])
    if isinstance(properties, dict) and isinstance(required, list):
        schema["properties"] = {name: _without_unlisted_keys(item) for name, item in properties.items()}
        if all(isinstance(name, str) and name in properties for name in required):
            schema.setdefault("additionalProperties", False)
    return schema


def _lexemes(text: str) -> str:
    return " ".join(map(_string, _LEXEME.findall(text)))


def _string(text: str) -> str:
    return json.dumps(text.encode(errors="replace").decode(), ensure_ascii=False)
