"""The reply engine: turns in, scored candidates out."""
