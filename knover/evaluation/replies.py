"""A file of replies that was written earlier, by us or by another system."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from knover.common.errors import UserError, counted
from knover.common.reading import TextFile
from knover.data.words import words
from knover.evaluation.rows import Row
from knover.evaluation.text_metrics import MAX_WORDS


def read_replies(rows: Sequence[Row], count: int, path: Path, fields: Sequence[str]) -> None:
    """Give each row the line of its data_id. `count` includes the rows that were skipped."""
    if not {"response", "candidates"} & set(fields):
        raise UserError("output_name has neither response nor candidates. List the fields of replies_file.")
    lines = [line for _, line in TextFile(path)]  # always UTF-8, as inference writes it
    while len(lines) > count and not lines[-1].strip():
        lines.pop()
    if len(lines) != count:
        raise UserError(
            f"replies_file: {path} has {counted(len(lines), 'line')}, but eval_file has {counted(count, 'row')}. "
            "It needs one line for each row and no header; an empty line is an empty reply."
        )
    for row in rows:
        place, cells = f"{path}, line {row.data_id + 1}", lines[row.data_id].split("\t")
        while len(cells) > len(fields) and not cells[-1].strip():
            cells.pop()
        if len(cells) != len(fields):
            raise UserError(
                f"{place}: expected {len(fields)} ({', '.join(fields)}) but found {counted(len(cells), 'field')}. "
                "Set output_name to what it was when the file was written."
            )
        named = dict(zip(fields, cells, strict=True))
        if named.get("data_id", str(row.data_id)).strip() != str(row.data_id):
            raise UserError(f"{place}: expected data_id {row.data_id}. Put the lines in the order of eval_file.")
        if "candidates" in named:
            row.take_candidates(_candidates(named["candidates"], place))
        elif named["response"].startswith('[{"response": '):
            raise UserError(f"{place}: this is a list of candidates. Set output_name=candidates.")
        else:
            row.response = named["response"].strip()
        for what, text in (("reply", row.response or ""), *(("reference", text) for text in row.references)):
            if len(text) > MAX_WORDS and len(words(text)) > MAX_WORDS:
                raise UserError(f"{place}: the {what} has more than the limit of {MAX_WORDS:,} words. Shorten it.")


def _candidates(cell: str, place: str) -> list[dict[str, Any]]:
    try:
        found = json.loads(cell)
        if found and all(isinstance(item["response"], str) and item["decode_score"] <= 0 for item in found):
            return list(found)
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise UserError(f"{place}: expected the candidates that inference writes. Check output_name.")
