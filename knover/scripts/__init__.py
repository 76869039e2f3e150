"""Entry points: `python -m knover.scripts.train` and its siblings."""
