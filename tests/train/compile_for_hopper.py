"""python compile_for_hopper.py

Compile each kernel at real sizes without a GPU, and print its name and its shared memory.
"""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from snaketune.train.kernels import attention, fp8, swiglu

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
    for key_heads, width in ((2, 128), (8, 192)):
        inputs = zeros(5, 8, width), zeros(5, key_heads, width), zeros(5, key_heads, 128)
        output, lses = attention.forward(*inputs, cu_seqlens, 0.1)
        attention.backward([output, *inputs, cu_seqlens, output, lses], 0.1)
    for rank, weights in ((8, torch.ones(5, 1)), (32, None)):
        wide = zeros(5, 2048)
        inputs = wide, wide, zeros(5, 2 * rank), zeros(2, 3, 2048, rank), weights, cu_seqlens
        swiglu.backward(list(swiglu.forward(*inputs)), list(inputs))
    choices = torch.zeros(5, 8, dtype=torch.long)
    fp8.quantise(zeros(5, 7168), torch.ones(2, 7168), choices[:, 0], None)
    codes, scales = fp8.quantise(zeros(5, 7168), None, None, choices)
    fp8.dequantise(fp8.transposed(codes), scales, 128, 128)


if __name__ == "__main__":
    main()
