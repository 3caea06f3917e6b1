"""python benchmarks/prepare.py --model DIR --text FILE [--samples 75000]

Time the preparation of samples, and take its peak memory, at a tenth of them and at all of them.
Samples of about 700 tokens are shuffled together from the sentences of FILE: JSON Lines with a
`solution` column, such as MATH-500. The peer is a loop over transformers' `apply_chat_template`.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from snaketune.data.tokenizer import Tokenizer
from snaketune.files import read_json
from snaketune.processes import available_cores

TOKENS_A_SAMPLE = 700
# Run by a new, small process: on Linux, a child's peak memory starts at its parent's size.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stderr=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
"""
PREPARE = """
import sys
from pathlib import Path
from snaketune.config.data import DataConfig
from snaketune.data.chat import ChatFormat
from snaketune.data.prepare import prepare
from snaketune.data.tokenizer import Tokenizer
model, data, output = map(Path, sys.argv[1:])
settings = DataConfig(train=str(data), duplicates="keep")
prepare(ChatFormat(Tokenizer(model)), {"train": data}, settings, None, output)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--samples", type=int, default=75_000)
    args = parser.parse_args()
    tokenizer = Tokenizer(args.model)
    rows = map(json.loads, args.text.read_text(encoding="utf-8").splitlines())
    sentences = [part + ". " for row in rows for part in row["solution"].split(". ")]
    sized = list(zip(sentences, map(len, tokenizer.encode(sentences)), strict=True))
    print(f"{available_cores()} cores")
    with tempfile.TemporaryDirectory() as scratch:
        data, output = Path(scratch, "samples.jsonl"), Path(scratch, "prepared")
        for count in (args.samples // 10, args.samples):
            write_samples(data, sized, count)
            command = [sys.executable, "-c", PREPARE, args.model, data, output]
            started = time.perf_counter()
            usage = subprocess.check_output([sys.executable, "-c", MEASURE, *command])
            seconds = time.perf_counter() - started
            cpu_seconds, megabytes = map(float, usage.split())
            made = read_json(output / "summary.json")["train"]
            print(
                f"{count:,} samples of {made['tokens'] / made['samples']:.0f} tokens: "
                f"{seconds:.1f} s, {cpu_seconds:.1f} CPU-s, peak {megabytes:.0f} MiB"
            )
            if count < args.samples:
                peer = peer_seconds(tokenizer, data)
                print(f"  the peer, without start-up, masks or output: {peer:.1f} s")


def write_samples(path: Path, sentences: list[tuple[str, int]], count: int) -> None:
    rng = random.Random(0)

    def text(tokens: int) -> str:
        parts = []
        while tokens > 0:
            sentence, size = rng.choice(sentences)
            parts.append(sentence)
            tokens -= size
        return "".join(parts)

    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            # The template and the last sentence's overshoot supply the rest.
            turns = {"user": text(40), "assistant": text(TOKENS_A_SAMPLE - 275)}
            messages = [{"role": role, "content": content} for role, content in turns.items()]
            file.write(json.dumps({"messages": messages}) + "\n")


def peer_seconds(tokenizer: Tokenizer, path: Path) -> float:
    started = time.perf_counter()
    with path.open(encoding="utf-8") as file:
        for line in file:
            tokenizer.published.apply_chat_template(json.loads(line)["messages"], tokenize=True)
    return time.perf_counter() - started


if __name__ == "__main__":
    main()
