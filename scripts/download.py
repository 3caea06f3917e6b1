"""python scripts/download.py --model ID --output DIR [--revision REV] [--trust-remote-code]

Fetch the files that a Hub model needs, check their hashes, and lock its revision.
`--model builtin:tiny-deepseek` writes the tiny test model instead.
"""

import argparse
from pathlib import Path

from snaketune import command
from snaketune.builtin import catalogue
from snaketune.job import Job
from snaketune.sources.download import Download
from snaketune.sources.hub import Repo
from snaketune.sources.lock import locked_model
from snaketune.sources.model_files import without_code


def by_hand() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--revision")
    parser.add_argument("--trust-remote-code", action="store_true")
    args = parser.parse_args()
    if name := catalogue.named(args.model, catalogue.MODELS, "--model"):
        catalogue.write(name, None, args.output)
        return
    entry = locked_model(args.model, args.revision)
    names = entry["files"] if args.trust_remote_code else without_code(entry["files"])
    files = {name: entry["files"][name] for name in names}
    repo = Repo(args.model, "model", entry["commit"])
    Download(repo, files, args.output, args.output / ".download").run()


def planned_download(job: Job) -> Download:
    return Download(Repo(**job.options["repo"]), job.settings["files"], job.output, job.state)


def work(job: Job) -> None:
    if "builtin" in job.settings:
        catalogue.write(job.settings["builtin"], job.settings["split"], job.output)
    else:
        planned_download(job).run()


def finish(job: Job) -> dict[str, str]:
    return {} if "builtin" in job.settings else planned_download(job).hashes()


if __name__ == "__main__":
    command.run(by_hand, work, finish)
