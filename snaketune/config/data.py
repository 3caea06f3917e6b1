"""The `data` section: what to train on."""

from typing import Any

from pydantic import Field, model_validator

from snaketune.config.section import Section, Text


class DataSource(Section):
    """A data set. Plain text stands for `source` alone."""

    source: Text
    """A Hub data set's id, a file, or a folder of files."""
    config: Text | None = None
    """The Hub data set's configuration, if it has several."""
    split: Text | None = None
    """The Hub data set's split. By default `train` for training and `test` for evaluation."""
    revision: Text | None = None
    """A branch, tag or commit on the Hub. It is resolved once, into the lock file."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str) else value


class DataConfig(Section):
    train: DataSource
    """The samples to train on."""
    validation: DataSource | None = None
    """Samples for the validation loss. Without them, some training samples are held out."""
    validation_fraction: float = Field(0.02, ge=0, lt=1)
    """The share that is held out when `validation` is not set: at most 256 samples."""

    def sources(self) -> dict[str, DataSource]:
        """Every source, under the name that the prepare step knows it by."""
        return {"train": self.train} | ({"validation": self.validation} if self.validation else {})

    def settings(self) -> dict[str, Any]:
        """What changes the prepared samples, apart from the files' contents."""
        return {} if self.validation else {"validation_fraction": self.validation_fraction}
