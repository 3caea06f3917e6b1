"""Run snakemake in a scratch folder, as a user would."""

import json
import re
import shutil
import subprocess
import sys

from snaketune import ROOT

TINY = ROOT / "config/tiny-deepseek.yaml"
AFTER_MERGE = {"generate": 1, "grade": 1, "validate": 1, "compare": 1}
AFTER_MERGE |= {"report_page": 1, "card_folders": 1}
AFTER_TRAIN = AFTER_MERGE | {"merge_shards": 1}


class WorkFolder:
    def __init__(self, path, config=TINY):
        self.path, self.config = path, config
        path.mkdir(exist_ok=True)

    def copy_checkout(self):
        for name in ("rules", "scripts", "snaketune", "envs", "config", "slurm", "containers"):
            shutil.copytree(ROOT / name, self.path / name)
        shutil.copy(ROOT / "Snakefile", self.path)

    def attempt(self, *arguments, how=("--cores", "2")):
        """The exit status and all that was printed."""
        own_snakefile = [] if (self.path / "Snakefile").exists() else ["-s", ROOT / "Snakefile"]
        config = ["--configfile", self.config] if self.config else []
        done = subprocess.run(
            [sys.executable, "-m", "snakemake", *own_snakefile, *how, *arguments, *config],
            cwd=self.path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
            check=False,
        )
        return done.returncode, done.stdout

    def run(self, *arguments, **options):
        status, output = self.attempt(*arguments, **options)
        assert status == 0, output
        return output

    def jobs(self, *arguments, **options):
        """How many jobs of each working rule the command has."""
        output = self.run(*arguments, **options)
        if "Nothing to be done" in output:
            return {}
        table = output.split("Job stats:")[1].split("total")[0]
        counts = {rule: int(count) for rule, count in re.findall(r"(\w+) +(\d+)", table)}
        assert counts.pop("link_results") == 1
        return {rule: count for rule, count in counts.items() if rule not in ("all", *arguments)}

    def products(self):
        return {path.parent.name for path in self.path.glob("store/*/manifest.json")}

    def results(self, name="tiny-deepseek"):
        return self.path / "results" / name

    def training_summary(self, name="tiny-deepseek"):
        """Of a run that reached `train`. Once there are cards, the adapter lies apart from it."""
        if (metrics := self.results(name) / "metrics.json").exists():
            return json.loads(metrics.read_text())["training"]
        output = (self.results(name) / "adapter").resolve().parent
        return json.loads((output / "summary.json").read_text())
