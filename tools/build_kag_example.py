"""Writes data/example/kag_*.tsv: a small task on which PlatoKAG must learn to select, from replies alone.

A row asks where something is. Its candidates give the places of four things, which differ from row to row, so
only the candidate about the right thing predicts the reply. Usage: python tools/build_kag_example.py
"""

import random
from pathlib import Path
from typing import NamedTuple

EXAMPLE = Path(__file__).resolve().parents[1] / "data" / "example"
THINGS = ("coat", "book", "phone", "ticket", "money", "bag", "hat", "pen")
PLACES = (
    *("kitchen", "car", "box", "hall", "park", "shop", "house", "street"),
    *("bed", "desk", "bath", "bus", "door", "window", "table", "mirror"),
)
CANDIDATES = 4


class Row(NamedTuple):
    question: str
    facts: list[str]
    """The first one answers the question."""
    reply: str


def draw_row(rng: random.Random) -> Row:
    things, places = rng.sample(THINGS, CANDIDATES), rng.sample(PLACES, CANDIDATES)
    facts = [f"The {thing} is by the {place}." for thing, place in zip(things, places, strict=True)]
    return Row(f"Where is the {things[0]}?", facts, places[0])


def write_table(name: str, header: str, lines: list[str]) -> None:
    (EXAMPLE / f"kag_{name}.tsv").write_text("".join(f"{line}\n" for line in [header, *lines]))


def main() -> None:
    rng = random.Random(0)
    for name, count in (("train", 600), ("valid", 100)):
        rows = [draw_row(rng) for _ in range(count)]
        write_table(name, "src\tknowledge\ttgt", [f"{r.question}\t{' [SEP] '.join(r.facts)}\t{r.reply}" for r in rows])
    for name, count in (("chosen", 300), ("test", 20)):
        rows = [draw_row(rng) for _ in range(count)]
        write_table(name, "src\tknowledge\ttgt", [f"{row.question}\t{row.facts[0]}\t{row.reply}" for row in rows])
    facts = [f"The {thing} is by the {PLACES[index]}." for index, thing in enumerate(THINGS)]
    write_table("facts", "tgt", facts)


if __name__ == "__main__":
    main()
