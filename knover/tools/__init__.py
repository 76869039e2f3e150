"""Entry points that prepare data and convert checkpoints."""
