"""The overrides that the Python page of release 0.1.0 allows, and that its example does not show."""

import paddle

from knover.extend import (
    MODELS,
    TASKS,
    TOKENIZERS,
    NextSentencePrediction,
    NSPModel,
    Plato,
    SentencePieceTokenizer,
    Term,
)


def with_a_constant(terms):
    return terms | {"constant": Term(paddle.to_tensor(8.0), per="examples", weight=0.5)}


@MODELS.register("MyPlato")
class MyPlato(Plato):
    def forward(self, batch):
        return with_a_constant(super().forward(batch))


@MODELS.register("MyReranker")
class MyReranker(NSPModel):
    def forward(self, batch):
        return with_a_constant(super().forward(batch))


@TASKS.register("Percent")
class Percent(NextSentencePrediction):
    def predict(self, examples):
        return [fields | {"score": 100 * fields["score"]} for fields in super().predict(examples)]


@TOKENIZERS.register("Dotted")
class Dotted(SentencePieceTokenizer):
    def decode(self, ids):
        return super().decode(ids).replace(" ", "·")
