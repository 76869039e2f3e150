"""Diamante (Lu and others, 2022): a generator that also learns to rank replies, and ranks its own candidates."""
