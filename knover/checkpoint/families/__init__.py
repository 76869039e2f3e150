"""The model families of the Hugging Face hub. Each is a mapping, in both directions, of its config and its weights."""
