"""Running a sentence encoder, and training it to rank a row's passages first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from knover.common.errors import UserError
from knover.common.steps import run_to_end
from knover.data.batch import Ints, Sequences, as_ints
from knover.data.dataset import Example
from knover.data.dialogue import Dialogue
from knover.data.record import Record
from knover.retrieval.encoder import TextEncoder
from knover.retrieval.search import NATS_PER_SCORE, rank_by_words, recent_turns
from knover.runtime.tensors import Floats, tensor
from knover.tasks.base import Task
from knover.tasks.embedding.spec import RetrievalOptions, text_of

if TYPE_CHECKING:
    from knover.models.base import Term
    from knover.models.sentence_encoder import SentenceEncoder  # noqa: F401  (named in a string)

_MASKED = -100.0


@dataclass(frozen=True)
class RetrievalBatch:
    records: Sequence[Record]
    """The questions, and then the passages."""
    sequences: Sequences
    targets: Ints
    """[questions]: the index of each one's right passage."""
    word_scores: Floats
    """[questions, passages]: what a search adds to the cosine, for the question's words and the subject."""

    @property
    def counts(self) -> dict[str, int]:
        return {"examples": len(self.targets)}


class SentenceEmbedding(Task["SentenceEncoder", RetrievalBatch]):
    @cached_property
    def own_encoder(self) -> TextEncoder:
        options = self.options
        weights_key: list[object] = [options.run.random_seed]
        if self.checkpoint:
            weights_key = [*self.checkpoint.fingerprint()]
        narrowed = (options.backend.quantization, options.weights.weight_format(self.precision.dtype))
        if narrowed[0] != "none" or options.weights.asks_for_narrow_weights or self.precision.dtype != "float32":
            weights_key += [narrowed, self.precision.dtype]
        return TextEncoder(self.model, self.backend, self.tokenizer, weights_key)

    def make_batch(self, examples: Sequence[Example], for_training: bool) -> RetrievalBatch:
        retriever, records = self.retriever, self.own_encoder.records
        assert retriever
        index, dialogues = retriever.index, [_dialogue(example) for example in examples]
        num_negatives = self.options.of(RetrievalOptions).negative_passages
        columns: dict[int, int] = {}
        targets, wanted_by_row = [], [set(retriever.wanted(dialogue)) for dialogue in dialogues]
        for dialogue, wanted in zip(dialogues, wanted_by_row, strict=True):
            found = [hit.passage for hit in retriever.search(dialogue)]
            right = next((passage for passage in found if passage in wanted), min(wanted))
            targets.append(columns.setdefault(right, len(columns)))
            for passage in [passage for passage in found if passage not in wanted][:num_negatives]:
                columns.setdefault(passage, len(columns))

        passages, questions = list(columns), []
        word_scores = np.empty((len(examples), len(passages)), np.float32)
        for row, dialogue in enumerate(dialogues):
            turns = recent_turns(dialogue.context)
            questions.append(records.build(turns[-1].content if turns else "", "query")[0])
            word_scores[row] = rank_by_words(index, turns, beside_vectors=True).scores[passages] if turns else 0
            for passage in wanted_by_row[row] & columns.keys():  # another right passage is no negative
                if columns[passage] != targets[row]:
                    word_scores[row, columns[passage]] = _MASKED
        texts = [index.passages[passage].titled_text for passage in passages]
        all_records = questions + [records.build(text, "passage")[0] for text in texts]
        sequences = Sequences.of(all_records, is_packed=self.options.batches.sample_packing)
        return RetrievalBatch(all_records, sequences, as_ints(targets), word_scores)

    def terms(self, batch: RetrievalBatch) -> dict[str, Term]:
        """InfoNCE on the whole score of a search.

        So the encoder is not asked to tell apart two passages that differ only in a subject which the question omits.
        """
        import paddle.nn.functional as F

        from knover.models.base import Term
        from knover.models.heads import count_correct, cross_entropies

        if self.backend.is_paddle:
            vectors = self.model(batch.sequences)
        else:
            vectors = tensor(run_to_end(self.own_encoder.embed_records(batch.records)))
        vectors = F.normalize(vectors, axis=1)
        questions, passages = vectors[: len(batch.targets)], vectors[len(batch.targets) :]
        cosines = (questions @ passages.T).astype("float32")  # [questions, passages]
        logits = NATS_PER_SCORE * (cosines + tensor(batch.word_scores))
        return {
            "retrieval_loss": Term(cross_entropies(logits, batch.targets).sum(), "examples", weight=1.0),
            "retrieval_acc": Term(count_correct(logits, batch.targets), "examples"),
        }

    def predict(self, examples: Sequence[Example]) -> list[dict[str, Any]]:
        if "embedding" not in self.options.files.output_names:
            return [{} for _ in examples]
        texts = [text_of(_dialogue(example), self.tokenizer) for example in examples]
        vectors = self.own_encoder.embed(texts, self.options["embed_as"])
        return [{"embedding": vector.tolist()} for vector in vectors]

    def score(self, example: Example) -> float:
        raise UserError("A sentence encoder does not judge replies. Use embed.")


def _dialogue(example: Example) -> Dialogue:
    assert example.dialogue, "numerical data is refused in planning"
    return example.dialogue
