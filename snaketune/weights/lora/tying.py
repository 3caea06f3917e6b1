"""Models whose output head is their input embedding.

PEFT adapts each of the two uses on its own, so one shared tensor cannot hold the result unless
both updates are the same. Otherwise the merged model gets a head of its own.
"""

import copy
import logging
import re
from typing import Any

from snaketune.errors import UserError
from snaketune.weights import formats
from snaketune.weights.checkpoint import Checkpoint
from snaketune.weights.lora.update import Update
from snaketune.weights.tensors.weight import Weight

log = logging.getLogger(__name__)
HEAD = "lm_head.weight"
EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|embeddings?|shared)\.weight$")


class Tie:
    """The embedding and the head of a model, and whether they are one tensor."""

    def __init__(self, base: Checkpoint) -> None:
        self.base = base
        self.embeddings = [name for name in base.weights if EMBEDDING.search(name)]
        self.heads = [name for name in base.weights if f".{name}".endswith(f".{HEAD}")]
        # Configs leave out a value that is their class's default. Then only a tied model
        # is saved without a head.
        stated = (section.get("tie_word_embeddings") for section in formats.sections(base.config))
        self.stated = next((value for value in stated if value is not None), None)
        self.is_tied = not self.heads if self.stated is None else self.stated
        self.head = self.heads[0] if self.heads else HEAD

    def weights(self) -> dict[str, Weight]:
        """The base's weights, with a tied head even if it is not on disk."""
        if self.is_tied and len(self.embeddings) == 1 and not self.heads:
            return {**self.base.weights, HEAD: self.base.weights[self.embeddings[0]]}
        return self.base.weights

    def settle(self, updates: dict[str, Update]) -> tuple[dict[str, Weight], dict[str, Any]]:
        """The weights to write, and the config to go with them."""
        touched = [name for name in [*self.embeddings, self.head] if name in updates]
        if self.stated is False or not touched:
            return self.base.weights, self.base.config
        if not self.is_tied:
            # Said outright, in case the class's default would tie the two tensors after all.
            return self.base.weights, self._untied_config()
        if len(self.embeddings) != 1 or self.base.config.get("is_encoder_decoder"):
            raise UserError(
                f"The adapter changes {touched[0]}, which {self.base.folder} ties to other "
                "weights in a way that snaketune cannot follow. Serve the adapter unmerged."
            )
        alike = len(touched) == 2 and updates[touched[0]].has_effect_of(updates[touched[1]])
        if alike and not self.heads:
            return self.base.weights, self.base.config
        log.info("The adapter treats the tied embedding and head apart, so the merge unties them")
        return self.weights(), self._untied_config()

    def _untied_config(self) -> dict[str, Any]:
        config = copy.deepcopy(self.base.config)
        for section in formats.sections(config):
            section["tie_word_embeddings"] = False
        return config
