"""YAML files, ours and other trainers', as settings."""
