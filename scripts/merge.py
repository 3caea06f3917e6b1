"""The same as `snaketune merge`."""

import sys

from snaketune.cli import main

if __name__ == "__main__":
    main(["merge", *sys.argv[1:]])
