"""The same as `snaketune report`."""

import sys

from snaketune.cli import main

if __name__ == "__main__":
    main(["report", *sys.argv[1:]])
