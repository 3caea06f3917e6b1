"""The same as `snaketune cast`."""

import sys

from snaketune.cli import main

if __name__ == "__main__":
    main(["cast", *sys.argv[1:]])
