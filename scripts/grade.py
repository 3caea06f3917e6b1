"""The same as `snaketune grade`."""

import sys

from snaketune.cli import main

if __name__ == "__main__":
    main(["grade", *sys.argv[1:]])
