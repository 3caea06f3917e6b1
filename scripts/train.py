"""python scripts/train.py --config FILE --model DIR --samples DIR --output DIR

Train a LoRA adapter on what scripts/prepare.py wrote. The same command resumes a stopped run.
From the config it takes the seed and the `lora`, `train` and `cluster` sections.
"""

import argparse
from pathlib import Path

from snaketune import command
from snaketune.train.launch import launch_training


def by_hand() -> None:
    from snaketune.config.loading import load_config_file
    from snaketune.pipeline.by_hand import train_job

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, required=True)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--samples", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    config = load_config_file(args.config)
    launch_training(train_job(config, args.model, args.samples, args.output))


if __name__ == "__main__":
    command.run(by_hand, launch_training)
