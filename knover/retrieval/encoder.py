"""Embedding texts with a sentence encoder, on either back end."""

import dataclasses
import hashlib
import logging
import pkgutil
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from knover.backends.base import Backend, Pass
from knover.backends.support import NotImplementedInOnnx
from knover.checkpoint.adapter import plain_weights
from knover.checkpoint.base import Checkpoint
from knover.checkpoint.exported import ExportedModel
from knover.checkpoint.hugging_face.folder import HuggingFaceFolder
from knover.checkpoint.opening import open_checkpoint
from knover.checkpoint.pdparams.architecture import in_our_keys
from knover.common.errors import Findings, UserError, counted
from knover.common.reading import read_json_object
from knover.common.steps import Steps, run_to_end
from knover.config.data_options import BatchOptions, TokenizerOptions
from knover.config.embedding_options import EmbeddingOptions
from knover.config.model_config import ModelConfig, parse_architecture
from knover.data.batch import Sequences
from knover.data.batching import batches
from knover.data.record import Record
from knover.data.tokenizers.base import Tokenizer, load_tokenizer
from knover.models.outlines import EncoderOutline, ModelOutline
from knover.models.pooling import pool
from knover.retrieval.base import Embedded, TextKind, Vectors
from knover.retrieval.text_records import TextRecords
from knover.runtime import device
from knover.runtime.precision import Precision

logger = logging.getLogger(__name__)


class TextEncoder:
    uses_cosine = True
    reads_conversations = False

    def __init__(self, model: EncoderOutline, backend: Backend, tokenizer: Tokenizer, weights_key: object) -> None:
        """`weights_key` tells these weights from any others, by its repr."""
        self.records = TextRecords(tokenizer, model.heads, model.config.max_position_embeddings)
        self.tokenizer = tokenizer
        self._model = model
        self._backend = backend
        self._weights_key = weights_key
        self._has_warned = False

    @cached_property
    def fingerprint(self) -> str:
        for_passages = dataclasses.replace(self._model.heads, query_prompt="", text_prompt="")
        config = dataclasses.replace(self._model.config, weight_sharing=True, use_role=False)  # it has neither
        digest = hashlib.sha256(repr((self._weights_key, config, for_passages)).encode())
        digest.update(self.tokenizer.files["vocab_path"].content)
        return digest.hexdigest()

    @property
    def size(self) -> int:
        """The length of a vector."""
        options = self._model.heads
        whole = self._model.config.hidden_size * len(options.pooling.split(","))
        return min(options.embedding_size or whole, whole)

    @property
    def max_tokens(self) -> int:
        return self.records.max_tokens

    def embed(self, texts: Sequence[str], kind: TextKind = "text") -> Vectors:
        """[texts, size]. A text that is too long loses its end, with a warning the first time."""
        return run_to_end(self.embed_in_steps(texts, kind)).vectors

    def embed_conversations(self, conversations: Sequence[Sequence[str]]) -> Vectors:
        return self.embed(["\n".join(turns) for turns in conversations], "query")

    def embed_in_steps(self, texts: Sequence[str], kind: TextKind = "text", step_tokens: int = 0) -> Steps[Embedded]:
        """A step tokenizes one text, or is one forward pass of about `step_tokens`. 0: what suits the back end."""
        records, cut = [], []
        for index, text in enumerate(texts):
            record, is_cut = self.records.build(text, kind)
            records.append(record)
            if is_cut:
                cut.append(index)
            yield 1
        if cut and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"The sentence encoder reads {self.records.max_tokens} tokens of a text, and saw only the start of "
                f"{counted(len(cut), 'longer text')}. This is not reported again."
            )
        vectors = yield from self.embed_records(records, step_tokens)
        return Embedded(vectors, sum(map(len, records)), cut)

    def embed_records(self, records: Sequence[Record], step_tokens: int = 0) -> Steps[Vectors]:
        return embed_by_length(records, self._vectors, self.size, step_tokens or self._backend.tokens_per_pass)

    def _vectors(self, records: Sequence[Record]) -> Vectors:
        sequences = Sequences.of(records)
        every_token = np.arange(len(sequences.token_ids))
        hidden = self._backend.logits(Pass(sequences, self._model.layout(sequences), every_token))
        return pool(hidden, sequences, self._model.heads)


