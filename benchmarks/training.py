"""python benchmarks/training.py [--cases CASE...] [--profiles FOLDER]

Time the product's training step, optimiser included, beside transformers with PEFT, on one GPU.
training_models.py has the cases, which are sized for an H200. Exits 1 if a target is missed.

A case's contenders compile at once, each in a process of its own, and are then timed in turn. Allow
five minutes for each case.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
import traceback
from importlib.util import find_spec
from math import nan
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from judging import finish, judge, judge_predictions

PEERS = ["eager", "liger", "compiled", "compiled-experts"]
# Our bf16 step, with one of our kernels replaced by what PyTorch has.
ABLATIONS = ["no-attention", "no-latent", "no-swiglu", "no-grouped"]
# Each of ours that rounds the frozen weights, with the peers that round them alike.
ALIKE = {"fp8": ["compiled-torchao"], "nf4": ["eager-bnb", "liger-bnb", "compiled-bnb"]}
_ROUNDED = ["nf4", *ALIKE["fp8"], *ALIKE["nf4"]]
SETUPS = {
    "gpt-oss": [*PEERS, "bf16", "no-grouped"],
    "qwen-moe": [*PEERS, "bf16", "no-grouped"],
    "qwen": [*PEERS[:3], "bf16"],
    "gemma": [*PEERS[:3], "bf16"],
    "dense": [*PEERS[:3], "bf16", "no-attention", "no-swiglu", "fp8", *_ROUNDED],
    "layers": ["eager", "compiled", "bf16", *ABLATIONS, "fp8"],
    "rank": ["bf16"],
}
_WITH_EXPERTS = ("gpt-oss", "qwen-moe", "layers")
Results = dict[str, dict[str, Any]]


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--cases", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--without", nargs="+", default=[], help="set-ups to leave out")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--profiles", type=Path, help="write each kernel's time to this folder")
    parser.add_argument("--no-checks", action="store_true", help="skip gradients and loss curves")
    args = parser.parse_args()
    for package, word in (
        ("liger_kernel", "liger"),
        ("bitsandbytes", "bnb"),
        ("torchao", "torchao"),
    ):
        if not find_spec(package):
            print(f"{package} is not installed, so its peers are left out.")
            args.without += [setup for setup in SETUPS["dense"] if word in setup]
    for package in ("fla", "causal_conv1d"):
        if not find_spec(package):
            print(f"{package} is not installed, so Qwen3.5's peers are slower than they could be.")
    results: Results = {}
    for case in args.cases:
        contenders = [(case, setup) for setup in SETUPS[case] if setup not in args.without]
        results |= run_all(contenders, args, lora_contender)
        judge_case(case, results)
    finish()


def run_all(contenders: list[tuple[str, str]], args: argparse.Namespace, build: Any) -> Results:
    """`build` gives a contender, in its own process."""
    context, lines = multiprocessing.get_context("spawn"), {}
    lock = context.RLock()
    for case, setup in contenders:
        lines[f"{case} {setup}"], theirs = context.Pipe()
        context.Process(target=contend, args=(build, case, setup, args, theirs, lock)).start()
        theirs.close()
    results = {name: receive(line) for name, line in lines.items()}
    for name, line in lines.items():
        if "error" not in results[name]:
            line.send("measure")
            results[name] |= receive(line)
        print(f"{name}: {json.dumps(results[name], default=str)}", flush=True)
    working = {name: line for name, line in lines.items() if "error" not in results[name]}
    for line in working.values():
        line.send("check")
    for name, line in working.items():
        if accuracy := receive(line):
            results[name] |= accuracy
            print(f"{name}: {json.dumps(accuracy)}", flush=True)
    return results


def receive(line: Connection) -> dict[str, Any]:
    try:
        return line.recv()
    except EOFError:
        return {"error": "the process ended"}


def lora_contender(case: str, setup: str, folder: Path, args: argparse.Namespace) -> Any:
    import torch
    from training_models import CASES
    from training_runs import Contender

    return Contender(CASES[case], setup, folder, torch.device("cuda", 0))


def contend(
    build: Any, case: str, setup: str, args: argparse.Namespace, line: Connection, lock: Any
) -> None:
    import torch
    from training_runs import tune_in_turn

    tune_in_turn(lock)
    checks = case != "rank" and setup in ("bf16", "fp8") and not args.no_checks
    # A step of the whole rank takes as long as fifteen of the others.
    steps = min(2, args.steps) if case == "rank" else args.steps
    try:
        with tempfile.TemporaryDirectory() as folder:
            contender = build(case, setup, Path(folder), args)
            contender.warm_up()
            is_gpu = contender.device.type == "cuda"
            line.send({"card": torch.cuda.get_device_name() if is_gpu else "cpu"})
            line.recv()
            figures = contender.measure(
                steps, args.profiles and args.profiles / f"{case}-{setup}.txt"
            )
            contender.release()
            line.send(figures)
            line.recv()
            line.send(contender.check() if checks else {})
    except Exception as error:
        traceback.print_exc(file=sys.stderr)
        line.send({"error": repr(error)[:300]})


def judge_case(case: str, results: Results) -> None:
    own = {name.split()[1]: found for name, found in results.items() if name.split()[0] == case}
    print(case)
    judge("contenders that failed", sum("error" in found for found in own.values()), most=0)
    own = {setup: found for setup, found in own.items() if "error" not in found}
    if not (ours := own.get("bf16")):
        return
    if peers := [found["rate"] for setup, found in own.items() if setup in PEERS]:
        least = 1.8 if case in _WITH_EXPERTS else 1
        judge(f"{case}: against the best peer", ours["rate"] / max(peers), least=least)
        if "compiled-experts" in own:
            offered = (own[setup]["rate"] for setup in PEERS[:3] if setup in own)
            judge(
                f"{case}: against the best unpatched peer", ours["rate"] / max(offered, default=nan)
            )
        if fp8 := own.get("fp8"):
            least = 1.6 if case == "dense" else 3
            judge(f"{case}: fp8 against the best bf16 peer", fp8["rate"] / max(peers), least=least)
    for setup, alike in ALIKE.items():
        if setup in own and (rates := [own[peer]["rate"] for peer in alike if peer in own]):
            judge(f"{case}: {setup} against its like", own[setup]["rate"] / max(rates), least=1)
    for setup in sorted(own.keys() & ABLATIONS):
        judge(f"{case}: against {setup}", ours["rate"] / own[setup]["rate"])
    if fp8 := own.get("fp8"):
        wanted = 1.2 if case == "dense" else None
        judge(f"{case}: fp8 compute against our bf16", fp8["rate"] / ours["rate"], least=wanted)
    if "gradient_error" in ours:
        excess = ours["gradient_error"] / ours["plain_gradient_error"]
        judge(f"{case}: gradient error against plain bf16's", excess, most=1.25)
    if fp8 and "last_losses" in fp8:
        # The loss curve alone would not notice gradients that lack a term.
        judge(f"{case}: gradient error with fp8 compute", fp8["gradient_error"], most=0.5)
        gap = abs(fp8["last_losses"] / ours["last_losses"] - 1)
        judge(f"{case}: fp8's last losses against bf16's, in %", 100 * gap, most=2)
    judge_predictions(case, ours)
    if case == "rank":
        judge("rank: GiB left free", ours["free_gib"], least=10)
        if rate := results.get("layers bf16", {}).get("rate"):
            judge("rank: rate per layer against four's", ours["rate"] * 61 / (rate * 4), least=0.8)


if __name__ == "__main__":
    main()
