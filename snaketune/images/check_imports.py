"""python3 -m snaketune.images.check_imports IMAGE MODULE,... COMMAND...

Inside a user's own image: become COMMAND, or say what the image lacks. An old Python can run this.
"""

import os
import platform
import sys
from importlib.util import find_spec

_OLDEST_PYTHON = (3, 11)


def main() -> None:
    image, modules, *command = sys.argv[1:]
    lacks = [name for name in modules.split(",") if not find_spec(name)]
    if sys.version_info < _OLDEST_PYTHON:
        lacks = [f"Python 3.11 or newer (it has {platform.python_version()})"]
    if lacks:
        sys.exit(
            f"error: the image {image} lacks {', '.join(lacks)}. Install envs/main.txt in it, "
            "or give this stage another image."
        )
    os.execvp(command[0], command)


if __name__ == "__main__":
    main()
