"""The `eval.code` section: how the Python in a reply is run when `eval.run_code` is set."""

from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from snaketune.config.section import Section, Text


class CodeTool(Section):
    """Plain text stands for `name` alone."""

    name: Text
    """Calls to the tool of this name are run."""
    description: Text = "Run Python code, and return what it prints."
    """For problems that do not list the tool themselves. Use the training data's words."""
    parameter: Text = "code"
    """The argument that holds the code."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    def definition(self) -> dict[str, Any]:
        """In OpenAI's form."""
        properties = {self.parameter: {"type": "string", "description": "The Python code."}}
        parameters = {"type": "object", "properties": properties, "required": [self.parameter]}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


class CodeConfig(Section):
    tool: CodeTool | None = None
    """Run the chat template's own calls to this tool. Without it, fenced blocks are run."""
    rounds: PositiveInt = 4
    """How often one reply may run code. A reply that asks for more counts as cut off."""
    seconds: PositiveFloat = Field(10, le=3600)
    """The CPU time for one run."""
    memory_gb: float = Field(2, ge=0.5, le=1024)
    """The memory for one run."""
    output_characters: int = Field(1000, ge=100, le=1_000_000)
    """The model is shown this much of a run's output."""
