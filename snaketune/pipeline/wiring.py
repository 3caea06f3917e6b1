"""Each stage's inputs and settings, for one config. build.py gives the order."""

import sysconfig
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from snaketune.config.data import DataSource
from snaketune.config.schema import Config
from snaketune.data.stages import Overlap, Prepare
from snaketune.errors import UserError
from snaketune.evaluate.records import PROMPTS, grader_versions
from snaketune.evaluate.stages import Compare, Generate, GradeReplies, Problems
from snaketune.images.recipe import read_pins
from snaketune.pipeline.graph import Graph
from snaketune.pipeline.lineage import earlier_samples
from snaketune.pipeline.revisions import generate_revision, train_revision
from snaketune.pipeline.sources import Model, Sources
from snaketune.preflight.stages import CheckAllocation
from snaketune.report.stages import Cards, Report, shareable
from snaketune.sources.stages import Environment
from snaketune.store.local import describe_local
from snaketune.store.step import Input, Local, Made, Step
from snaketune.train.stages import Train, Validate
from snaketune.train.start import ADAPTER_FILES, start_folder
from snaketune.weights.merging.export import no_export_of_four_bits
from snaketune.weights.sizes import has_four_bits
from snaketune.weights.stages import Cast, CheckpointAdapter, Merge

Inputs = dict[str, Input]


