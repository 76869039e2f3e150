"""Training, evaluating and running a classifier."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from knover.backends.base import Pass
from knover.common.errors import UserError
from knover.config.data_options import BatchOptions
from knover.data.batch import Sequences, as_ints
from knover.data.batching import batches
from knover.data.dataset import Example
from knover.data.stream import record_length
from knover.evaluation.classification import macro_f1
from knover.evaluation.rows import Row
from knover.tasks.base import Task
from knover.tasks.classification.labels import Labels
from knover.tasks.classification.options import ClassifierOptions
from knover.tasks.classification.outline import LabelledBatch
from knover.tasks.totals import Totals

if TYPE_CHECKING:
    from knover.models.base import Term
    from knover.tasks.classification.model import Classifier  # noqa: F401  (named in a string)

_EPSILON = 1e-10  # Knover adds it to the denominators of precision, recall and f1


class Classification(Task["Classifier", LabelledBatch]):
    @cached_property
    def labels(self) -> Sequence[str | int]:
        """Each class's name, or its index if the classes have no names."""
        own = self.options.of(ClassifierOptions)
        return Labels(own.num_classes, own.label_names).values

    def make_batch(self, examples: Sequence[Example], for_training: bool) -> LabelledBatch:
        records = [example.record for example in examples]
        sequences = Sequences.of(records, is_packed=self.options.batches.sample_packing)
        return LabelledBatch(sequences, as_ints(_class_of(example) for example in examples))

    def metrics(self, totals: Totals) -> dict[str, float]:
        metrics = totals.means()
        # Each is [num_classes].
        true_positives, predicted, labelled = (
            totals.sums[name] for name in ("true_positives", "predicted", "labelled")
        )
        if len(self.labels) == 2:
            precision = float(true_positives[1] / (predicted[1] + _EPSILON))
            recall = float(true_positives[1] / (labelled[1] + _EPSILON))
            f1 = 2 * precision * recall / (precision + recall + _EPSILON)
            metrics |= {"precision": precision, "recall": recall, "f1": f1}
        metrics["macro_f1"] = macro_f1(true_positives, predicted, labelled)
        return metrics

    def predict(self, examples: Sequence[Example]) -> list[dict[str, Any]]:
        predictions = []
        size = BatchOptions(in_tokens=True, batch_size=self.backend.tokens_per_pass)
        for group in batches(examples, size, record_length):
            sequences = Sequences.of([example.record for example in group])
            logits = self.backend.logits(Pass(sequences, *self.model.layout(sequences)))  # [examples, num_classes]
            if not np.isfinite(logits).all():  # argmax would give the first label
                raise UserError("The model's output is not finite. Set use_amp=false, or use an earlier checkpoint.")
            exponentials = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
            for probabilities in (exponentials / exponentials.sum(axis=1, keepdims=True)).astype(np.float32):
                predictions.append(
                    {
                        "label": self.labels[probabilities.argmax()],
                        "probabilities": dict(zip(self.labels, probabilities.tolist(), strict=True)),
                        "score": float(probabilities[1]),
                    }
                )
        return predictions

    def score(self, example: Example) -> float:
        raise UserError("A classifier does not judge replies. Use classify.")

    def results_by_example(self, batch: LabelledBatch, terms: Mapping[str, Term]) -> list[int]:
        one_hot = terms["predicted"].addends  # [examples, num_classes]
        assert one_hot is not None
        predicted: list[int] = one_hot.numpy().argmax(axis=1).tolist()
        return predicted

    def measure_rows(self, rows: Sequence[Row], examples: Sequence[Example], totals: Totals) -> None:
        predicted = dict(totals.results)
        for row in rows:
            row.true_label = str(self.labels[_class_of(examples[row.data_id])])
            row.predicted_label = str(self.labels[predicted[row.data_id]])


def _class_of(example: Example) -> int:
    assert example.label is not None, "a row without a label is refused when it is read"
    return example.label
