"""bf16, fp16, tf32, use_amp and deterministic, resolved in one place."""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from knover.common.errors import UserError
from knover.config.job_options import PrecisionOptions
from knover.runtime.device import has_paddle, is_gpu, need_paddle

logger = logging.getLogger(__name__)

# Only GPU builds have these flags.
_TF32_FLAGS = ("FLAGS_cublas_allow_tf32", "FLAGS_cudnn_allow_tf32")
_DETERMINISM_FLAGS = {
    "FLAGS_embedding_deterministic": 1,  # the gradient of a table is otherwise summed by atomic adds
    "FLAGS_cudnn_deterministic": True,  # this also reaches the backward pass of flash attention
}


@dataclass(frozen=True)
class Abilities:
    """What a device can compute in."""

    float16: bool = False
    bfloat16: bool = False
    tf32: bool = False
    cpu_bfloat16: bool = False
    """A CPU's own instructions for bfloat16 products, which Paddle's autocast does not use."""


@dataclass(frozen=True)
class Precision:
    """Trained weights and optimiser state are always float32; `dtype` is what the products run in."""

    dtype: str = "float32"
    tf32: bool | None = None
    remarks: tuple[str, ...] = ()
    cpu_bfloat16: bool = False
    """Linear layers round their factors to bfloat16. All tensors stay float32."""

    def backward_pass(self) -> AbstractContextManager[Any]:
        """Layers that are recomputed must run as they first did. Paddle restores its own autocast, but not this."""
        if not self.cpu_bfloat16:
            return nullcontext()
        from knover.runtime import cpu_bfloat16

        return cpu_bfloat16.enabled()

    def autocast(self) -> AbstractContextManager[Any]:
        if self.dtype == "float32":
            return self.backward_pass()
        import paddle

        auto_cast: Any = paddle.amp.auto_cast
        context: AbstractContextManager[Any] = auto_cast(level="O1", dtype=self.dtype)
        return context


def resolve_precision(options: PrecisionOptions, device: Abilities) -> Precision:
    cpu_bfloat16 = options.bf16 == "true" and device.cpu_bfloat16
    if options.bf16 == "true" and not (device.bfloat16 or cpu_bfloat16):
        raise UserError("bf16=true, but this device cannot compute in bfloat16. Set bf16=auto to fall back.")
    if options.fp16 and not device.float16:
        raise UserError("fp16=true, but this device cannot compute in float16. Set use_amp=true to fall back.")

    wants_half = options.bf16 == "auto" or (options.use_amp and options.fp16 is None)
    remarks = []
    if options.bf16 in ("true", "auto") and device.bfloat16 and not options.fp16:
        dtype = "bfloat16"
    elif options.fp16 or (wants_half and options.fp16 is None and device.float16):
        dtype = "float16"
    else:
        dtype = "float32"
        if cpu_bfloat16:
            remarks.append("linear layers multiply in bfloat16")
        elif wants_half:
            asked_by = "bf16=auto" if options.bf16 == "auto" else "use_amp"
            remarks.append(f"{asked_by} falls back to it on this device")
    if options.tf32 is not None and not device.tf32:
        remarks.append("tf32 does not apply here")
    if options.amp_level == "O2" and dtype != "float32":
        # Paddle's O2 also casts norms, sums and the loss, which overflow, and recomputation does not repeat its casts.
        remarks.append("amp_level=O2 runs as O1, which keeps norms and the loss in float32")
    return Precision(dtype, options.tf32 if device.tf32 else None, tuple(remarks), cpu_bfloat16)


def gpu_flags(precision: Precision, deterministic: bool) -> dict[str, Any]:
    """The Paddle flags that a job sets on a GPU. For an option that is unset, Paddle's default stays."""
    flags: dict[str, Any] = {}
    if precision.tf32 is not None:
        flags |= dict.fromkeys(_TF32_FLAGS, precision.tf32)
    if deterministic:
        flags |= _DETERMINISM_FLAGS
    return flags


def device_abilities() -> Abilities:
    import paddle

    if paddle.get_device() == "cpu":
        from knover.runtime import cpu_bfloat16

        return Abilities(cpu_bfloat16=cpu_bfloat16.is_supported())
    is_ampere_or_later = paddle.device.cuda.get_device_capability()[0] >= 8
    return Abilities(paddle.amp.is_float16_supported(), paddle.amp.is_bfloat16_supported(), is_ampere_or_later)


def set_gpu_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Set those that this build of Paddle has, and return what they were."""
    import paddle

    known = {name: value for name, value in flags.items() if name in paddle.base.core.globals()}
    before: dict[str, Any] = paddle.get_flags(list(known))
    paddle.set_flags(known)
    return before


def products_use_tf32() -> bool:
    """Try one. TF32 keeps 10 bits of a factor's mantissa, so it rounds 1 + 2**-12 to 1."""
    import paddle

    factor = paddle.full([256, 256], 1 + 2**-12, "float32")
    return bool((factor @ paddle.ones([256, 256], "float32")).max().item() == 256)


def start_precision(options: PrecisionOptions) -> Precision:
    """Resolve the options for the current device, and set its flags."""
    if options.bf16 == "true":  # the only option for which a CPU has to be asked
        need_paddle()
    precision = resolve_precision(options, device_abilities() if has_paddle() else Abilities())
    if is_gpu():
        set_gpu_flags(gpu_flags(precision, options.deterministic))
    remarks = list(precision.remarks)
    if precision.tf32 is not None:
        is_on = products_use_tf32()  # a flag does not prove it: the build or NVIDIA_TF32_OVERRIDE may decide
        remarks.append("tf32 is on" if is_on else "tf32 is off")
        if is_on != precision.tf32:
            logger.warning("The option tf32 has no effect here. Check NVIDIA_TF32_OVERRIDE, and run knover doctor.")
    logger.info(f"Precision: {'; '.join([precision.dtype, *remarks])}.")
    return precision
