"""All that one evaluation has to say, and evaluation.json."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from knover.common.plurals import counted_sentence
from knover.common.writing import metrics_json, replacing
from knover.evaluation.baselines import Lead, baselines, leads
from knover.evaluation.classification import commonest_confusions
from knover.evaluation.latents import latent_values
from knover.evaluation.leakage import overlap_counts, without_overlap
from knover.evaluation.metrics import FAMILIES, measure
from knover.evaluation.questions import Change, context_use, selection
from knover.evaluation.rows import DISTRACTORS, Row, write_rows
from knover.evaluation.statistics import Estimate
from knover.evaluation.text_metrics import signatures

SUMMARY_FILE = "evaluation.json"


class Summary:
    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows
        self.dialogues = len({row.dialogue for row in rows})
        counts = {name: sum(map(family.has, rows)) for name, family in FAMILIES.items()}
        self.rows_measured = {name: count for name, count in counts.items() if count}
        self.metrics = measure(rows)
        self.baselines = baselines(rows)
        self.leads = leads(rows)
        self.latent_values = latent_values(rows)
        self.context_use = context_use(rows)
        self.selection = selection(rows)
        self.confusions = commonest_confusions(rows)
        self.overlap = overlap_counts(rows) if rows[0].overlaps else {}
        self.without_overlap = measure(without_overlap(rows))
        self.only_overlap = measure([row for row in rows if row.overlaps.get("dialogue")])
        references = [row.references for row in rows if row.response is not None]
        self.signatures = signatures(references) if references else {}

    @property
    def has_overlap(self) -> bool:
        return bool(self.overlap.get("overlapping_dialogues") or self.overlap.get("repeated_rows"))

    @property
    def notes(self) -> list[str]:
        """Caveats for the reader, where a figure says less than it seems to."""
        rows, notes = self.rows, []
        if lossy := sum(bool(row.is_lossy) for row in rows):
            notes.append(
                f"Normalisation or unknown tokens changed {lossy:,} of the {len(rows):,} replies. What they lose is "
                "free, so bits_per_byte is too low beside that of a tokenizer that keeps everything."
            )
        if cut := sum(bool(row.is_cut) for row in rows):
            notes.append(f"max_tgt_len cuts {cut:,} of the replies, and bits_per_byte covers only what is left.")
        if self.overlap and not self.has_overlap:
            notes.append("None of these dialogues overlaps the training data.")
        if rows[0].has_latent:
            notes.append(
                "Plato's ppl and bits_per_byte use a latent value inferred from the reply itself, so they are too low "
                "beside another model's. marginal_bits_per_byte, from marginal_likelihood=true, is not."
            )
        if "ranking" in self.rows_measured and "mrr" not in self.metrics:
            notes.append(f"r10_at_1 and mrr need {DISTRACTORS + 1} different replies, which this file lacks.")
        with_several = sum(bool(row.other_references) for row in rows)
        if self.leads and 0 < with_several < len(rows):
            having = counted_sentence(with_several, "rows have several references")
            notes.append(f"Only {having}, so a person's reply is not scored.")
        if self.dialogues < 2:
            notes.append("The rows are of one dialogue, so there are no intervals.")
        return notes

    def write(self, folder: Path, losses: Mapping[str, float]) -> None:
        leakage = {**self.overlap, "without_overlap": self.without_overlap, "only_overlap": self.only_overlap}
        parts = {
            "rows_measured": self.rows_measured,
            "intervals": {name: [estimate.low, estimate.high] for name, estimate in self.metrics.items()},
            "signatures": self.signatures,
            "baselines": self.baselines,
            "leads": self.leads,
            "latent_values": [value._asdict() for value in self.latent_values],
            "context_use": self.context_use,
            "leakage": self.overlap and leakage,
            "selection": self.selection,
            "confusions": [confusion._asdict() for confusion in self.confusions],
            "notes": self.notes,
        }
        content = {
            **losses,
            **{name: estimate.value for name, estimate in self.metrics.items() if name not in losses},
            "dialogues_num": self.dialogues,
            **{name: _plain(part) for name, part in parts.items() if part},
        }
        write_rows(self.rows, folder)
        with replacing(folder / SUMMARY_FILE) as file:
            file.write(metrics_json(content, indent=2) + "\n")


def _plain(part: Any) -> Any:
    if isinstance(part, Estimate):
        return dataclasses.asdict(part)
    if isinstance(part, Change | Lead):
        return _plain(part._asdict())
    return {name: _plain(item) for name, item in part.items()} if isinstance(part, dict) else part
