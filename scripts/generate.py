"""python scripts/generate.py --model DIR --problems DIR --output DIR [--max-new-tokens N] ...

Write a model's replies to the problems that `scripts/prepare.py --problems --output DIR` made.
The same command again goes on where a killed one stopped.
"""

import argparse
from pathlib import Path

from snaketune import command
from snaketune.errors import UserError
from snaketune.evaluate.generation import gather, generate
from snaketune.files import hash_json, read_json
from snaketune.job import Job
from snaketune.processes import available_cores


def by_hand() -> None:
    from snaketune.store.local import describe_local

    args = parse_arguments()
    inputs = {"model": args.model, "problems": args.problems}
    if not (args.problems / "set.json").exists():
        raise UserError(f"{args.problems} is no output of scripts/prepare.py --problems.")
    read_json(args.model / "config.json")
    names = ("max_new_tokens", "batch_size", "samples", "temperature", "top_p", "seed")
    settings = {name: getattr(args, name) for name in (*names, "trust_remote_code")}
    settings["precision"] = args.precision or ("bf16" if args.gpus else "fp32")
    options = {"device": "gpu" if args.gpus else "cpu", "gpus": args.gpus}
    # Saved replies count only for the same model, problems and settings.
    digests = [describe_local(path, args.output / "state").digest for path in inputs.values()]
    state = args.output / "state" / hash_json([settings, digests])
    job = Job(inputs, settings, options, args.output, state, available_cores())
    generate(job)
    gather(job)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--problems", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--max-new-tokens", type=int, default=1024)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--samples", type=int, default=1)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--top-p", type=float, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gpus", type=int, default=0)
    parser.add_argument("--precision", choices=["bf16", "fp32"])
    parser.add_argument("--trust-remote-code", action="store_true")
    args = parser.parse_args()
    if min(args.max_new_tokens, args.batch_size, args.samples) < 1:
        parser.error("--max-new-tokens, --batch-size and --samples must be at least 1")
    if not (args.temperature >= 0 and 0 < args.top_p <= 1):
        parser.error("--temperature must be at least 0, and --top-p above 0 and at most 1")
    if args.samples > 1 and not args.temperature:
        parser.error("--samples needs a --temperature above 0")
    return args


if __name__ == "__main__":
    command.run(by_hand, generate, gather)
