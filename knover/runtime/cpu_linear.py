"""A linear layer on a CPU. The products add to the bias and to each other in place, which Paddle's cannot."""

from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor

from knover.runtime import cpu_bfloat16, cpu_kernels, mkl
from knover.runtime.cpu_kernels import CpuOp, Inputs, as_array, empty
from knover.runtime.cpu_threads import for_row_blocks
from knover.runtime.tensors import Floats


class Form(NamedTuple):
    in_bfloat16: bool
    """Whether the products with `weight` round their factors. Those of an adapter never do."""
    is_transposed: bool = False
    """Whether `weight` is [outputs, inputs]."""
    lora_scale: float = 0.0


class Linear(CpuOp):
    """`hidden @ weight + bias + lora_scale * dropped @ lora_a @ lora_b`. `dropped` defaults to `hidden`."""

    @staticmethod
    def forward(
        ctx: Any,
        form: Form,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        lora_a: Tensor | None = None,
        lora_b: Tensor | None = None,
        dropped: Tensor | None = None,
    ) -> Tensor:
        ctx.form = form
        ctx.inputs = Inputs(hidden=hidden, weight=weight, bias=bias, lora_a=lora_a, lora_b=lora_b, dropped=dropped)
        hidden_factor = _factor(form, hidden)
        matrix = _matrix(form, weight)  # [inputs, outputs]
        result, output = empty(hidden.shape[0], matrix.shape[1])
        if bias is not None:
            shift = as_array(bias)
            for_row_blocks(lambda rows: np.copyto(output[rows], shift), output)
        _matmul(form, as_array(hidden_factor), matrix, output, adds=bias is not None)

        saved = {"weight": weight}
        if not weight.stop_gradient:
            saved["hidden"] = hidden_factor
        if lora_a is not None and lora_b is not None:
            lora_input = hidden if dropped is None else dropped
            low_rank = _product(as_array(lora_input), as_array(lora_a), form.lora_scale)  # [tokens, rank]
            mkl.matmul(as_array(low_rank), as_array(lora_b), output, adds=True)
            saved |= {"lora_input": lora_input, "low_rank": low_rank, "lora_a": lora_a, "lora_b": lora_b}
        ctx.saved_names = list(saved)
        ctx.save_for_backward(*saved.values())
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        form, inputs = ctx.form, ctx.inputs
        saved = dict(zip(ctx.saved_names, ctx.saved_tensor(), strict=True))
        output_grad, grad_factor = as_array(grad), as_array(_factor(form, grad))
        if inputs.has("lora_a"):
            low_rank_grad = as_array(_product(output_grad, as_array(saved["lora_b"]).T, form.lora_scale))

        def hidden_grad() -> Tensor:
            matrix = _matrix(form, saved["weight"])
            result, output = empty(len(output_grad), len(matrix))
            _matmul(form, grad_factor, matrix.T, output)
            if inputs.has("lora_a") and not inputs.has("dropped"):
                mkl.matmul(low_rank_grad, as_array(saved["lora_a"]).T, output, adds=True)
            return result

        def weight_grad() -> Tensor:
            first, second = as_array(saved["hidden"]), grad_factor
            if form.is_transposed:
                first, second = second, first
            result, output = empty(*saved["weight"].shape)
            _matmul(form, first.T, second, output)
            return result

        return inputs.grads(
            hidden=hidden_grad,
            weight=weight_grad,
            bias=lambda: cpu_kernels.column_sums(grad),
            lora_a=lambda: _product(as_array(saved["lora_input"]).T, low_rank_grad),
            lora_b=lambda: _product(as_array(saved["low_rank"]).T, output_grad),
            dropped=lambda: _product(low_rank_grad, as_array(saved["lora_a"]).T),
        )


def _factor(form: Form, matrix: Tensor) -> Tensor:
    return cpu_bfloat16.rounded(matrix) if form.in_bfloat16 else matrix


def _matrix(form: Form, weight: Tensor) -> Any:
    values = as_array(_factor(form, weight))
    return values.T if form.is_transposed else values


def _matmul(form: Form, first: Any, second: Any, out: Floats, adds: bool = False) -> None:
    if form.in_bfloat16:
        cpu_bfloat16.matmul(first, second, out, adds)
    else:
        mkl.matmul(first, second, out, adds=adds)


def _product(first: Floats, second: Floats, scale: float = 1.0) -> Tensor:
    result, output = empty(len(first), second.shape[1])
    mkl.matmul(first, second, output, scale)
    return result
