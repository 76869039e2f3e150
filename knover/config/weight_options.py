"""Options that say how frozen weights are held in memory."""

from dataclasses import dataclass

from knover.config.jobs import MODEL_JOBS
from knover.config.schema import option

_DTYPE_WORDS = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class WeightFormat:
    dtype: str = "float32"
    quantization: str | None = None
    """int8 or nf4, for the layers' matrices. The other large matrices have `dtype`."""

    @property
    def is_float32(self) -> bool:
        return self.dtype == "float32" and self.quantization is None

    def __str__(self) -> str:
        if self.quantization:
            return f"{self.quantization} in the layers, and {self.dtype} in the token table and the output layer"
        return self.dtype


@dataclass(frozen=True)
class WeightOptions:
    """Frozen weights"""

    JOBS = MODEL_JOBS

    weight_dtype: str = option(
        "auto",
        "The type that frozen weights are held in: a LoRA base, or the model in any job but training. "
        "auto: the type that products run in, or bfloat16 beside a quantised base.",
        choices=("auto", "float32", "bfloat16", "float16"),
        words=_DTYPE_WORDS,
    )
    load_in_8bit: bool = option(False, "Hold the layers' frozen matrices in 8 bits. Training needs lora_rank.")
    load_in_4bit: bool = option(False, "Hold the layers' frozen matrices in 4 bits (QLoRA). Training needs lora_rank.")

    @property
    def quantization(self) -> str | None:
        if self.load_in_4bit:
            return "nf4"
        if self.load_in_8bit:
            return "int8"
        return None

    @property
    def asks_for_narrow_weights(self) -> bool:
        return self.quantization is not None or self.weight_dtype in ("bfloat16", "float16")

    def weight_format(self, compute_dtype: str) -> WeightFormat:
        if self.weight_dtype != "auto":
            return WeightFormat(self.weight_dtype, self.quantization)
        if self.quantization and compute_dtype == "float32":
            # In float32, a large vocabulary would take more memory than all the quantised layers.
            return WeightFormat("bfloat16", self.quantization)
        # Autocast would round a float32 weight to this type at every call, and move twice the bytes to do so.
        return WeightFormat(compute_dtype, self.quantization)


QUANTIZATION_OPTIONS = {"int8": "load_in_8bit", "nf4": "load_in_4bit"}
