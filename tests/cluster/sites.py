"""A work folder with a cluster of its own, in which Snakemake runs while a test interferes."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import local_cluster
import psutil
import yaml
from workflow.work_folder import TINY

from snaketune import ROOT

STEPS = 40
PATIENCE_SECONDS = 420


class Site:
    def __init__(self, path, store=None):
        self.path, self._started = path, []
        path.mkdir(exist_ok=True)
        if store:
            shutil.copytree(store, path / "store", symlinks=True)
        python_path = f"{ROOT}:{Path(__file__).with_name('pacing')}"
        self._environment = os.environ | {"PYTHONPATH": python_path, "TEST_SITE": str(path)}
        self._how = ["--cores", "1"]
        self.configure()

    def configure(self, train=(), evaluation=(), **cluster):
        """Unless `train` says otherwise, only a stop saves before the last step."""
        config = yaml.safe_load(TINY.read_text())
        config["train"] |= {"max_steps": STEPS, "samples_per_step": 2, **dict(train)}
        config["eval"] |= dict(evaluation)
        config["cluster"] = {"time": "20m", **cluster}
        (self.path / "run.yaml").write_text(yaml.safe_dump(config))

    def use_slurm(self, *lines):
        conf = local_cluster.start(self.path / "cluster", "\n".join(lines))
        self._environment["SLURM_CONF"] = str(conf)
        self._how = ["--profile", ROOT / "slurm"]

    def start(self, target="train", held=True):
        if held:
            (self.path / "held").touch()
        self._log = self.path / f"snakemake-{len(self._started)}.log"
        command = [sys.executable, "-m", "snakemake", "-s", ROOT / "Snakefile", *self._how]
        with self._log.open("w") as log:
            self.snakemake = subprocess.Popen(
                [*command, target, "--configfile", "run.yaml"],
                cwd=self.path,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._started.append(self.snakemake)

    def release(self):
        (self.path / "held").unlink(missing_ok=True)

    def end(self, succeeds=True):
        """All that Snakemake printed."""
        self.until(lambda: self.snakemake.poll() is not None)
        assert (self.snakemake.returncode == 0) == succeeds, self.output
        return self.output

    def finish(self):
        self.release()
        return self.end()

    def run(self, target="train", succeeds=True):
        self.release()
        self.start(target, held=False)
        return self.end(succeeds)

    def kill_snakemake(self):
        self.snakemake.kill()
        self.snakemake.wait()

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (found := condition()):
            assert time.monotonic() < deadline, self.output
            assert self.snakemake.poll() in (None, 0, -9) or condition(), self.output
            time.sleep(0.5)
        return found

    def until_said(self, words):
        self.until(lambda: words in self.output)

    def until_step(self, step):
        """Returns the process that leads the ranks' work: rank 0, or the job itself."""
        self.until(lambda: str(step) in self.units)
        return psutil.Process(int((self.path / "units").read_text().split()[-1]))

    def slurm(self, *command):
        done = subprocess.run(command, env=self._environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def jobs(self, field="State"):
        """One field of every job that Slurm knows, oldest first."""
        return self.slurm("squeue", "-h", "-t", "all", "-S", "i", "-O", f"{field}:").splitlines()

    def occupy(self, partition):
        """Take both nodes, until the job that is returned is cancelled."""
        flags = ["--parsable", "--nodes=2", "--exclusive", f"--output={os.devnull}"]
        job = self.slurm("sbatch", *flags, f"--partition={partition}", "--wrap=exec sleep 600")
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.slurm("squeue", "-h", "-j", job, "-o", "%T") != "RUNNING":
            assert time.monotonic() < deadline
            time.sleep(0.5)
        return job

    @property
    def output(self):
        return self._log.read_text()

    @property
    def units(self):
        """Each step, batch or shard that was worked on, in order, with any repeats."""
        path = self.path / "units"
        return path.read_text().split()[::2] if path.exists() else []

    def product(self, kind="train"):
        (folder,) = self.path.glob(f"store/{kind}-*")
        return folder

    def outcomes(self, kind="train"):
        records = sorted(self.path.glob(f"store/{kind}-*/attempts/*.json"))
        return [json.loads(path.read_text())["outcome"] for path in records]

    @property
    def job_log(self):
        return (self.product() / "logs/part-0.log").read_text()

    @property
    def adapter(self):
        return (self.path / "results/tiny-deepseek/adapter/adapter_model.safetensors").read_bytes()

    def processes(self):
        """Those that this site started. Slurm's tracking loses orphans here, so they are marked."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_SITE") == str(self.path):
                    found.append(process)
        return found

    def close(self):
        self.release()
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        for process in self._started:
            process.wait()
        local_cluster.stop(self.path / "cluster")


@contextmanager
def site_in(path, store=None):
    site = Site(path, store)
    try:
        yield site
    finally:
        site.close()
