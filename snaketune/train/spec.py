"""All that a rank is told about its run. The config's schema explains the fields."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from snaketune.config.supervision import Supervision
from snaketune.job import Job


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    dropout: float
    targets: list[str]

    @property
    def can_fold(self) -> bool:
        """Into the SwiGLU kernel, whose registers would not hold a higher rank's sums."""
        return self.rank <= 32 and not self.dropout


@dataclass(frozen=True)
class Layout:
    shard: int
    experts: int
    pipeline: int
    zero: int


@dataclass(frozen=True)
class Spec:
    model: Path
    train: Path
    validation: Path
    output: Path
    state: Path

    engine: str
    precision: str
    trust_remote_code: bool
    seed: int
    lora: Lora
    lr: float
    final_lr_fraction: float
    warmup_steps: int | None
    betas: list[float]
    weight_decay: float
    max_grad_norm: float
    epochs: float | None
    max_steps: int | None
    samples_per_step: int

    name: str
    base_model: str
    device: str
    nodes: int
    ranks_per_node: int
    cores: int
    parallel: Layout
    tokens_per_pass: int | None
    activation_checkpointing: bool | None
    frozen_weights: str | None
    compile: bool | None
    offload_activations: bool
    offload_parameters: bool
    collective_timeout_seconds: int
    log_to: list[str]
    profile_steps: int
    validate_every_steps: int | None
    checkpoint_every_steps: int
    keep_checkpoints: int

    fp8_compute: bool = False
    hub_id: str | None = None
    """The base model's, for the adapter to name. A local path is not for others to see."""
    start: Path | None = None
    """An adapter to go on from."""
    packages: Path | None = None
    """A folder of packages that the engine needs first on its path."""
    image: Path | None = None
    """The product that holds the image that the ranks run in."""
    scored_steps: Sequence[int] = ()
    """Steps whose checkpoints are saved and kept, for `eval.checkpoints`."""
    supervision: Supervision = field(default_factory=Supervision)

    @property
    def logs(self) -> Path:
        return self.state / "logs"

    @property
    def uses_fsdp(self) -> bool:
        return self.parallel.shard > 1 or self.offload_parameters

    @property
    def keeps_fp8(self) -> bool:
        """Whether weights that are stored in fp8 stay so. FSDP gets them as the cast's bf16."""
        return self.engine == "torch" and self.frozen_weights != "bf16" and not self.uses_fsdp

    @classmethod
    def from_job(cls, job: Job) -> Self:
        fields: dict[str, Any] = {**job.inputs, **job.settings, **job.options}
        fields.update(lora=Lora(**fields["lora"]), parallel=Layout(**fields["parallel"]))
        fields["supervision"] = Supervision(**fields.get("supervision", {}))
        return cls(**fields, output=job.output, state=job.state, cores=job.cores)
