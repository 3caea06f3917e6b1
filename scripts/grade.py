"""python scripts/grade.py --input FILE --output FILE

Grade rows that hold a gold `answer` and a model's `response`. Each is written again as a JSON
line, with `correct`, `outcome` and the `extracted` answer added. Optional columns: `cut_off`, and
`prompt`, which shows whether the response starts inside a thinking block.

With `--problems DIR`, the input and the output are folders: scripts/generate.py's replies, and
grades for scripts/compare.py.
"""

import argparse
from pathlib import Path

from snaketune import command
from snaketune.config.data import text_encoding
from snaketune.evaluate.grade_file import grade_file
from snaketune.evaluate.grading import grade_replies
from snaketune.evaluate.records import (
    GRADER,
    GRADES,
    REPLIES,
    ProblemSet,
    Reply,
    grader_versions,
    read_records,
    write_records,
)
from snaketune.files import write_json
from snaketune.job import Job
from snaketune.processes import available_cores


def by_hand() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--problems", type=Path)
    parser.add_argument("--encoding", type=text_encoding, help="if not UTF-8, such as cp1252")
    parser.add_argument("--seconds", type=float, default=10, help="CPU time for one reply")
    parser.add_argument("--cores", type=int, default=min(8, available_cores()))
    args = parser.parse_args()
    if not (0 < args.seconds < 1e6 and args.cores > 0):
        parser.error("--seconds and --cores must be above 0")
    if args.problems:
        inputs = {"replies": args.input, "problems": args.problems}
        work(Job(inputs, {"seconds": args.seconds}, {}, args.output, args.output, args.cores))
    else:
        grade_file(args.input, args.output, args.cores, args.seconds, args.encoding)


def work(job: Job) -> None:
    replies = read_records(job.inputs["replies"] / REPLIES, Reply)
    problem_set = ProblemSet.read(job.inputs["problems"])
    grades = grade_replies(problem_set, replies, job.cores, job.settings["seconds"])
    write_records(job.output / GRADES, grades)
    write_json(job.output / GRADER, grader_versions())


if __name__ == "__main__":
    command.run(by_hand, work)
