"""Answering from documents: reading them, indexing them, and searching them for a conversation."""
