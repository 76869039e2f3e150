"""Entry points that prepare data."""
