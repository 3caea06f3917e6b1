"""Where a reply's tokens end and what they say, which is the same for every back end."""

from functools import cached_property

from snaketune.data.chat import ChatFormat
from snaketune.data.tokenizer import Tokenizer
from snaketune.evaluate.context import context_of
from snaketune.evaluate.records import CompletionRequest, ProblemSet, Reply
from snaketune.evaluate.stages import Generate
from snaketune.evaluate.tool_loop import CodeRunner

# More than any stop text takes.
_TOKENS_SEARCHED = 8


class ReplyReader:
    def __init__(self, stage: Generate, problem_set: ProblemSet, cores: int) -> None:
        self._stage, self.code_runner = stage, None
        if stage.settings.run_code:
            chat = ChatFormat(self._tokenizer, None, stage.template_variables)
            context = context_of(stage.model.path, problem_set)
            self.code_runner = CodeRunner(chat, stage.settings.code, context, cores)
        self._stop_tokens, self._stop_text = set(problem_set.stop_tokens), problem_set.stop_text

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._stage.model.path, self._stage.trust_remote_code)

    def has_ended(self, tokens: list[int]) -> bool:
        return tokens[-1] in self._stop_tokens or bool(
            self._stop_text
            and self._stop_text in self._tokenizer.decode(tokens[-_TOKENS_SEARCHED:])
        )

    def ends_turn(self, tokens: list[int]) -> bool:
        runner = self.code_runner
        return self.has_ended(tokens) or bool(runner and runner.hands_over(tokens))

    def stop_texts(self) -> list[str]:
        runner = self.code_runner
        return list(filter(None, [self._stop_text, runner.form.stop_text if runner else None]))

    def until_the_end(self, tokens: list[int]) -> list[int]:
        """Without what a server wrote because it missed the end."""
        for count in range(1, len(tokens)):
            if self.has_ended(tokens[max(0, count - _TOKENS_SEARCHED) : count]):
                return tokens[:count]
        return tokens

    def reply(self, request: CompletionRequest, tokens: list[int]) -> Reply:
        # Special tokens stay in the text: in some models, `</think>` is one.
        text = self._tokenizer.decode(tokens[:-1] if tokens[-1] in self._stop_tokens else tokens)
        text = text.partition(self._stop_text)[0] if self._stop_text else text
        return Reply(request.problem, request.sample, text, len(tokens), not self.has_ended(tokens))
