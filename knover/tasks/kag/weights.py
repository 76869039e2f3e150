"""A checkpoint's selector as a model of its own, and another model's transformer as a selector."""

from collections.abc import Mapping

from knover.checkpoint.base import SELECTOR, TABLES, Array, Checkpoint, Reference

SELECTOR_TOKEN_TABLE = SELECTOR + TABLES["vocab_size"]


class _Renamed(Checkpoint):
    """Weights from one or more checkpoints, under other names. In all else it is the `main` one."""

    def __init__(self, main: Checkpoint, sources: Mapping[str, tuple[Checkpoint, str]]) -> None:
        self.path = main.path
        self.options = main.options
        self.shapes = {name: checkpoint.shapes[theirs] for name, (checkpoint, theirs) in sources.items()}
        self._main = main
        self._sources = sources
        self._checkpoints = list(dict.fromkeys(checkpoint for checkpoint, _ in sources.values()))

    def __str__(self) -> str:
        return " with ".join(map(str, self._checkpoints))

    def weight(self, name: str) -> Array:
        checkpoint, theirs = self._sources[name]
        return checkpoint.weight(theirs)

    def reference(self) -> Reference:
        return self._main.reference()

    def verify(self, for_resuming: bool) -> None:
        for checkpoint in self._checkpoints:
            checkpoint.verify(for_resuming)


class SelectorWeights(_Renamed):
    def __init__(self, whole: Checkpoint) -> None:
        names = [name for name in whole.shapes if name.startswith(SELECTOR)]
        super().__init__(whole, {name.removeprefix(SELECTOR): (whole, name) for name in names})

    def stored_name(self, name: str) -> str:
        return self._main.stored_name(SELECTOR + name)

    def fingerprint(self) -> list[str]:
        return [*self._main.fingerprint(), SELECTOR]


class WithNewSelector(_Renamed):
    """`encoder` gives its own selector if it has one, and otherwise its transformer."""

    def __init__(self, generator: Checkpoint, encoder: Checkpoint) -> None:
        sources = {name: (generator, name) for name in generator.shapes}
        if SELECTOR_TOKEN_TABLE in encoder.shapes:
            sources |= {name: (encoder, name) for name in encoder.shapes if name.startswith(SELECTOR)}
        else:
            sources |= {SELECTOR + name: (encoder, name) for name in encoder.shapes if name.startswith("transformer.")}
        super().__init__(generator, sources)

    def stored_name(self, name: str) -> str:
        return self._main.stored_name(name)
