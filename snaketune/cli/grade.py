"""Grade rows that hold a gold `answer` and a model's `response`.

Each is written again as a JSON line, with `correct`, `outcome` and the `extracted` answer added.
Optional columns: `cut_off`, and `prompt`, which shows whether the response starts inside a
thinking block.
"""

import argparse
from pathlib import Path

from snaketune.config.data import text_encoding
from snaketune.evaluate.grade_file import grade_file
from snaketune.processes import available_cores

SECONDS_PER_RESPONSE = 10


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--input", type=Path, required=True, metavar="FILE")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE")
    parser.add_argument("--encoding", type=text_encoding, help="if not UTF-8, such as cp1252")


def main(args: argparse.Namespace) -> None:
    workers = min(8, available_cores())
    grade_file(args.input, args.output, workers, SECONDS_PER_RESPONSE, args.encoding)
