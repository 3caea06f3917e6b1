"""transformers' own forward pass through a model that fits in no memory, a layer at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from snaketune.models.loading import read_config
from snaketune.models.mapping import TensorMap
from snaketune.models.measuring import empty_model
from snaketune.train.model.building import prepare_for_loading
from snaketune.train.model.fast_paths import LOCKSTEP, TEXT_ALONE, with_fast_paths
from snaketune.train.model.proof import prove, require_constant_weights
from snaketune.train.model.weights import place_weights
from snaketune.train.packing import MicroBatch
from snaketune.train.streaming.lockstep import in_lockstep, pause_before_layers
from snaketune.weights.checkpoint import Checkpoint


class LayerByLayer:
    """Each round of samples reads the checkpoint once."""

    def __init__(
        self, folder: Path, device: torch.device, dtype: torch.dtype, trust_remote_code: bool
    ) -> None:
        config = read_config(folder, trust_remote_code)
        require_constant_weights(config)
        model, proof = empty_model(config, dtype), prove(config, folder, trust_remote_code)
        tensors = TensorMap(Checkpoint(folder), model)
        prepare_for_loading(model, tensors, dtype)
        paths = {TEXT_ALONE, LOCKSTEP}.intersection(proof.paths)
        self._network, self._device = with_fast_paths(model, proof.survey, paths).eval(), device
        self._place = partial(place_weights, model, model, tensors, device)
        self._loaded: nn.Module | None = None
        self._empty: dict[str, torch.Tensor] = {}

        blocks = dict(zip(self._network.block_names, self._network.blocks, strict=True))
        for name in blocks:
            model.set_submodule(name, nn.Identity())
        self._place()
        for name, block in blocks.items():
            model.set_submodule(name, block)
            block.forward = partial(self._run, name, block, block.forward)
        pause_before_layers(self._network)

    def losses(self, batches: list[MicroBatch], tokens_per_round: int) -> Iterator[torch.Tensor]:
        longest = max(sum(batch.lengths) for batch in batches)
        count = max(1, tokens_per_round // longest) if self._network.can_interleave else 1
        for start in range(0, len(batches), count):
            on_device = (batch.to(self._device) for batch in batches[start : start + count])
            yield from in_lockstep([partial(self._network, batch) for batch in on_device])

    def _run(
        self, name: str, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        if self._loaded is not block:
            if self._loaded is not None:
                self._loaded.load_state_dict(self._empty, strict=False, assign=True)
            self._empty = {key: x for key, x in block.state_dict().items() if x.is_meta}
            self._place(within=name)
            self._loaded = block
        return forward(*args, **kwargs)
