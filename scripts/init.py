"""snaketune init DIR [--preset NAME]

Make a work folder with a config, the Slurm profile and a Snakefile. In a folder that has them, it
adds what is missing, renews the editor's schema, and changes nothing else.
"""

import argparse
import shlex
from pathlib import Path

from snaketune import command
from snaketune.config.new_folder import create, presets
from snaketune.config.work_folder import DEFAULT_FILE


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--preset", metavar="NAME", help=f"{', '.join(presets())}; default: demo")
    args = parser.parse_args()
    for path in create(args.folder, args.preset):
        print(f"wrote {path}")
    print(
        f"\nEdit {DEFAULT_FILE}, and for a cluster slurm/site.yaml. Then:\n"
        f"  cd {shlex.quote(str(args.folder))}\n"
        "  snakemake --cores all all         # on this machine\n"
        "  snakemake --profile slurm all     # on Slurm"
    )


if __name__ == "__main__":
    command.run(main)
