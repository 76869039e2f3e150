"""What a model is asked to do: batches in, sums and counts or predictions out."""
