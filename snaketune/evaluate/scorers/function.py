"""A user's own function, `score(reply, row)`, which says whether a reply is right."""

import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from snaketune.data.questions import Question
from snaketune.errors import UserError
from snaketune.evaluate.capped import run_capped
from snaketune.evaluate.records import Problem, Reply
from snaketune.evaluate.scorers.base import Cases, Scorer, Verdict, verdict_of
from snaketune.evaluate.thinking import opens_thinking, past_thinking


class FunctionScorer(Scorer):
    letters_choices = False
    reads_rows = True

    def gold_of(self, question: Question) -> str:
        """Only for the report to show."""
        return (question.answer or question.solution).strip()

    def judge(self, cases: Cases) -> list[Verdict]:
        scoring, texts = self.scoring, [_finished_text(*case) for case in cases]
        assert scoring.function
        calls = [(t, case[0].row) for t, case in zip(texts, cases, strict=True) if t is not None]
        function = _UsersFunction(*scoring.function)
        results = iter(run_capped(function, calls, "grade", scoring.workers, scoring.seconds))
        verdicts: list[Verdict] = []
        for text, (problem, reply) in zip(texts, cases, strict=True):
            if text is None:
                verdicts.append(verdict_of(reply, False, None))
            elif isinstance(result := next(results), str):
                raise UserError(f"On the problem in {problem.place}, {result}")
            else:
                verdicts.append(({True: "correct", False: "wrong", None: "timeout"}[result], None))
        return verdicts


def _finished_text(problem: Problem, reply: Reply) -> str | None:
    said = None if reply.cut_off else past_thinking(reply.text, opens_thinking(problem.prompt))
    return said and said.strip()


class _UsersFunction:
    """A worker loads the file as it unpickles this, so its imports count against no cap."""

    def __init__(self, file: Path, name: str) -> None:
        self._file, self._name = file, name
        module = sys.modules["snaketune_scorer"] = ModuleType("snaketune_scorer")
        module.__file__ = str(file)
        try:
            # Not imported: a cached copy could hide an edit that kept the file's size.
            exec(compile(file.read_bytes(), file, "exec"), vars(module))
            self._function = getattr(module, name)
        except (Exception, SystemExit) as error:
            raise UserError(self._failure(error)) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._file, self._name)

    def __call__(self, reply: str, row: Any) -> bool | str:
        """A text says what went wrong."""
        try:
            result = self._function(reply, row)
        except (MemoryError, RecursionError):
            raise
        except (Exception, SystemExit) as error:
            return self._failure(error)
        if isinstance(result, int | float | np.bool_ | np.number) and result in (0, 1):
            return bool(result)
        return (
            f"{self._name} in {self._file} returned {result!r:.80}. It must return True or False."
        )

    def _failure(self, error: BaseException) -> str:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {each.lineno}" for each in frames if each.filename == str(self._file)]
        said = traceback.format_exception_only(error)[-1].strip()
        return f"the scorer failed in {self._file}{''.join(lines[-1:])}: {said}"
