"""What a model is asked to do. Each task is a folder with its options, examples, loss, predictions and metrics."""
