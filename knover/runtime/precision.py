"""bf16, fp16, tf32 and use_amp, resolved in one place."""

import logging
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from knover.common.errors import UserError
from knover.config.job_options import PrecisionOptions

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Abilities:
    float16: bool = False
    bfloat16: bool = False
    tf32: bool = False


@dataclass(frozen=True)
class Precision:
    """Weights and optimiser state are always float32; `dtype` is what the products run in."""

    dtype: str = "float32"
    tf32: bool | None = None
    remarks: tuple[str, ...] = ()

    def autocast(self) -> AbstractContextManager[Any]:
        if self.dtype == "float32":
            return nullcontext()
        import paddle

        auto_cast: Any = paddle.amp.auto_cast
        context: AbstractContextManager[Any] = auto_cast(level="O1", dtype=self.dtype)
        return context


def resolve_precision(options: PrecisionOptions, device: Abilities) -> Precision:
    if options.bf16 == "true" and not device.bfloat16:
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
        if wants_half:
            remarks.append(f"{'bf16=auto' if options.bf16 == 'auto' else 'use_amp'} falls back to it on this device")
    if options.tf32 is not None:
        remarks.append(f"tf32 is {'on' if options.tf32 else 'off'}" if device.tf32 else "tf32 does not apply here")
    if options.amp_level == "O2" and dtype != "float32":
        # Paddle's O2 also casts norms, sums and the loss, which overflow, and recomputation does not repeat its casts.
        remarks.append("amp_level=O2 runs as O1, which keeps norms and the loss in float32")
    return Precision(dtype, options.tf32 if device.tf32 else None, tuple(remarks))


def start_precision(options: PrecisionOptions) -> Precision:
    import paddle

    abilities = Abilities()
    if paddle.get_device() != "cpu":
        is_ampere_or_later = paddle.device.cuda.get_device_capability()[0] >= 8
        abilities = Abilities(paddle.amp.is_float16_supported(), paddle.amp.is_bfloat16_supported(), is_ampere_or_later)
    precision = resolve_precision(options, abilities)
    if precision.tf32 is not None:
        paddle.base.core.set_cublas_switch(precision.tf32)
        paddle.base.core.set_cudnn_switch(precision.tf32)
    logger.info(f"Precision: {'; '.join([precision.dtype, *precision.remarks])}.")
    return precision
