"""One module for each value of `tokenizer`."""
