"""PYTHONPATH=tests python -m campaign [--seed N] [--kills N] [--short]

Break the tiny DeepSeek pipeline in every way that we can, and check that the same command then
ends with the unbroken run's adapter, weights, replies and scores. It needs Linux's user
namespaces, in which it mounts a small disk.
"""

import argparse
import os
import resource
import shutil
import signal
import sys
import tempfile
from itertools import count
from pathlib import Path

from campaign.faults import Campaign
from sources.fake_hub import FakeHub

KILLS_PER_RUN = 10
OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]


def full(campaign, kills):
    with campaign.new_run("disk", small_disk=True) as run:
        kinds = ["download", "cast", "prepare", "train", "merge", "generate", "report"]
        campaign.fill_disk(run, kinds)
    with campaign.new_run("download") as run:
        campaign.cut_download(run, until_it_gives_up=True)
    with campaign.new_run("corrupt-early") as run:
        campaign.corrupt_before_training(run)
        campaign.check_recovery(run)
        for kind, target in {"download": "download", "cast": "cast", "merge": "all"}.items():
            campaign.corrupt_finished(run, kind, target)
    for number in count():
        with campaign.new_run(f"kills-{number}") as run:
            kills -= campaign.kill(run, min(kills, KILLS_PER_RUN))
        print(f"{kills} kills to go", flush=True)
        if not kills:
            break


def short(campaign):
    """Each kind of fault, in one run."""
    with campaign.new_run("all", small_disk=True) as run:
        campaign.cut_download(run, until_it_gives_up=False)
        campaign.fill_disk(run, ["cast"])
        campaign.kill(run, 4)
        campaign.check_recovery(run)
        campaign.corrupt_finished(run, "merge", "all")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--short", action="store_true")
    parser.add_argument("--mounts-are-ours", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.mounts_are_ours:
        os.execvp("unshare", [*OWN_MOUNTS, *sys.orig_argv, "--mounts-are-ours"])

    folder, hub = Path(tempfile.mkdtemp(prefix="campaign-")).resolve(), FakeHub()
    print(f"Working in {folder}, which is kept if something fails.", flush=True)
    for name in ("HF_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE"):
        os.environ.pop(name, None)
    os.environ |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder / "hub-home")}
    # On a busy machine, threads that spin while they wait make torch many times slower.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # A shell's background job ignores Ctrl-C, and the pipeline would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    campaign = Campaign(folder, hub, args.seed)
    campaign.run_unbroken()
    if args.short:
        short(campaign)
    else:
        full(campaign, args.kills)
    for title, counts in campaign.tally.items():
        each = ", ".join(f"{name} {number}" for name, number in counts.most_common())
        print(f"{title}: {counts.total()} ({each})")
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"CPU seconds, without killed processes': {used.ru_utime + used.ru_stime:.0f}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
