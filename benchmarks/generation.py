"""python benchmarks/generation.py [--requests 256] [--batch-size 32] [--layers 32] [--device gpu]

Time generation against transformers' batched `generate` in input order. The model has the shape
of Llama 3.1 8B and random weights, so reply lengths are forced: log-normal, the same for both.
"""

import argparse
import math
import random
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from judging import finish, judge
from model_sizes import LLAMA_8B
from torch.nn.attention import sdpa_kernel

from snaketune.command import log_to_stderr
from snaketune.devices import ATTENTION_KERNELS, pick_device
from snaketune.evaluate.decoding import Decoder
from snaketune.evaluate.generation import group_requests
from snaketune.evaluate.records import CompletionRequest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--median-reply", type=int, default=200)
    parser.add_argument("--sigma", type=float, default=0.6)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    args = parser.parse_args()
    log_to_stderr()
    device = pick_device(args.device)
    model = random_model(args.layers, device)
    requests = draw_requests(args.requests, args.median_reply, args.sigma)
    lengths = [request.max_new_tokens for request in requests]
    name = torch.cuda.get_device_name() if args.device == "gpu" else "CPU"
    print(f"{name}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{len(lengths)} replies, {sum(lengths):,} tokens, the longest {max(lengths)}")

    # Loads the kernels. Our time still includes capturing the CUDA graphs.
    plain(model, draw_requests(args.batch_size, 4, 0), args.batch_size)
    seconds = {}
    for run in (ours, plain):
        seconds[run] = timed(run, model, requests, args.batch_size)
        print(f"{run.__name__}: {seconds[run]:.1f} s, {sum(lengths) / seconds[run]:,.0f} tokens/s")
    judge("times as fast", seconds[plain] / seconds[ours], least=2)
    finish()


def random_model(layers: int, device: torch.device) -> Any:
    sizes = LLAMA_8B | {"num_hidden_layers": layers, "max_position_embeddings": 8192}
    config = transformers.AutoConfig.for_model(**sizes, eos_token_id=None)
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def draw_requests(count: int, median_reply: int, sigma: float) -> list[CompletionRequest]:
    rng = random.Random(0)

    def length(median: int, spread: float) -> int:
        return min(2048, math.ceil(rng.lognormvariate(math.log(median), spread)))

    prompts = [rng.choices(range(LLAMA_8B["vocab_size"]), k=length(100, 0.4)) for _ in range(count)]
    return [
        CompletionRequest(index, 0, "", prompt, index, length(median_reply, sigma))
        for index, prompt in enumerate(prompts)
    ]


def ours(model: Any, requests: list[CompletionRequest], batch_size: int) -> None:
    decoder = Decoder(model, batch_size, has_ended=lambda tokens: False)
    replies = [
        each for group in group_requests(requests, batch_size) for each in decoder.run(group)
    ]
    assert len(replies) == len(requests)
    assert all(len(tokens) == request.max_new_tokens for request, tokens in replies)


def plain(model: Any, requests: list[CompletionRequest], batch_size: int) -> None:
    for start in range(0, len(requests), batch_size):
        batch = requests[start : start + batch_size]
        width = max(len(request.tokens) for request in batch)
        longest = max(request.max_new_tokens for request in batch)
        padded = [[-1] * (width - len(request.tokens)) + request.tokens for request in batch]
        ids = torch.tensor(padded, device=model.device)
        # The peer gets our choice of attention kernels too, so that the choice is no advantage.
        with sdpa_kernel(ATTENTION_KERNELS):
            output = model.generate(
                ids.clamp(min=0),
                attention_mask=(ids >= 0).long(),
                max_new_tokens=longest,
                do_sample=False,
                pad_token_id=0,
            )
        assert len(output[0].tolist()) == width + longest


def timed(run: Callable[..., None], *arguments: Any) -> float:
    """Both runs end by reading tokens back, which waits for the GPU."""
    started = time.perf_counter()
    run(*arguments)
    return time.perf_counter() - started


if __name__ == "__main__":
    main()
