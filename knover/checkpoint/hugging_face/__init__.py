"""Hugging Face folders and the hub. A family of models is a translation of its config and of its weights' names."""
