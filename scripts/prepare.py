"""python scripts/prepare.py --model DIR_OR_ID --input FILE (--show | --output DIR)

Turn a data set into tokens with a loss mask. `--show` prints one JSON line for each sample:
`text` is all of it, and `trained` is what carries loss. With `--problems`, the input is an
evaluation set, and the lines hold each `prompt` and its gold `answer`.
"""

import argparse
import json
import tempfile
from itertools import chain
from pathlib import Path

from snaketune import command
from snaketune.config.data import text_encoding
from snaketune.data.chat import ChatFormat
from snaketune.data.encoding import Encoder
from snaketune.data.overlap import ProblemIndex, prepared_samples, report_overlap, source_samples
from snaketune.data.prepare import prepare
from snaketune.data.shapes import COLUMN_ROLES
from snaketune.data.source import Source
from snaketune.data.tokenizer import Tokenizer
from snaketune.errors import UserError
from snaketune.job import Job
from snaketune.sources.dataset_files import folder_files
from snaketune.store.step import Local
from snaketune.store.views import make_view, with_own_paths


def by_hand() -> None:
    args = parse_arguments()
    if not args.input.is_dir():
        run(args)
        return
    split = "test" if args.problems else "train"
    chosen = Local(str(args.input.absolute()), "", folder_files(args.input, None, None, split))
    with tempfile.TemporaryDirectory() as scratch:
        args.input = make_view(chosen, Path(scratch))
        try:
            run(args)
        except UserError as error:
            raise UserError(with_own_paths(str(error), [chosen], Path(scratch))) from None


def run(args: argparse.Namespace) -> None:
    tokenizer = Tokenizer(tokenizer_folder(args.model), args.trust_remote_code)
    chat = ChatFormat(tokenizer, {"system": args.system})
    source = {"name": "train", "columns": dict(args.column), "skip_bad_rows": args.skip_bad_rows}
    source["encoding"] = args.encoding
    if args.problems:
        from snaketune.evaluate.problems import build_problems

        problem_set = build_problems(chat, args.input, {"source": source, "instruction": None})
        if args.output:
            problem_set.write(args.output)
        for problem in problem_set.problems if args.show else ():
            print(json.dumps({"prompt": problem.prompt, "answer": problem.gold}))
    elif args.show:
        show(chat, Source(args.input, source), args.max_length)
    else:
        settings = {
            "sources": [source],
            "max_length": args.max_length,
            "validation_fraction": args.validation_fraction,
            "too_long": "drop",
            "drops_any_share": True,
            "duplicates": "keep",
        }
        prepare(chat, {"train": args.input}, settings, args.output)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--input", type=Path, required=True, help="a file, or a folder of files")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--show", action="store_true")
    action.add_argument("--output", type=Path)
    parser.add_argument("--problems", action="store_true")
    parser.add_argument("--column", type=column, action="append", default=[], metavar="ROLE=NAME")
    parser.add_argument("--encoding", type=text_encoding, help="if not UTF-8, such as cp1252")
    parser.add_argument("--system", help="the system prompt of samples that have none")
    parser.add_argument("--max-length", type=int, help="drop samples with more tokens")
    parser.add_argument("--validation-fraction", type=float, default=0.02)
    parser.add_argument("--skip-bad-rows", action="store_true")
    parser.add_argument("--trust-remote-code", action="store_true")
    args = parser.parse_args()
    if args.max_length is not None and args.max_length < 2:
        parser.error("--max-length must be at least 2")
    if not 0 <= args.validation_fraction < 1:
        parser.error("--validation-fraction must be at least 0 and under 1")
    return args


def column(typed: str) -> tuple[str, str]:
    role, _, name = typed.partition("=")
    if role not in COLUMN_ROLES or not name:
        raise argparse.ArgumentTypeError(f"write ROLE=NAME, with one of {', '.join(COLUMN_ROLES)}")
    return role, name


def tokenizer_folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    if Path(model).exists() or model.startswith(("/", ".", "~")):
        raise UserError(f"--model: {model} is no folder. Name the model's folder or its Hub id.")
    from snaketune.sources.hub import cache_tokenizer

    return cache_tokenizer(model)


def show(chat: ChatFormat, source: Source, max_length: int | None) -> None:
    decode = chat.tokenizer.decode
    for sample in Encoder(chat, max_length, "drop").encode(source):
        text, trained = sample.tokens.tolist(), sample.tokens[sample.trained].tolist()
        print(json.dumps({"text": decode(text), "trained": decode(trained)}))
    source.log_findings()


def work(job: Job) -> None:
    """The stage's three kinds of step differ in their inputs."""
    if "tokenizer" not in job.inputs:
        write_overlap(job)
    elif "problems" in job.inputs:
        write_problems(job)
    else:
        sets = sources(job, "sets", "sets/")
        excluded = ProblemIndex(sets) if sets else None
        prepare(chat_format(job), job.inputs, job.settings, job.output, excluded)


def write_overlap(job: Job) -> None:
    earlier = []
    if folders := [path for name, path in job.inputs.items() if name.startswith("earlier/")]:
        tokenizer = Tokenizer(job.inputs["decoder"], job.settings["trust_remote_code"])
        earlier = [prepared_samples(folder, tokenizer) for folder in folders]
    samples, sets = source_samples(sources(job, "sources")), sources(job, "sets", "sets/")
    report_overlap(samples, sets, job.output, chain(*earlier))


def write_problems(job: Job) -> None:
    from snaketune.evaluate.problems import build_problems

    problem_set = build_problems(chat_format(job), job.inputs["problems"], job.settings, job.cores)
    problem_set.write(job.output)


def sources(job: Job, setting: str, prefix: str = "") -> dict[str, Source]:
    listed = job.settings.get(setting, [])
    return {each["name"]: Source(job.inputs[prefix + each["name"]], each) for each in listed}


def chat_format(job: Job) -> ChatFormat:
    tokenizer = Tokenizer(job.inputs["tokenizer"], job.settings["trust_remote_code"])
    return ChatFormat(tokenizer, job.settings)


if __name__ == "__main__":
    command.run(by_hand, work)
