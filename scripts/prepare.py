"""The same as `snaketune prepare`."""

import sys

from snaketune.cli import main

if __name__ == "__main__":
    main(["prepare", *sys.argv[1:]])
