"""Options of the chat page."""

from dataclasses import dataclass
from pathlib import Path

from knover.common.errors import Findings
from knover.common.writing import check_output_path
from knover.config.options import Options
from knover.config.schema import option


@dataclass(frozen=True)
class PageOptions:
    """The chat page"""

    feedback_file: str = option(
        "",
        "The JSON Lines file that the page's ratings, better replies and votes are appended to, and whose votes "
        "compare counts. Unset: the server stores nothing.",
    )
    partner_name: str = option(
        "Partner", "What the page calls the second model, once a vote is in.", when={"partner_init_params": True}
    )


def check_page(options: Options, findings: Findings) -> None:
    name = options.of(PageOptions).feedback_file
    if not name:
        if options["partner_init_params"]:
            findings.problems.append(
                "partner_init_params is for blind comparisons, whose votes need a file. Set feedback_file."
            )
        return
    from knover.data.feedback.log import can_take_feedback  # other jobs need not import pydantic

    path = Path(name)
    check_output_path("feedback_file", path, findings)  # not by is_output_path, since compare only reads the file
    try:
        if path.suffix == ".gz" or (path.exists() and not path.is_file()):
            findings.problems.append(f"feedback_file: {path} must be a plain file. Name one such as feedback.jsonl.")
        elif not can_take_feedback(path):
            findings.problems.append(
                f"feedback_file: {path} holds something other than feedback in UTF-8, one entry on each line. "
                "Name a new file."
            )
    except OSError as error:
        findings.problems.append(f"feedback_file: {path} cannot be read: {error.strerror}. Choose another path.")
