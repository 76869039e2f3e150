"""What stands in for a model on ONNX Runtime agrees with the model."""

import dataclasses
import itertools
import pkgutil

import numpy as np
import paddle
import pytest

from knover.common.registry import MODELS
from knover.config.embedding_options import EmbeddingOptions
from knover.config.model_config import ModelConfig
from knover.config.options import SPECS
from knover.data.batch import Sequences
from knover.data.record import Record
from knover.models.pooling import pool
from knover.models.sentence_encoder import SentenceEncoder
from knover.runtime.tensors import tensor
from tests.support import TINY

CONFIG = ModelConfig(**TINY | {"num_hidden_layers": 1, "emb_size": 8, "emb_mapping_in": True})
ON_ONNX = [name for name, spec in MODELS.items() if spec.onnx_work]


def variants(options_class):
    """The default options, and each with one switch or choice changed."""
    if options_class is None:
        return [None]
    default = options_class()
    found = [default]
    for name, value in vars(default).items():
        others = [not value] if isinstance(value, bool) else SPECS[name].choices or []
        found += [dataclasses.replace(default, **{name: other}) for other in others if other != value]
    return found


@pytest.mark.parametrize("name", ON_ONNX)
def test_an_outline_knows_its_models_weights(name):
    spec = MODELS[name]
    outline, model = pkgutil.resolve_name(spec.outline), MODELS.load(name)
    assert issubclass(model, outline)
    for heads in variants(spec.options):
        with paddle.LazyGuard():
            declared = model(CONFIG, heads, 0)
        assert outline(CONFIG, heads, 0).weight_shapes() == declared.weight_shapes(), heads


@pytest.mark.parametrize("pooling", ["cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens", "weightedmean,cls"])
def test_pooling_in_numpy_is_that_of_training(pooling):
    sequences = Sequences.of(
        [Record([5] * size, [0] * size, list(range(size)), None, first) for size, first in ((4, 0), (1, 0), (7, 2))]
    )
    hidden = np.random.default_rng(0).normal(size=(12, 16)).astype(np.float32)
    with paddle.LazyGuard():
        model = SentenceEncoder(CONFIG, None, None)
    for normalizes, size in itertools.product((False, True), (0, 5)):
        model.heads = EmbeddingOptions(pooling=pooling, normalize_embeddings=normalizes, embedding_size=size)
        expected = model.pool(tensor(hidden), sequences).numpy()
        np.testing.assert_allclose(pool(hidden, sequences, model.heads), expected, atol=1e-6)
