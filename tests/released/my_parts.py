import re

from knover.extend import MODELS, TASKS, TOKENIZERS, DialogGeneration, SentencePieceTokenizer, Term, UnifiedTransformer


@MODELS.register("Cautious")
class Cautious(UnifiedTransformer):
    """Adds a penalty on large hidden states."""

    def forward(self, batch):
        states = self.label_states(batch)
        penalty = Term(states.square().mean(axis=1).sum(), per="labels", weight=0.01)
        return self.language_terms(states, batch) | {"state_size": penalty}


@TASKS.register("Shouting")
class Shouting(DialogGeneration):
    def predict(self, examples):
        return [fields | {"response": fields["response"].upper()} for fields in super().predict(examples)]


@TOKENIZERS.register("NoDigits")
class NoDigits(SentencePieceTokenizer):
    def encode(self, text):
        return super().encode(re.sub(r"\d", "0", text))
