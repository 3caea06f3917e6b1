"""python -m snaketune.images.enter SCRIPT ARGUMENTS...

Become scripts/SCRIPT.py, running in the job's image.
"""

import os
import sys

from snaketune import command
from snaketune.images.container import Container


def main() -> None:
    script, *arguments = sys.argv[1:]
    container = Container.of_this_job()
    assert container
    words, environment = container.script(script, arguments)
    os.execvpe(words[0], words, environment)


if __name__ == "__main__":
    command.run(main)
