"""Axolotl's fine-tuning files."""
