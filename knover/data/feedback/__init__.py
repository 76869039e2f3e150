"""The chat page's feedback_file: its lines, appending to it, and reading it as training data."""

VERSION_KEY = "feedback_version"
"""The first key of every line."""


def is_feedback(record: object) -> bool:
    return isinstance(record, dict) and record.get(VERSION_KEY) is not None
