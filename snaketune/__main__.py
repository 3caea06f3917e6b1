"""`snaketune NAME ...` runs scripts/NAME.py."""

import ast
import os
import sys
import textwrap
from pathlib import Path

from snaketune import ROOT, __version__
from snaketune.errors import did_you_mean


def main() -> None:
    scripts = {path.stem: path for path in sorted((ROOT / "scripts").glob("*.py"))}
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("--help", "-h"):
        print("usage: snaketune COMMAND [--help] ...\n")
        for command, path in scripts.items():
            print(f"  {command:<15}{_summary(path)}")
        print("\nThe pipeline itself runs with `snakemake --cores N all` in a work folder.")
    elif name == "--version":
        print(f"snaketune {__version__}")
    elif name in scripts:
        # A process of its own, since a script's workers import it again by its path.
        search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        words = [sys.executable, str(scripts[name]), *arguments]
        os.execve(sys.executable, words, os.environ | {"PYTHONPATH": search_path})
    else:
        print(
            f"error: there is no command '{name}'. {did_you_mean(name, scripts)}", file=sys.stderr
        )
        sys.exit(2)


def _summary(script: Path) -> str:
    """The first sentence after the usage line of a script's docstring."""
    paragraphs = (ast.get_docstring(ast.parse(script.read_bytes())) or "").split("\n\n")
    text = " ".join("".join(paragraphs[1:2]).split())
    return textwrap.shorten(text.partition(". ")[0].removesuffix("."), 82, placeholder=" ...")


if __name__ == "__main__":
    main()
