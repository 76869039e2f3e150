"""From what is known about each row to metrics, comparisons and reports. Nothing here needs a model."""
