"""Copies of an evaluated example with another context or another reply."""

from knover.data.builders.base import RecordBuilder
from knover.data.dataset import Example
from knover.data.dialogue import Dialogue


def dialogue_as_read(example: Example) -> Dialogue:
    """The example's dialogue as its file has it."""
    dialogue = example.unplaced or example.dialogue
    assert dialogue
    return dialogue


def with_dialogue(example: Example, dialogue: Dialogue, builder: RecordBuilder) -> Example:
    """The example that the same row would give if its file had this dialogue."""
    if example.unplaced:
        dialogue = builder.placed(dialogue, stays=bool(dialogue.sources))
    return Example(example.data_id, builder.build(dialogue), dialogue)
