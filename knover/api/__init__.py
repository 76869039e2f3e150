"""The Python API. docs/python.md has examples."""

from knover.api.chatbot import Chatbot, Prediction, logger
from knover.api.entry_points import load, run

__all__ = ["Chatbot", "Prediction", "load", "logger", "run"]
