"""The ranks have the same batch, and each keeps the activations of every n-th token.

Attention is the only part of a layer that mixes tokens. Around it the ranks trade tokens for heads, as in
DeepSpeed-Ulysses: each attends over the whole batch with some of the heads. So every mask and every kernel works as
in one process, and causal attention is equal work for all.

What lies outside the transformer and the cross-entropy runs on every rank alike. Each rank's loss therefore counts
for 1 / cp_degree, and GradientSum adds up the ranks' gradients.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from knover.data.batch import Ints
from knover.models.attention import Attention, Rotations, without_cache
from knover.models.base import DialogueModel
from knover.models.cross_entropy import Head, TokenLosses
from knover.models.experts import Experts, Routing
from knover.models.layout import Layout
from knover.models.transformer import Transformer
from knover.parallel.token_share import HeadExchange, TokenShare, divide_heads
from knover.runtime import kernels
from knover.runtime.backward_order import together
from knover.runtime.dist_tensors import all_reduce_sum
from knover.runtime.ranks import Ranks
from knover.runtime.tensors import tensor


def split_context(model: DialogueModel, ranks: Ranks) -> None:
    """This changes the passes that give a loss. Decoding, which has a cache, runs whole on every rank."""
    for transformer in model.transformers():
        transformer.encode = _SplitEncoder(transformer, ranks)  # type: ignore[method-assign]
    model.cross_entropy = partial(_split_cross_entropy, model.cross_entropy, ranks)


class _SplitEncoder:
    """Takes the place of `Transformer.encode`, with the same arguments and the same result on every rank."""

    def __init__(self, transformer: Transformer, ranks: Ranks) -> None:
        self._transformer, self._ranks, self._group = transformer, ranks, ranks.group("cp")
        self._shares: dict[int, TokenShare] = {}
        """How the running pass's tokens are divided, by this rank's number of rows.

        There can be two, because the last layer computes outputs only for the tokens that the loss needs.
        """
        module: Any
        for name, module in transformer.named_sublayers():
            if hasattr(module, "drop") and ".experts." not in name:  # an expert has rows of its own
                module.drop = self._dropout
            if isinstance(module, Experts):
                module.route = partial(self._route, module.route)
                experts: Any = module.experts
                experts.register_forward_pre_hook(_route_after_experts)

    def __call__(self, embedded: Tensor, positions: Ints, layout: Layout, wanted: Ints) -> Tensor:
        transformer, num_ranks = self._transformer, self._ranks.degrees.cp
        tokens = TokenShare(np.arange(len(embedded)) % num_ranks, self._ranks)
        outputs = tokens
        if not np.array_equal(wanted, np.arange(len(embedded))):
            outputs = TokenShare(wanted % num_ranks, self._ranks, unlike_size=tokens.size)
        positions = np.pad(positions, (0, len(embedded) - len(positions)))
        layers = self._layer_calls(positions, layout, wanted, tokens, outputs)
        with self._dividing(tokens, outputs):
            hidden = tokens.take(embedded)
            hidden = transformer.before_layers(hidden if transformer.mapping is None else transformer.mapping(hidden))
            return outputs.gather(transformer.after_layers(transformer.run_layers(layers, hidden)))

    def _layer_calls(
        self, positions: Ints, layout: Layout, wanted: Ints, tokens: TokenShare, outputs: TokenShare
    ) -> list[partial[Tensor]]:
        """One process's calls, changed to take this rank's tokens and to attend with this rank's heads."""
        num_ranks, own_rank = self._ranks.degrees.cp, self._ranks.cp_index
        settings = self._transformer.attention_settings()
        heads = divide_heads(settings.heads, settings.kv_heads, num_ranks)
        settings = settings._replace(
            heads=len(heads.query[own_rank]),
            kv_heads=len(heads.key_value[own_rank]),
            mp_rank=settings.mp_rank * num_ranks + own_rank,
            mp_degree=settings.mp_degree * num_ranks,
        )
        query_exchanges = {share: HeadExchange(share, heads.query, self._group) for share in {tokens, outputs}}
        key_exchange = HeadExchange(tokens, heads.key_value, self._group)
        own_rotations: dict[Rotations | None, Rotations | None] = {None: None}
        calls = []
        for call in self._transformer.layer_calls(positions, layout, wanted, without_cache(layout), settings):
            keywords = dict(call.keywords)
            queries = tokens
            if keywords["wanted"] is not None:
                queries = outputs
                keywords["wanted"] = tensor(wanted[outputs.tokens] // num_ranks)
            whole = keywords["rotations"]
            if whole not in own_rotations:
                own_rotations[whole] = Rotations(whole.query.at(queries.tokens), whole.key.at(tokens.tokens))
            keywords["rotations"] = own_rotations[whole]
            keywords["attention"] = partial(_attend, keywords["attention"], query_exchanges[queries], key_exchange)
            calls.append(partial(self._run_layer, call.func, (tokens, outputs), **keywords))
        return calls

    def _run_layer(
        self, layer: Callable[..., Tensor], shares: tuple[TokenShare, ...], hidden: Tensor, **keywords: Any
    ) -> Tensor:
        with self._dividing(*shares):  # a recomputed layer runs again when its pass is over
            return layer(hidden, **keywords)

    @contextmanager
    def _dividing(self, *shares: TokenShare) -> Iterator[None]:
        outer, self._shares = self._shares, {share.size: share for share in shares}
        try:
            yield
        finally:
            self._shares = outer

    def _dropout(self, hidden: Tensor, rate: float, residual: Tensor | None = None) -> Tensor:
        """With this rank's rows of the mask that one process would draw."""
        if not rate or not self._shares:
            return kernels.dropout(hidden, rate, residual)
        share = self._shares[len(hidden)]
        factors = share.take(kernels.dropout(paddle.ones([share.num_tokens, hidden.shape[1]], hidden.dtype), rate))
        apply: Any = _Dropout.apply
        dropped: Tensor = hidden * factors if hidden.is_dist() else apply(hidden, factors)
        return dropped if residual is None else dropped + residual

    def _route(self, route: Callable[[Tensor], Routing], scores: Tensor) -> Routing:
        """The capacity and the balancing loss depend on the whole batch, so every rank routes all the tokens."""
        if not self._shares:
            return route(scores)
        share = self._shares[len(scores)]
        whole = route(share.gather(scores))
        return whole._replace(chosen=whole.chosen[share.tokens], weights=share.take(whole.weights))


class _Dropout(PyLayer):
    """A product with factors that are 0 or one scale. It keeps a byte for each, where Paddle would keep two floats."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, factors: Tensor) -> Tensor:
        ctx.save_for_backward(factors > 0)
        ctx.scale = factors.max()
        return hidden * factors

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (is_kept,) = ctx.saved_tensor()
        return grad * (is_kept.astype(grad.dtype) * ctx.scale), None


def _attend(
    attention: Attention,
    queries: HeadExchange,
    keys: HeadExchange,
    depth: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> Tensor:
    output = attention(depth, queries.to_own_heads(query), keys.to_own_heads(key), keys.to_own_heads(value))
    return queries.to_own_tokens(output)


def _route_after_experts(_experts: object, inputs: tuple[Tensor, Ints, Tensor]) -> tuple[Tensor, Ints, Tensor]:
    """Make the backward pass finish the experts before it starts on the router.

    Both may communicate with other ranks, so all ranks must take them in the same order, whichever experts ran.
    """
    hidden, chosen, weights = inputs
    hidden, weights = together(hidden, weights)
    return hidden, chosen, weights


def _split_cross_entropy(
    cross_entropy: Callable[[Head, Tensor, Ints, int], TokenLosses],
    ranks: Ranks,
    head: Head,
    hidden: Tensor,
    label_ids: Ints,
    vocab_size: int,
) -> TokenLosses:
    """Each rank computes the logits of some of the labels."""
    num_ranks = ranks.degrees.cp
    if len(label_ids) < num_ranks:
        return cross_entropy(head, hidden, label_ids, vocab_size)
    share = TokenShare(np.arange(len(label_ids)) % num_ranks, ranks)
    own_ids = label_ids[ranks.cp_index :: num_ranks]
    losses, num_correct = cross_entropy(head, share.take(hidden)[: len(own_ids)], own_ids, vocab_size)
    padded = paddle.concat([losses, paddle.zeros([1], losses.dtype)])[: share.size]
    return TokenLosses(share.gather(padded), all_reduce_sum(num_correct.reshape([1]), ranks.mesh("cp")).reshape([]))
