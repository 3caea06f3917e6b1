"""The steps that rewrite a checkpoint's shards."""

from snaketune.config.schema import Config
from snaketune.pipeline.graph import Graph
from snaketune.pipeline.sources import Model
from snaketune.store.step import Input, Step

CAST_VERSION = 1
MERGE_VERSION = 1
MERGE_REVISION = 2


def add_cast(graph: Graph, config: Config, model: Model) -> Input:
    """The model in bf16. One that is not fp8 is used as it is."""
    if not model.is_fp8:
        return model.weights
    jobs = config.cluster.stages.cast.jobs
    step = Step("cast", "cast", CAST_VERSION, {}, {"model": model.weights}, parts=jobs)
    return graph.add("cast", step).output()


def add_merges(graph: Graph, config: Config, model: Model, train: Step) -> Step:
    """The merge that is scored, and the fp8 export. With `merge.dtype: fp8` they are one."""

    def add(target: str, dtype: str) -> Step:
        settings = {"dtype": dtype, "rounding": config.merge.rounding, "seed": config.seed}
        # The download is half the cast's size, and the cast can be deleted after training.
        inputs = {"base": model.weights, "adapter": train.output("adapter")}
        inputs |= {"companions": model.companions} if model.companions else {}
        # They show which token ends a reply, and the adapter's key has them already.
        options = config.data.chat_settings() | {
            "trust_remote_code": config.model.trust_remote_code
        }
        jobs = config.cluster.stages.merge.jobs
        step = Step(
            target,
            "merge",
            MERGE_VERSION,
            settings,
            inputs,
            options,
            parts=jobs,
            revision=MERGE_REVISION,
        )
        return graph.add(target, step)

    merge = add("merge", config.merge.dtype)
    graph.link("merged", merge)
    graph.link("export", add("export", "fp8"))
    return merge
