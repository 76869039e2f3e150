"""What a plugin builds on: the registries, and the classes to derive from. Importing this loads Paddle."""

# ruff: noqa: E402

from knover.runtime import device

device.start()

from knover.common.registry import MODELS, TASKS, TOKENIZERS
from knover.data.tokenizers.sentence_piece import SentencePieceTokenizer
from knover.models.base import Term
from knover.models.nsp_model import NSPModel
from knover.models.plato import Plato
from knover.models.unified_transformer import UnifiedTransformer
from knover.tasks.classification.model import Classifier
from knover.tasks.classification.task import Classification
from knover.tasks.generation.task import DialogGeneration
from knover.tasks.next_sentence.task import NextSentencePrediction

__all__ = [
    "MODELS",
    "TASKS",
    "TOKENIZERS",
    "Classification",
    "Classifier",
    "DialogGeneration",
    "NSPModel",
    "NextSentencePrediction",
    "Plato",
    "SentencePieceTokenizer",
    "Term",
    "UnifiedTransformer",
]