def embed_by_length(
    records: Sequence[Record], embed: Callable[[Sequence[Record]], Vectors], size: int, step_tokens: int
) -> Steps[Vectors]:
    """[records, size]. Each step gives `embed` about `step_tokens` tokens, in records of similar length."""
    vectors = np.empty((len(records), size), np.float32)
    by_length = sorted(range(len(records)), key=lambda index: len(records[index]))
    batching = BatchOptions(in_tokens=True, batch_size=step_tokens)
    for group in batches(by_length, batching, lambda index: len(records[index])):
        vectors[group] = embed([records[index] for index in group])
        yield sum(len(records[index]) for index in group)
    if not np.isfinite(vectors).all():
        raise UserError("The encoder's output is not finite. Set use_amp=false, or use another encoder.")
    return vectors


def load_encoder(name: str, option: str = "embedding_model", backend: str = "auto", **changes: Any) -> TextEncoder:
    """Load a sentence-transformers folder, a name on the hub, or a checkpoint of ours, in float32.

    A model that records no pooling has its tokens' states averaged. `option` is where the name came from, for errors.
    `changes` are values of EmbeddingOptions that replace the model's own. Raises UserError.
    """
    checkpoint = plain_weights(open_checkpoint(option, name))
    if "config_path" not in checkpoint.options:
        raise UserError(
            f"{option}: {checkpoint} is in Knover's format, which has no tokenizer. "
            "Convert it once: python -m knover.scripts.train with lr=0 and max_steps=1 saves it in ours."
        )
    if isinstance(checkpoint, ExportedModel) and checkpoint.options.get("model") != "SentenceEncoder":
        raise UserError(f"{option}: {checkpoint} is the export of a model that gives no vectors. Name its checkpoint.")
    values = dict(checkpoint.options)
    if isinstance(checkpoint, HuggingFaceFolder):
        values |= checkpoint.embedding_options()
    values |= changes
    tokenizer = load_tokenizer(_group(TokenizerOptions, values))
    attention = values.get("context_attention", "bidirectional")
    config = dataclasses.replace(_architecture(checkpoint), context_attention=attention)
    model = EncoderOutline(config, _group(EmbeddingOptions, values), None)
    loaded = load_backend(model, "knover.models.sentence_encoder:SentenceEncoder", checkpoint, backend)
    return TextEncoder(model, loaded, tokenizer, checkpoint.fingerprint())


def _group(kind: Any, values: dict[str, Any]) -> Any:
    """A dataclass of options, with those of the values that are its own."""
    return kind(**{field.name: values[field.name] for field in dataclasses.fields(kind) if field.name in values})


def _architecture(checkpoint: Checkpoint) -> ModelConfig:
    if isinstance(checkpoint, HuggingFaceFolder):
        return checkpoint.config
    path, findings = checkpoint.options["config_path"], Findings()
    config, _ = parse_architecture(in_our_keys(read_json_object(Path(path)), path), path, findings)
    findings.raise_problems()
    assert config
    return config


def load_backend(model: ModelOutline, paddle_class: str, checkpoint: Checkpoint, backend: str) -> Backend:
    """On a CPU, ONNX Runtime is the faster one. `paddle_class` is where the model itself is, as `module:name`."""
    needs_onnx = backend == "onnx" or isinstance(checkpoint, ExportedModel)
    if needs_onnx or (backend == "auto" and not device.is_gpu()):
        from knover.backends.onnx_loading import load_onnx  # a job on Paddle need not pay for the import

        try:
            return load_onnx(model, checkpoint, "none")
        except (NotImplementedInOnnx, OSError) as error:
            if needs_onnx:
                raise UserError(f"The sentence encoder cannot be converted for ONNX Runtime: {error}") from None
            logger.info(f"The sentence encoder runs on Paddle: {error}")
    device.need_paddle()
    import paddle

    from knover.backends.paddle_backend import PaddleBackend
    from knover.checkpoint.loading import load_weights

    with paddle.LazyGuard():
        layers = pkgutil.resolve_name(paddle_class)(model.config, model.heads, model.mask_id)
    layers.eval()
    load_weights(layers, checkpoint, is_new_stage=False)
    return PaddleBackend(layers, Precision())
