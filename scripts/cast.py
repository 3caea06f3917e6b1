"""python scripts/cast.py --input-fp8-hf-path IN --output-bf16-hf-path OUT

Write an fp8 model as bf16, on the CPU. If interrupted, the same command resumes.
"""

import argparse
from pathlib import Path

from snaketune import command
from snaketune.processes import available_cores
from snaketune.weights import cast


def by_hand() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument(
        "--input-fp8-hf-path", type=Path, required=True, metavar="IN", help="the model's folder"
    )
    parser.add_argument(
        "--output-bf16-hf-path", type=Path, required=True, metavar="OUT", help="a new folder"
    )
    parser.add_argument("--cores", type=int, default=available_cores(), help="default: all")
    args = parser.parse_args()
    cast.cast(args.input_fp8_hf_path, args.output_bf16_hf_path, args.cores)


if __name__ == "__main__":
    command.run(by_hand, cast.work, cast.finish)
