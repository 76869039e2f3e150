"""PlatoKAG once more, on the plain NumPy network, with records that this file lays out by itself."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np

from knover.config.data_options import TokenizerOptions
from knover.data.tokenizers.base import load_tokenizer
from tests.models.plain_numpy import PlainNetwork, log_softmax
from tests.support import (
    NO_DROPOUT,
    TINY,
    TOKENIZER,
    write_architecture,
)

BOS, EOS, MAX_TOPIC, MAX_SRC, MAX_KNOWLEDGE, MAX_TGT = 1, 2, 4, 14, 9, 8
SHAPE = {"type_vocab_size": 4, **NO_DROPOUT}
LONG = "The train leaves at six and you can have tea in the last car"
ROWS = [
    ("book", ["Hello", "Did you read it?"], ["It is new.", "no", LONG, "It is red.", "A dog"], "Yes, twice."),
    ("the last train of the evening", [], ["At six.", "At ten."], "It leaves at six and not at ten as you say."),
    ("dog", ["I have a little dog and it is very good", "Hi", "Is it big?"], ["It is big."], "No"),
]
encode = load_tokenizer(TokenizerOptions(**{name: str(path) for name, path in TOKENIZER.items()})).encode


def query_part(topic, turns):
    """A part is a list of (token, type, role)."""
    context = []
    for age, turn in enumerate(reversed(turns), 1):
        tokens = [(token, 0, age % 2) for token in [*encode(turn), EOS]]
        if 1 + len(tokens) + len(context) > MAX_SRC:
            break
        context = tokens + context
    return [(token, 3, 0) for token in [BOS, *encode(topic), EOS][:MAX_TOPIC]] + [(BOS, 0, 0)] * bool(turns) + context


def item_part(text):
    return [(token, 2, 0) for token in [BOS, *encode(text)[: MAX_KNOWLEDGE - 2], EOS]]


def as_record(part, positions):
    tokens, types, roles = map(list, zip(*part, strict=True))
    return SimpleNamespace(token_ids=tokens, type_ids=types, role_ids=roles, pos_ids=positions)


class Selector(PlainNetwork):
    def __init__(self, config):
        super().__init__(config)
        self.rng = np.random.default_rng(1)

    def variable(self, name, *shape):
        if "encoder" in name:
            name = name.replace("encoder", "dual_encoder")
        elif not name.startswith("dual_"):
            name = f"dual_encoder_{name}"
        return super().variable(name, *shape)


class PlainKag:
    def __init__(self, is_relative=True, is_knowledge_first=True):
        self.generator, self.selector = PlainNetwork(TINY | SHAPE), Selector(TINY | SHAPE)
        self.is_relative, self.is_knowledge_first = is_relative, is_knowledge_first
        self.joint(2, 4)  # which makes up the variables
        self.generator.variables |= self.selector.variables
        self.selector.variables = self.generator.variables

    def positions(self, count):
        return list(range(MAX_TGT + count - 1, MAX_TGT - 1, -1) if self.is_relative else range(count))

    def vector(self, part, positions):
        first = self.selector.encode(as_record(part, positions), len(part), len(part))[0]
        return np.tanh(self.selector.dense(first, "dual_pool_fc", len(first)))

    def query_vector(self, topic, turns):
        return self.vector(query_part(topic, turns), self.positions(len(query_part(topic, turns))))

    def item_vector(self, text):
        return self.vector(item_part(text), [*range(len(item_part(text)) - 1), len(encode(text)) + 1])

    def log_probabilities(self, topic, turns, item, reply_ids):
        """[reply tokens, vocabulary]"""
        query = query_part(topic, turns)
        before = item_part(item) + query if self.is_knowledge_first else query + item_part(item)
        part = before + [(token, 1, 0) for token in [BOS, *reply_ids]]
        reply_positions = range(len(reply_ids) + 1) if self.is_relative else range(len(before), len(part))
        hidden = self.generator.encode(
            as_record(part, [*self.positions(len(before)), *reply_positions]), len(part), len(before)
        )
        return self.generator.log_probabilities(hidden[len(before) :], "mask_lm")

    def token_losses(self, topic, turns, item, reply):
        ids = [*encode(reply), EOS][: MAX_TGT - 1]
        return -self.log_probabilities(topic, turns, item, ids)[range(len(ids)), ids]

    def joint(self, top_k, most, order=1):
        figures = []
        for topic, turns, given, reply in ROWS:
            items = given[::order][:most]
            matches = np.array([self.item_vector(item) @ self.query_vector(topic, turns) for item in items])
            kept = np.argsort(-matches)[:top_k]
            means = np.array([self.token_losses(topic, turns, items[index], reply).mean() for index in kept])
            loss = -np.log(np.exp(log_softmax(matches[kept]) - means).sum())
            figures.append((loss, means.mean(), items[kept[0]] == given[0]))
        return dict(zip(("loss", "mean_mlm_ce", "select_acc"), np.mean(figures, axis=0), strict=True))

    def options(self):
        return {
            "model": "PlatoKAG",
            **TOKENIZER,
            "config_path": write_architecture(Path("kag.json"), **SHAPE),
            "init_params": self.generator.save(Path("params")),
            "use_role": True,
            "position_style": "relative" if self.is_relative else "continuous",
            "knowledge_position": "pre_src" if self.is_knowledge_first else "post_src",
            "max_topic_len": MAX_TOPIC,
            "max_src_len": MAX_SRC,
            "max_knowledge_len": MAX_KNOWLEDGE,
            "max_tgt_len": MAX_TGT,
        }
