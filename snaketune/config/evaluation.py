"""The `eval` section: how the base and the tuned model are scored."""

from typing import Any

from pydantic import Field, PositiveInt

from snaketune.config.data import DataSource
from snaketune.config.section import Section, Text


class EvalConfig(Section):
    sets: dict[Text, DataSource] = Field(min_length=1)
    """Problem sets, by the name that the report gives them."""
    limit: PositiveInt | None = None
    """Score only the first so many problems of each set."""
    max_new_tokens: PositiveInt = 1024
    """The longest reply. Replies that reach it are counted as cut off."""
    batch_size: PositiveInt = 32
    """The most replies that one device generates at once."""

    def problem_settings(self, set_name: str) -> dict[str, Any]:
        """What changes a set's prompts and gold answers, apart from the files' contents."""
        return {"limit": self.limit}

    def generation_settings(self, seed: int) -> dict[str, Any]:
        """What changes the replies, apart from the model, the prompts and the precision."""
        return {"max_new_tokens": self.max_new_tokens, "batch_size": self.batch_size}

    def generation_options(self) -> dict[str, Any]:
        return {}

    def grading_settings(self) -> dict[str, Any]:
        return {}
