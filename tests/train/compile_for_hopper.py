"""python compile_for_hopper.py

Compile each kernel at real sizes without a GPU, and print its name and its shared memory.
"""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from snaketune.train.formats.fp8 import FP8
from snaketune.train.kernels import attention, delta_rule, fp8, grouped, latent, swiglu
from snaketune.train.kernels.groups import Sorting

real_run = triton.JITFunction.run


def only_compile(kernel, *arguments, warmup, **options):
    compiled = real_run(kernel, *arguments, warmup=True, **options)
    print(compiled.name, compiled.metadata.shared)


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def main():
    triton.JITFunction.run = only_compile
    hopper = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(hopper)
    cu_seqlens = torch.tensor([0, 3, 5], dtype=torch.int32)
    for key_heads, width, sinks, window in (
        (2, 64, zeros(8), 128),
        (2, 128, None, 0),
        (8, 192, None, 0),
        (4, 256, None, 1024),
        (1, 512, None, 0),
    ):
        v = zeros(5, key_heads, 128 if width == 192 else width)
        inputs, scoring = (zeros(5, 8, width), zeros(5, key_heads, width), v), (0.1, window, 0.0)
        output, lses = attention.forward(*inputs, cu_seqlens, sinks, *scoring)
        attention.backward([output, *inputs, cu_seqlens, output, lses], *scoring)
    q, kv, angles = zeros(5, 128, 192), zeros(5, 128, 256), (zeros(5, 32),) * 2
    saved = latent.forward(q, kv, zeros(5, 64), *angles, cu_seqlens, 0.1)
    latent.backward([saved[0], q, kv, *angles, cu_seqlens, *saved], 0.1)
    inputs = zeros(5, 8192), zeros(4, 8192), torch.zeros(5, dtype=torch.long), cu_seqlens
    output, *chunks = delta_rule.forward(*inputs, torch.zeros(5, 32), torch.zeros(5, 32), 16)
    delta_rule.backward([output, *inputs, *chunks], 16)
    for rank, weights, form in (
        (8, torch.ones(5, 1), [1.702, 0.0, 7.0, 1.0]),
        (32, None, [1.6, 0.07, 0.0, 0.0]),
    ):
        wide, factors = zeros(5, 2048), zeros(2, 3, 2048, rank)
        inputs = wide, wide, zeros(5, 2 * rank), factors, weights, cu_seqlens
        swiglu.backward(list(swiglu.forward(*inputs, form)), list(inputs), form)
    runs, thin = grouped.SortedRuns(cu_seqlens, Sorting.by(torch.zeros(5, 1))), zeros(5, 32)
    x, weight, factor = zeros(5, 2880), zeros(2, 2880, 2880), zeros(2, 32, 2880)
    runs.product([x], [weight], is_sorted=False, bias=zeros(2, 2880))
    runs.forward(x, factor)
    runs.product([x, x], [weight, weight], is_backward=True, update=(thin, factor))
    runs.outer(thin, x)
    x, weight, scales = x.to(FP8), weight.to(FP8), torch.ones(5, 1)
    runs.product([x], [weight], False, x_scales=[scales], weight_scales=torch.ones(2, 2880))
    runs.product([x, x], [weight, weight], x_scales=[scales] * 2, update=(thin, factor))
    choices = torch.zeros(5, 8, dtype=torch.long)
    fp8.quantise(zeros(5, 7168), torch.ones(2, 7168), choices.flatten(), choices)
    codes, scales = fp8.quantise(zeros(5, 7168), None, None, choices)
    fp8.dequantise(fp8.transposed(codes), scales, 128, 128)


if __name__ == "__main__":
    main()
