"""On PYTHONPATH, this slows jobs down while the file `held` is in the work folder.

Tiny jobs are otherwise over before a test can interrupt them. Each unit of work is noted in
`units`.
"""

import os
import sys
import time
from itertools import chain, repeat
from pathlib import Path


def pace(owner, name, unit, pauses):
    real = getattr(owner, name)

    def paced(self, *arguments):
        result = real(self, *arguments)
        with Path("units").open("a") as file:
            file.write(f"{unit(self, *arguments)} {os.getpid()}\n")
        until = time.monotonic() + next(pauses)
        while Path("held").exists() and time.monotonic() < until:
            time.sleep(0.1)
        return result

    setattr(owner, name, paced)


command = " ".join(sys.orig_argv)
if "--step train" in command or " -u -m snaketune.train.worker" in command:
    from snaketune.train.metrics import Metrics

    pace(Metrics, "add", lambda _, row: row["step"], repeat(3))
elif "--step generate" in command:
    from snaketune.evaluate.journal import Journal

    pace(Journal, "add", lambda journal, replies: replies[0].problem, repeat(600))
elif "--step cast" in command:
    from snaketune.weights.writing.shards import Shard

    pace(Shard, "write", lambda shard, *_: shard.name, chain([0], repeat(600)))
