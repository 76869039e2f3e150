"""A job runner for dialogue models. What is named here, and in knover.extend, is public; the rest is internal."""

import importlib

TYPE_CHECKING = False  # importing typing would take longer than all the rest
if TYPE_CHECKING:
    from knover.api import Chatbot, Prediction, load, run
    from knover.common.errors import UserError
    from knover.decoding.ranking import Candidate

__version__ = "0.1.0"
__all__ = ["Candidate", "Chatbot", "Prediction", "UserError", "load", "run"]

_MODULES = {"Candidate": "decoding.ranking", "UserError": "common.errors"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'knover' has no attribute {name!r}")
        return getattr(importlib.import_module(f"knover.{_MODULES.get(name, 'api')}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
