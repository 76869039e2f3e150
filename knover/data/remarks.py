"""Counts of what a file holds that is not used as it stands."""

from collections import Counter

from knover.common.errors import excerpt
from knover.common.plurals import counted_sentence

_MOST_KEYS_NAMED = 30


class Remarks(Counter[str]):
    """Each key completes a sentence that starts with its count, such as "empty turns are left out"."""

    def __init__(self) -> None:
        super().__init__()
        self.records = 0
        """How many records were read, to tell whether an unused key is in most of them."""
        self._warnings: set[str] = set()
        self._unused_keys: dict[str, str] = {}

    def warn(self, remark: str, count: int = 1) -> None:
        """Count something that the user probably has to act on."""
        self[remark] += count
        self._warnings.add(remark)

    def unused_key(self, key: str, resembles: str | None = None) -> None:
        if key not in self._unused_keys:
            if len(self._unused_keys) >= _MOST_KEYS_NAMED and not resembles:
                self["values of other keys are not used"] += 1
                return
            remark = f"values of the key {excerpt(key, 30)} are not used"
            if resembles:
                remark += f" (did you mean {resembles}?)"
                self._warnings.add(remark)
            self._unused_keys[key] = remark
        self[self._unused_keys[key]] += 1

    def is_warning(self, remark: str) -> bool:
        is_common_key = remark in self._unused_keys.values() and 2 * self[remark] > self.records
        return is_common_key or remark in self._warnings

    def sentences(self, warnings: bool) -> dict[str, str]:
        """The warnings, or the other remarks: each with its count in front, the commonest first."""
        return {
            remark: counted_sentence(count, remark)
            for remark, count in self.most_common()
            if count and self.is_warning(remark) == warnings
        }
