"""python benchmarks/weights_speed.py FOLDER [--deepseek-script inference/fp8_cast_bf16.py]

Time the cast, the merge and the export on R1-sized tensors, each beside its peers. FOLDER should
be on a RAM disk: the default size needs 90 GB there. Linux only. Exits 1 if a target is missed.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from judging import finish, judge
from weights_models import write_adapter, write_model

from snaketune import ROOT, files
from snaketune.processes import available_cores
from snaketune.weights.checkpoint import Checkpoint

SCRIPTS = ROOT / "scripts"
PARTS = ["core", "memory", "commands", "peft"]
PEFT_MERGE = """
import sys, peft, transformers
base, adapter, output = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="bfloat16")
peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(output)
"""


class Run(NamedTuple):
    seconds: float
    private_mib: float
    """The most anonymous memory that any one of its processes was seen to hold."""

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.private_mib:,.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--deepseek-script", type=Path, help="needs a GPU, and kernel.py beside it")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--experts", type=int, default=60)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    print(f"{available_cores()} cores", flush=True)
    for part in args.only:
        with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
            parts = {"core": one_core, "memory": memory, "commands": commands, "peft": beside_peft}
            parts[part](Path(scratch), args)
    finish()


def one_core(scratch: Path, args: argparse.Namespace) -> None:
    """Dequantising alone, in CPU time. Ours also reads the file and looks for NaN."""
    import torch
    from safetensors.torch import load_file

    torch.set_num_threads(1)
    model = Checkpoint(write_model(scratch / "fp8", 1, 2, 1))
    tensors = load_file(next(model.folder.glob("*.safetensors")))
    names = [name for name in model.names if ".experts." in name]

    def plain(name: str) -> torch.Tensor:
        weight, scale = tensors[name], tensors[f"{name}_scale_inv"]
        blocks = weight.float().view(len(scale), 128, -1, 128)
        return (blocks * scale[:, None, :, None]).view(weight.shape).bfloat16()

    def streamed(name: str) -> object:
        return list(model.weights[name].cast_strips())

    def rate(work: Callable[[str], object], name: str) -> float:
        started = time.thread_time()
        work(name)
        return tensors[name].numel() / (time.thread_time() - started) / 1e9

    if not all(torch.equal(plain(name), model.read(name)) for name in names):
        sys.exit("The cast differs from plain torch.")
    # In turns, so that a busy spell on the machine slows both.
    rates = [(rate(streamed, name), rate(plain, name)) for name in names * 5]
    ours, theirs = np.median(rates, axis=0)
    print(f"one core: ours {ours:.2f} GB/s of fp8, torch {torch.__version__} {theirs:.3f} GB/s")
    judge("cast against plain torch, per core", ours / theirs, least=10)


def memory(scratch: Path, args: argparse.Namespace) -> None:
    peaks: dict[str, list[float]] = {"cast": [], "merge": [], "export": []}
    for label, layers, shards in [("1 shard", 1, 1), ("10 shards", 10, 10), ("10× size", 10, 1)]:
        model = write_model(scratch / "fp8", layers, max(2, args.experts // 12), shards)
        adapter = write_adapter(scratch / "adapter", model)
        for name, command in our_commands(model, adapter, scratch / "out").items():
            peaks[name].append(timed(command).private_mib)
            shutil.rmtree(scratch / "out")
        figures = ", ".join(f"{name} {values[-1]:.0f} MiB" for name, values in peaks.items())
        print(f"{label}, {gigabytes(model)}: {figures}")
        shutil.rmtree(model)
    for name, values in peaks.items():
        judge(f"{name} memory at 10×, against 1×", max(values) / values[0], most=1.25)


def commands(scratch: Path, args: argparse.Namespace) -> None:
    model = write_model(scratch / "fp8", args.layers, args.experts, shards=4)
    adapter, output = write_adapter(scratch / "adapter", model), scratch / "out"
    print(f"model: {gigabytes(model)} of fp8")
    for name, command in our_commands(model, adapter, output).items():
        runs, copies = [], []
        for _ in range(args.repeats):
            remove(output)
            runs.append(timed(command))
            copies.append(copy_and_hash(output, scratch / "copy"))
        run, copy = statistics.median_high(runs), statistics.median_low(copies)
        print(f"{name}: {run}, writes {gigabytes(output)}; copy and hash {copy:.2f} s")
        print("  all:", *(f"{r.seconds:.2f}/{c:.2f}" for r, c in zip(runs, copies, strict=True)))
        judge(
            f"{name} against the copy", run.seconds / copy, most={"cast": 2, "merge": 6}.get(name)
        )
        judge(f"{name} private GiB", max(r.private_mib for r in runs) / 1024, most=1)
        if name == "cast" and args.deepseek_script:
            # Once on a small model, so that Triton's compilation is not held against it.
            small = write_model(scratch / "small", 1, 1, 1)
            timed(cast_command(args.deepseek_script, small, scratch / "warm-up"))
            theirs = timed(cast_command(args.deepseek_script, model, scratch / "theirs"))
            print(f"DeepSeek's script: {theirs}")
            print(f"  {identical_tensors(output, scratch / 'theirs')} tensors are identical")
            judge("cast against DeepSeek's script", theirs.seconds / run.seconds, least=3)
            remove(scratch / "theirs")


def beside_peft(scratch: Path, args: argparse.Namespace) -> None:
    """On one layer, and from bf16, because PEFT holds the model in memory."""
    model, bf16 = write_model(scratch / "fp8", 1, args.experts, shards=1), scratch / "bf16"
    adapter = write_adapter(scratch / "adapter", model)
    timed(cast_command(SCRIPTS / "cast.py", model, bf16))
    ours = timed(our_commands(bf16, adapter, scratch / "ours")["merge"])
    copy = copy_and_hash(scratch / "ours", scratch / "copy")
    theirs = timed(["-c", PEFT_MERGE, bf16, adapter, scratch / "theirs"])
    print(f"merge of {gigabytes(bf16)} of bf16: ours {ours}; PEFT {theirs}; copy {copy:.2f} s")
    judge("merge against PEFT", theirs.seconds / ours.seconds)


def our_commands(model: Path, adapter: Path, output: Path) -> dict[str, list[Path | str]]:
    merge: list[Path | str] = [SCRIPTS / "merge.py", "--base", model, "--adapter", adapter]
    return {
        "cast": cast_command(SCRIPTS / "cast.py", model, output),
        "merge": [*merge, "--output", output],
        "export": [*merge, "--output", output, "--dtype", "fp8"],
    }


def cast_command(script: Path, model: Path, output: Path) -> list[Path | str]:
    return [script, "--input-fp8-hf-path", model, "--output-bf16-hf-path", output]


def timed(arguments: list[Path | str]) -> Run:
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen([sys.executable, *arguments], stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error):
                for member in [process, *process.children()]:
                    sizes = member.memory_info()
                    peak = max(peak, sizes.rss - sizes.shared)
            time.sleep(0.03)
        seconds = time.perf_counter() - started
        if process.returncode:
            log.seek(0)
            raise subprocess.SubprocessError(log.read())
    return Run(seconds, peak / 2**20)


def copy_and_hash(source: Path, target: Path) -> float:
    """Seconds, with a thread per core and no start-up cost."""

    def copy(path: Path) -> str:
        digest, buffer = files.new_hash(), memoryview(bytearray(1 << 20))
        with path.open("rb") as reader, (target / path.name).open("wb") as writer:
            while size := reader.readinto(buffer):
                digest.update(buffer[:size])
                writer.write(buffer[:size])
            writer.flush()
            os.fsync(writer.fileno())
        return digest.hexdigest()

    target.mkdir()
    started = time.perf_counter()
    with ThreadPoolExecutor(available_cores()) as threads:
        list(threads.map(copy, source.glob("*.safetensors")))
    seconds = time.perf_counter() - started
    remove(target)
    return seconds


def identical_tensors(ours: Path, theirs: Path) -> int:
    shutil.copy(ours / "config.json", theirs)
    left, right = Checkpoint(ours).tensors, Checkpoint(theirs).tensors

    def is_identical(name: str) -> bool:
        strips = zip(left[name].strips(), right[name].strips(), strict=True)
        same = all(np.array_equal(a, b) for (_, a), (_, b) in strips)
        return same and left[name].spec == right[name].spec

    with ThreadPoolExecutor(available_cores()) as threads:
        if left.keys() != right.keys() or not all(threads.map(is_identical, left)):
            sys.exit("The cast differs from DeepSeek's.")
    return len(left)


def remove(folder: Path) -> None:
    """Freeing a RAM disk's pages on one core takes longer than the runs."""
    with ThreadPoolExecutor(available_cores()) as threads:
        list(threads.map(Path.unlink, folder.glob("*.safetensors")))
    shutil.rmtree(folder, ignore_errors=True)


def gigabytes(folder: Path) -> str:
    return f"{sum(path.stat().st_size for path in folder.glob('*.safetensors')) / 1e9:.1f} GB"


if __name__ == "__main__":
    main()
