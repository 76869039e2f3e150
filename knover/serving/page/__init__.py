"""The chat page: its files, its routes, and the feedback that it collects."""
