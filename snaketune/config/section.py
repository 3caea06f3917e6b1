"""The base of every config section."""

from typing import Annotated, Any, get_args

from pydantic import BaseModel, ConfigDict, StringConstraints, model_validator

Text = Annotated[str, StringConstraints(min_length=1)]

_NULL_SPELLINGS = ("null", "Null", "NULL", "None", "~", "")


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        # Or a default of 10 and a typed 10.0 would make two keys.
        validate_default=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _read_nulls(cls, values: Any) -> Any:
        """An empty section has its defaults, and `--config` hands `null` over as text."""
        if values is None:
            return {}
        if not isinstance(values, dict):
            return values
        optional = {
            name
            for name, field in cls.model_fields.items()
            if type(None) in get_args(field.annotation)
        }
        return {
            key: None if key in optional and value in _NULL_SPELLINGS else value
            for key, value in values.items()
        }
