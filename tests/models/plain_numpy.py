"""The networks once more, from their description: one record at a time, in float64, under Knover's names.

It shares no code with the product, and checks the configurations that Knover's reference does not cover.
"""

import math
import struct

import numpy as np


def write_variable(path, array, dtype="<f4"):
    def varint(number):
        return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)

    descriptor = bytes([8, {"<f2": 4, "<f4": 5}[dtype]]) + b"".join(b"\x10" + varint(size) for size in array.shape)
    path.write_bytes(struct.pack("<IQIi", 0, 0, 0, len(descriptor)) + descriptor + array.astype(dtype).tobytes())


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


class PlainNetwork:
    """Makes up each variable when it is first used, so `variables` ends up as the network's checkpoint."""

    def __init__(self, config):
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        self.config = {
            "emb_size": hidden,
            "inner_hidden_size": 4 * hidden,
            "key_size": hidden // heads,
            "value_size": hidden // heads,
            "pre_encoder_cmd": "nd",
            "preprocess_cmd": "",
            "postprocess_cmd": "dan",
            "post_cls_cmd": "n",
            "epsilon": 1e-5,
            "cls_bias": True,
            "n_layer_per_block": 1,
            "weight_sharing": True,
        } | {key: value for key, value in config.items() if value is not None}
        self.variables = {}
        self.rng = np.random.default_rng(0)

    def save(self, folder, dtype="<f4"):
        folder.mkdir()
        for name, array in self.variables.items():
            write_variable(folder / name, array, dtype)
        return folder

    def variable(self, name, *shape):
        if name not in self.variables:  # values that float16 holds exactly
            self.variables[name] = self.rng.normal(0, 0.4, shape).astype(np.float16).astype(np.float64)
        return self.variables[name]

    def dense(self, x, name, size):
        return x @ self.variable(f"{name}.w_0", x.shape[-1], size) + self.variable(f"{name}.b_0", size)

    def activate(self, x):
        if self.config["hidden_act"] == "relu":
            return np.maximum(x, 0)
        return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2

    def process(self, x, key, name, residual=0):
        epsilon = 1e-5 if key == "post_cls_cmd" else self.config["epsilon"]
        for letter in self.config[key]:
            if letter == "a":
                x = x + residual
            elif letter == "n":
                x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
                x = x * self.variable(f"{name}_layer_norm_scale", x.shape[-1])
                x = x + self.variable(f"{name}_layer_norm_bias", x.shape[-1])
        return x

    def table(self, name, key):
        return self.variable(name, self.config[key], self.config["emb_size"])

    def attend(self, x, name, visible):
        heads, keys, values = (self.config[key] for key in ("num_attention_heads", "key_size", "value_size"))
        query, key, value = (
            np.split(self.dense(x, f"{name}_{part}_fc", heads * size), heads, axis=1)
            for part, size in (("query", keys), ("key", keys), ("value", values))
        )
        mixed = [
            np.exp(log_softmax(np.where(visible, q @ k.T / math.sqrt(keys), -np.inf))) @ v
            for q, k, v in zip(query, key, value, strict=True)
        ]
        return self.dense(np.hstack(mixed), f"{name}_output_fc", x.shape[-1])

    def encode(self, record, fed, both_ways, slot=None):
        config = self.config
        x = self.table("word_embedding", "vocab_size")[record.token_ids]
        x = x + self.table("sent_embedding", "type_vocab_size")[record.type_ids]
        x = x + self.table("pos_embedding", "max_position_embeddings")[record.pos_ids]
        if record.role_ids:
            x = x + self.table("role_embedding", "role_type_size")[record.role_ids]
        x = x[:fed] if slot is None else np.vstack([slot, x[:fed]])
        visible = np.tril(np.ones((len(x), len(x)), bool))
        visible[:, : both_ways + (slot is not None)] = True
        hidden = config["hidden_size"]
        if config["emb_size"] != hidden or config.get("emb_mapping_in"):
            x = x @ self.variable("emb_hidden_mapping", x.shape[1], hidden) + self.variable(
                "emb_hidden_mapping_bias", hidden
            )
        x = self.process(x, "pre_encoder_cmd", "pre_encoder")
        for depth in range(config["num_hidden_layers"]):
            name = f"encoder_layer_{depth // config['n_layer_per_block']}"
            y = self.attend(self.process(x, "preprocess_cmd", f"{name}_pre_att"), f"{name}_multi_head_att", visible)
            x = self.process(y, "postprocess_cmd", f"{name}_post_att", x)
            y = self.dense(
                self.process(x, "preprocess_cmd", f"{name}_pre_ffn"), f"{name}_ffn_fc_0", config["inner_hidden_size"]
            )
            x = self.process(
                self.dense(self.activate(y), f"{name}_ffn_fc_1", hidden), "postprocess_cmd", f"{name}_post_ffn", x
            )
        return self.process(x, "preprocess_cmd", "post_encoder")

    def log_probabilities(self, x, head):
        size, vocabulary = self.config["emb_size"], self.config["vocab_size"]
        x = self.process(self.activate(self.dense(x, f"{head}_trans_fc", size)), "post_cls_cmd", f"{head}_trans")
        tied = self.config["weight_sharing"]
        x = x @ (
            self.table("word_embedding", "vocab_size").T
            if tied
            else self.variable(f"{head}_out_fc.w_0", size, vocabulary)
        )
        return log_softmax(x + (self.variable(f"{head}_out_fc.b_0", vocabulary) if self.config["cls_bias"] else 0))

    def reply_loss(self, record, slot=None):
        both_ways = 0 if self.config.get("context_attention") == "causal" else record.reply_start
        hidden = self.encode(record, len(record) - 1, both_ways, slot)
        labels = record.reply_ids
        return -self.log_probabilities(hidden[-len(labels) :], "mask_lm")[range(len(labels)), labels].sum(), hidden

    def plato_losses(self, record, mask_id):
        """The reply's loss, the bag-of-words loss and the sum of p log p."""
        size, count = self.config["emb_size"], self.config["latent_type_size"]
        fed = len(record) - 1
        recognised = self.encode(record, fed, fed, self.table("word_embedding", "vocab_size")[mask_id])[0]
        latents = self.variable("latent_embedding", size, count)
        logits = np.tanh(self.dense(recognised, "recognition_fc", size)) @ latents + self.variable(
            "recognition_bias", count
        )
        loss, hidden = self.reply_loss(record, latents @ np.exp(log_softmax(logits / 0.67)))
        bag = -self.log_probabilities(hidden[0], "bow")[record.reply_ids].sum()
        return loss, bag, (np.exp(log_softmax(logits)) * log_softmax(logits)).sum()

    def nsp_score(self, record, bidirectional):
        hidden = self.encode(record, len(record), len(record) if bidirectional else record.reply_start)
        pooled = np.tanh(self.dense(hidden[0 if bidirectional else -1], "pooled_fc", self.config["hidden_size"]))
        return np.exp(log_softmax(self.dense(pooled, "next_sent_fc", 2)))[1]
