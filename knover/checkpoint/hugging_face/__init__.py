"""Folders in the layout of transformers and peft, read and written, and the hub that they come from."""
