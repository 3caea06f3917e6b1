"""python scripts/preflight.py --config FILE --output DIR

Check this machine, or the Slurm allocation that it runs in, as training would. From the config it
takes the `cluster` section. The figures go to DIR/preflight.json.
"""

import argparse
import sys
from pathlib import Path

from snaketune import command
from snaketune.cluster.launch import launch_ranks
from snaketune.files import read_json
from snaketune.job import Job
from snaketune.preflight import figures
from snaketune.store.plan import Plan
from snaketune.store.product import Product


def check(job: Job) -> None:
    logs, job_file = job.state / "logs", job.state / "job.json"
    logs.mkdir(parents=True, exist_ok=True)
    job.write(job_file)
    program = ["-m", "snaketune.train.preflight_worker", str(job_file)]
    nodes, ranks = job.options["nodes"], job.options["ranks_per_node"]
    launch_ranks(program, nodes, ranks, job.cores, logs, job.inputs.get("packages"))


def show_figures() -> None:
    """For the terminal, which does not see what a Slurm job prints."""
    plan = Plan.read(Path(sys.argv[2]))
    for step in map(plan.step, plan.waits):
        if step.kind == "preflight":
            file = Product(plan.store, step.product).output / figures.FILE
            print(f"{figures.summary(read_json(file))}\nThe figures are in {file}")


def by_hand() -> None:
    from snaketune.config.loading import load_config_file
    from snaketune.pipeline.by_hand import training_cores
    from snaketune.pipeline.preflight_steps import options_for

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    config, output = load_config_file(args.config), args.output.absolute()
    check(Job({}, {}, options_for(config), output, output / "state", training_cores(config)))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--plan"] and "--step" not in sys.argv:
        command.run(show_figures)
    else:
        command.run(by_hand, check)
