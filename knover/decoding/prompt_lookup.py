"""Prompt lookup: where a reply's last tokens occurred before, guess that it goes on as they did there.

The guesses go through the model in the same pass as the last token. Tokens are still chosen one by one from the model's
own logits, so a right guess saves a pass, and a wrong one changes nothing.
"""

from collections.abc import Sequence

_LONGEST_MATCH = 16
# How often a match of 0, 1, 2... tokens went on in SmolLM2's replies. The last is for all longer matches too.
_USUAL_CHANCES = (0.0, 0.15, 0.35, 0.5, 0.6, 0.7, 0.75, 0.8, 0.93)
_WEIGHT_OF_USUAL = 4
"""The usual chance counts as so many matches in the reply itself."""


class PromptLookup:
    """For one reply. It learns how often this reply's matches go on, which costs no pass to find out."""

    def __init__(self, prompt_ids: Sequence[int]) -> None:
        # A character for each token, because Python searches strings quickly.
        self._text = "".join(map(chr, prompt_ids))
        self._prompt_length = len(prompt_ids)
        self._match_length = 0
        self._match_end = 0
        """Where the tokens after the match begin."""
        self._hits = [_WEIGHT_OF_USUAL * chance for chance in _USUAL_CHANCES]
        self._trials = [_WEIGHT_OF_USUAL] * len(_USUAL_CHANCES)

    def guess(self, reply_ids: Sequence[int], most: int, least_chance: float) -> list[int]:
        """The next tokens, as far as the chance that all are right is at least `least_chance`."""
        for token_id in reply_ids[len(self._text) - self._prompt_length :]:
            self._append(chr(token_id))
        guesses, chance = [], 1.0
        for offset, token in enumerate(self._text[self._match_end : self._match_end + most]):
            bucket = _bucket(self._match_length + offset)
            chance *= self._hits[bucket] / self._trials[bucket]
            if chance < least_chance:
                break
            guesses.append(ord(token))
        return guesses

    def _append(self, token: str) -> None:
        """Match the longest end of the text that occurred before, at its latest place."""
        if self._match_length:
            bucket = _bucket(self._match_length)
            self._trials[bucket] += 1
            self._hits[bucket] += self._text[self._match_end] == token
        earlier = self._text
        self._text += token
        for length in range(min(self._match_length + 1, _LONGEST_MATCH), 0, -1):
            if (start := earlier.rfind(self._text[-length:])) >= 0:
                self._match_length, self._match_end = length, start + length
                return
        self._match_length, self._match_end = 0, len(self._text)


def _bucket(match_length: int) -> int:
    return min(match_length, len(_USUAL_CHANCES) - 1)