@dataclass
class Wiring:
    graph: Graph
    config: Config
    sources: Sources
    model: Model
    store: Path

    def cast(self) -> Input:
        """The model in bf16. One that is not quantised is used as it is."""
        if self.model.is_quantised:
            return self.graph.add(Cast(model=self.model.weights)).output()
        self.graph.skip("cast", self.model.weights)
        return self.model.weights

    def prepare(self) -> Step:
        data = self.config.data
        # Only then does training depend on the evaluation sets.
        sets = self.config.eval.limited_sets() if data.overlap == "drop" else {}
        stage = Prepare(
            tokenizer=self.model.tokenizer,
            sources=self._data_files(data.sources()),
            set_files=self._set_files(sets),
            settings=data,
            sets=sets,
            max_length=self.config.train.max_length,
            trust_remote_code=self.config.model.trust_remote_code,
        )
        return self.graph.add(stage)

    def problems(self) -> dict[str, Made]:
        """By the set's name."""
        sets = self.config.eval.limited_sets()
        files, made = self._set_files(sets), {}
        for name, source in sets.items():
            stage = Problems(
                tokenizer=self.model.tokenizer,
                problems=files[f"sets/{name}"],
                source=source,
                instruction=self.config.eval.instruction,
                data=self.config.data,
                trust_remote_code=self.config.model.trust_remote_code,
            )
            made[name] = self.graph.add(stage, name).output()
        return made

    def train(self, bf16: Input, samples: Step, envs: Path) -> Step:
        config, start, tools = self.config, None, {}
        if config.lora.start_from:
            folder = start_folder(config)
            start = self.sources.once(describe_local, folder, self.store, ADAPTER_FILES)
        if config.train.engine == "colossalai":
            python = f"{sysconfig.get_python_version()} {sysconfig.get_platform()}"
            packages = Environment(packages=read_pins(envs / "colossalai.txt"), python=python)
            tools["packages"] = self.graph.add(packages, "colossalai").output()
        stage = Train.configured(
            config,
            model=bf16,
            train=samples.output("train"),
            validation=samples.output("validation"),
            start=start,
        )
        on_download = stage.model_copy(update={"model": self.model.weights})
        if self._trains_from_download(on_download, on_cast=stage):
            stage = on_download
        step = self.graph.add(stage, tools=tools, revision=train_revision(stage, self.model.config))
        return self.graph.link("adapter", step, "adapter")

    def merges(self, train: Step) -> Step:
        """The merge that is scored, and the fp8 export. With `merge.dtype: fp8` they are one."""
        stage = self._merge(train.output("adapter"))
        merge = self.graph.link("merged", self.graph.add(stage))
        as_fp8: dict[str, Any] = {"settings": stage.settings.model_copy(update={"dtype": "fp8"})}
        if stage.settings.dtype != "fp8":
            as_fp8["additions"] = self.model.additions
        # Revision 2 kept a wrong tokenizer_class. A scored merge is left alone, since its replies
        # would go stale, and `Cards` corrects the copy that users get.
        changes: dict[str, Any] = {"name": "export", "revision": Merge.revision + 1}
        export = self.graph.add(stage.model_copy(update=as_fp8), target="export", **changes)
        self.graph.link("export", export)
        if has_four_bits(self.model.config):
            self.graph.refused[export.product] = no_export_of_four_bits(self.config.model.source)
        return merge

    def checkpoints(self, train: Step) -> Inputs:
        """Each listed checkpoint, merged as the final adapter is. `-R evaluate` redoes neither."""
        models: Inputs = {}
        for number in self.config.eval.checkpoints:
            label = f"step-{number}"
            stage = CheckpointAdapter(adapter=train.output("adapter"), number=number)
            adapter = self.graph.link(f"adapter-{label}", self.graph.add(stage, label))
            models[label] = self.graph.add(self._merge(adapter.output()), label, target="").output()
        return models

    def overlap(self, train: Step) -> Step:
        training, sets = self.config.data.training_sources(), self.config.eval.limited_sets()
        starts = (self.model.weights, train.inputs.get("start"))
        once = self.sources.once
        found = once(earlier_samples, [s for s in starts if isinstance(s, Local)], self.store)
        earlier = [once(describe_local, folder, self.store) for folder in found]
        stage = Overlap(
            sources=self._data_files(training),
            set_files=self._set_files(sets),
            earlier={f"earlier/{n}": each for n, each in enumerate(earlier)},
            decoder=self.model.tokenizer if found else None,
            training=training,
            sets=sets,
            trust_remote_code=self.config.model.trust_remote_code if found else None,
        )
        return self.graph.add(stage)

    def scores(self, models: Inputs, problems: dict[str, Made]) -> Inputs:
        """Generate and grade for each model and set. Returns the grades, as MODEL/SET."""
        settings, grader = self.config.eval, grader_versions()
        grades: Inputs = {}
        for role, model in models.items():
            endpoint = settings.server.base if role == "base" else settings.server.tuned
            for name, made in problems.items():
                generate = Generate(
                    model=model,
                    problems=replace(made, only=PROMPTS),
                    settings=settings,
                    endpoint=endpoint,
                    seed=self.config.seed,
                    **self._inference(),
                )
                # Nothing shows which weights a server holds, if the job did not start it.
                replies = self.graph.add(
                    *(generate, role, name),
                    reusable=not endpoint,
                    revision=generate_revision(generate, self.model.config, self.store),
                ).output()
                seconds = settings.grading_seconds
                grade = GradeReplies(replies=replies, problems=made, seconds=seconds, grader=grader)
                grades[f"{role}/{name}"] = self.graph.add(grade, role, name).output()
        return grades

    def compare(
        self,
        samples: Step,
        overlap: Step,
        train: Step,
        merge: Step,
        grades: Inputs,
        problems: dict[str, Made],
    ) -> Step:
        held_out, settings = None, self.config.eval
        # With a server that runs elsewhere, the config may name no device that could do this.
        if not settings.server.tuned:
            inputs = {"model": merge.output(), "samples": samples.output("validation")}
            is_served = settings.backend == "server"
            validate = Validate(**inputs, is_served=is_served, **self._inference())
            held_out = self.graph.add(validate).output()
        stage = Compare(
            prepare=samples.output(),
            overlap=overlap.output(),
            train=train.output(),
            merge=merge.output(),
            grades=grades,
            problems={f"problems/{name}": made for name, made in problems.items()},
            held_out=held_out,
        )
        return self.graph.link("metrics.json", self.graph.add(stage), "metrics.json")

    def preflight(self, train: Step) -> None:
        stage = CheckAllocation.on(self.config.cluster, self.config.train.engine)
        # It measures the cluster as it is now.
        self.graph.add(stage, tools=dict(train.tools), reusable=False)

    def pages(self, resolved: dict[str, Any], compare: Step, train: Step) -> None:
        """Called once all that the report gives times for is in the graph."""
        graph, config = self.graph, shareable(resolved)
        grades, timed = compare.inputs_under("base/", "tuned/"), graph.ancestors([compare.product])
        report = Report(
            compare=compare.output(),
            train=train.output(),
            problems=compare.inputs_under("problems/"),
            grades=grades,
            replies={f"replies/{k}": graph.maker(v).inputs["replies"] for k, v in grades.items()},
            config=config,
            products={step.name: key for key, step in graph.steps.items() if key in timed},
        )
        graph.link("report.html", graph.add(report), "report.html")
        folders = {"adapter": train.output("adapter"), "merged": compare.inputs["merge"]}
        cards = graph.add(
            Cards(
                compare=compare.output(), config=config, additions=self.model.additions, **folders
            )
        )
        graph.with_cards = {folder: (cards.product, folder) for folder in folders}
        if graph.links["export"] == graph.links["merged"]:
            graph.with_cards["export"] = graph.with_cards["merged"]

    def _merge(self, adapter: Input) -> Merge:
        return Merge(
            base=self.model.weights,
            adapter=adapter,
            companions=self.model.companions,
            settings=self.config.merge,
            seed=self.config.seed,
            data=self.config.data,
            trust_remote_code=self.config.model.trust_remote_code,
        )

    def _inference(self) -> dict[str, Any]:
        return {
            "precision": self.config.resolved_precision,
            "trust_remote_code": self.config.model.trust_remote_code,
            "device": self.config.cluster.device_for("generate"),
            "gpus": self.config.cluster.gpus_for("generate"),
        }

    def _data_files(self, named: dict[str, DataSource]) -> Inputs:
        splits = {name: "validation" if name == "validation" else "train" for name in named}
        return {k: self.sources.data(f"data.{k}", v, splits[k]) for k, v in named.items()}

    def _set_files(self, sets: dict[str, DataSource]) -> Inputs:
        return {
            f"sets/{k}": self.sources.data(f"eval.sets.{k}", v, "test") for k, v in sets.items()
        }

    def _trains_from_download(self, on_download: Train, on_cast: Train) -> bool:
        """The layout has no say, so that it stays out of the key."""
        train = self.config.train
        if train.frozen_weights == "fp8" and not (
            train.engine == "torch" and self.model.is_quantised
        ):
            raise UserError(
                "train.frozen_weights: fp8 needs the torch engine and a quantised checkpoint. "
                "Leave it out. To round a bf16 model, set train.fp8_compute."
            )
        if train.frozen_weights == "nf4" and self.model.is_quantised:
            raise UserError(
                f"train.frozen_weights: nf4 rounds a bf16 model, and {self.config.model.source} is "
                "quantised already. Leave it out, and the weights stay as they were published."
            )
        if train.engine != "torch" or train.frozen_weights:
            return train.frozen_weights == "fp8"
        # Both give the same adapter, so a run that the store has on the cast is not made again.
        here, there = ((self.store / s.step("").product).exists() for s in (on_download, on_cast))
        return here or not there
