"""The files that a model's code can see: what Python, sympy and numpy need, and no more.

They appear at the same paths on every machine, so that no output names a user's folders.
"""

import importlib.util
import os
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from snaketune.errors import UserError

PYTHON = "/python/bin/python3"

# Whole folders of libraries would show too much: conda's and Red Hat's hold site-packages. So a
# Python outside the sandbox loads all that the code may need, and says which files those were.
_LIST_LIBRARIES = """
import contextlib, ctypes, glob, sys
import numpy.fft, numpy.random, sympy

numpy.linalg.svd(numpy.eye(3) @ numpy.eye(3))  # Some builds load their BLAS on first use.
for module in glob.glob(glob.escape(sys.argv[1]) + "/lib-dynload/*.so"):
    if "_tkinter" not in module:
        with contextlib.suppress(OSError):
            ctypes.CDLL(module)

@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_char_p), ctypes.c_size_t, ctypes.c_void_p)
def show(address_and_name, size, data):
    sys.stdout.buffer.write(address_and_name[1] + b"\\0")
    return 0

ctypes.CDLL(None).dl_iterate_phdr(show, None)
"""


@dataclass(frozen=True)
class VisibleFiles:
    shown: dict[str, Path]  # By their paths in the sandbox.
    hidden: list[str]  # Folders within those, which are to look empty.


def visible_files() -> VisibleFiles:
    standard = Path(sysconfig.get_path("stdlib"))
    standard_inside = f"/python/{sys.platlibdir}/{standard.name}"
    packages = [_find_package(name) for name in ("sympy", "mpmath", "numpy")]
    packages += packages[-1].parent.glob("numpy.libs")
    shown = {PYTHON: Path(sys.executable), standard_inside: standard}
    shown |= {f"/packages/{folder.name}": folder for folder in packages}
    shown["/packages/snaketune/sandbox"] = Path(__file__).parent
    folders = [path.resolve() for path in shown.values()]
    for library in _with_aliases(_loaded_libraries(standard, packages)):
        if library.name.startswith("ld-"):
            # The interpreter names its loader by the whole path.
            shown[str(library)] = library
        elif not any(map(library.resolve().is_relative_to, folders)):
            shown[f"/libraries/{library.name}"] = library
    hidden = [f"{standard_inside}/{folder.name}" for folder in standard.glob("*-packages")]
    return VisibleFiles({inside: path.resolve() for inside, path in shown.items()}, hidden)


def _with_aliases(libraries: list[Path]) -> list[Path]:
    """A library is listed once, but conda's BLAS, for one, is asked for by three names."""
    files, folders = {path.resolve() for path in libraries}, {path.parent for path in libraries}
    links = sorted(path for folder in folders for path in folder.glob("lib*.so.*"))
    return [*(link for link in links if link.is_symlink() and link.resolve() in files), *libraries]


def _find_package(name: str) -> Path:
    if (spec := importlib.util.find_spec(name)) and spec.origin:
        return Path(spec.origin).resolve().parent
    raise UserError(f"A model's code needs {name}. Run `{sys.executable} -m pip install {name}`.")


def _loaded_libraries(standard: Path, packages: list[Path]) -> list[Path]:
    environment = {
        "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
        "PYTHONPATH": os.pathsep.join(str(folder.parent) for folder in packages),
        "OMP_NUM_THREADS": "1",
    }
    argv = [sys.executable, "-SPc", _LIST_LIBRARIES, str(standard)]
    done = subprocess.run(argv, env=environment, capture_output=True, check=False)
    if done.returncode:
        raise UserError(
            f"A model's code needs sympy and numpy, which {sys.executable} cannot import. Install "
            f"them again.\n{done.stderr.decode(errors='replace')[-1000:]}"
        )
    return [Path(name) for name in os.fsdecode(done.stdout).split("\0") if name.startswith("/")]
