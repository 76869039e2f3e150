"""Reading and writing weights: our own checkpoints, Knover's, those of transformers and peft, and GGUF."""
