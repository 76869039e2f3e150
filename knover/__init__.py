"""A job runner for dialogue models. Its interface is confs and flags; the modules are internal."""

__version__ = "0.1.0"
