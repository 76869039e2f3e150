"""A dialogue as ids."""

import dataclasses
from dataclasses import dataclass

CONTEXT_TYPE, REPLY_TYPE, KNOWLEDGE_TYPE = 0, 1, 2


@dataclass(frozen=True, slots=True)
class Record:
    token_ids: list[int]
    type_ids: list[int]
    pos_ids: list[int]
    role_ids: list[int] | None
    reply_start: int
    """The index of the token that the reply follows: its BOS, or the end of a chat model's prompt."""
    turn_spans: tuple[range, ...] | None = None
    """Where the context turns' own tokens are, if a template has put other tokens between them."""
    earlier_replies: tuple[range, ...] = ()
    """The context turns that the model itself spoke, with their end-of-turn tokens."""
    unlearnt: tuple[range, ...] = ()
    """The context turns that the data marks as not to be learnt, which holds even with train_on_inputs."""
    served_prompt: "Record | None" = None
    """The prompt for writing the reply, where a chat template starts a finished reply in another way."""

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def reply_ids(self) -> list[int]:
        return self.token_ids[self.reply_start + 1 :]

    @property
    def prompt_ids(self) -> tuple[int, ...]:
        """The tokens before the reply, as a key that all replies to one context share."""
        prompt = self.served_prompt or self
        return tuple(prompt.token_ids[: prompt.reply_start + 1])

    def with_reply(self, reply_ids: list[int]) -> "Record":
        """The same context and speaker, with another reply."""
        kept, added = self.reply_start + 1, len(reply_ids)
        next_position = self.pos_ids[self.reply_start] + 1
        return dataclasses.replace(
            self,
            token_ids=self.token_ids[:kept] + reply_ids,
            type_ids=self.type_ids[:kept] + [REPLY_TYPE] * added,
            pos_ids=self.pos_ids[:kept] + list(range(next_position, next_position + added)),
            role_ids=self.role_ids and self.role_ids[:kept] + [self.role_ids[self.reply_start]] * added,
        )

    def as_prompt(self, reply_is_prefix: bool, eos_id: int) -> "Record":
        """What is fed when generating. The row's own reply is a reference, unless it is to be continued."""
        if self.served_prompt and not reply_is_prefix:
            return self.served_prompt
        prefix = self.reply_ids if reply_is_prefix else []
        return self.with_reply(prefix[:-1] if prefix[-1:] == [eos_id] else prefix)

    def learnt_places(self, inputs_too: bool, earlier_replies_too: bool, bos_id: int) -> list[int]:
        """The tokens before the reply that training also predicts. BOS is always given, never predicted."""
        if inputs_too:
            excluded = {place for span in self.unlearnt for place in span}
            places = range(1, self.reply_start + 1)
            return [place for place in places if self.token_ids[place] != bos_id and place not in excluded]
        return [place for span in self.earlier_replies if earlier_replies_too for place in span if place]

    def context_turns(self, eos_id: int) -> list[list[int]]:
        """Those that the model sees, without their markers."""
        if self.turn_spans is not None:
            return [self.token_ids[span.start : span.stop] for span in self.turn_spans]
        return [ids for ids, _ in self.turns_with_roles(CONTEXT_TYPE, eos_id)]

    def turns_with_roles(self, type_id: int, eos_id: int) -> list[tuple[list[int], int | None]]:
        turns = []
        ids: list[int] = []
        places = [place for place in range(self.reply_start) if self.type_ids[place] == type_id]
        for place in places[1:]:
            if self.token_ids[place] != eos_id:
                ids.append(self.token_ids[place])
            if self.token_ids[place] == eos_id or place == places[-1]:
                turns.append((ids, self.role_ids[place] if self.role_ids else None))
                ids = []
        return turns
