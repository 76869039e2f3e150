"""A plugin that registers with keywords, as the architecture page of release 0.1.0 shows."""

from knover.extend import MODELS, UnifiedTransformer


@MODELS.register("MyModel", task="DialogGeneration", metrics={"lm_loss": "", "ppl": "", "acc": ""})
class MyModel(UnifiedTransformer): ...
