"""MindSpore Transformers' configuration files."""
