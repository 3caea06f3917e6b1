"""Run our commands in processes of their own, as a user would."""

import subprocess
import sys

import psutil


def script_words(name, *arguments):
    return [sys.executable, "-m", "snaketune", name, *arguments]


def script(name, *arguments, **options):
    return _run(script_words(name, *arguments), **options)


def snaketune(*words, **options):
    return _run([sys.executable, "-m", "snaketune", *words], **options)


def printed(done):
    """The output of a command that must have succeeded."""
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _run(words, **options):
    return subprocess.run(words, capture_output=True, text=True, check=False, **options)
