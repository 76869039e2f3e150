"""Chatting in a terminal, or through pipes."""
