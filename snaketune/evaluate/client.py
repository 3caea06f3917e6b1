"""A client of the OpenAI completions API that returns a whole reply or raises."""

import http.client
import json
import urllib.error
import urllib.request
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from snaketune.config.evaluation import EvalConfig
from snaketune.errors import UserError
from snaketune.evaluate.records import CompletionRequest, ProblemSet, Reply
from snaketune.evaluate.reply_reader import ReplyReader
from snaketune.retries import TransientError, retry

ATTEMPTS = 7
_JOINED_TOKENS = 16
_WORTH_RETRYING = (408, 409, 429)
_MALFORMED = (400, 422)
_TOKENS, _TEXT, _TEXT_WITHOUT_BOS = "tokens", "text", "text without its BOS"
# vLLM's fields beyond OpenAI's, which a strict server refuses. Fewer servers know the last.
_EXTENSIONS = ("stop_token_ids", "skip_special_tokens", "return_token_ids")


class _Form(NamedTuple):
    prompt: str
    extensions: tuple[str, ...]


_FORMS = [
    _Form(prompt, extensions)
    for prompt in (_TOKENS, _TEXT, _TEXT_WITHOUT_BOS)
    for extensions in (_EXTENSIONS, _EXTENSIONS[:-1], ())
]


class _Completion(NamedTuple):
    text: str
    token_ids: list[int] | None
    cut_off: bool
    prompt_tokens: int
    tokens: int


class _Refused(UserError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would take the API key to a host that the user never named."""

    def redirect_request(self, *_: Any) -> None:
        return None


def _opener(url: str) -> urllib.request.OpenerDirector:
    is_loopback = urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")
    proxies = urllib.request.ProxyHandler({} if is_loopback else None)
    return urllib.request.build_opener(proxies, _NoRedirects)


def is_ready(url: str) -> bool:
    try:
        with _opener(url).open(url.removesuffix("/v1") + "/health", timeout=5):
            return True
    except urllib.error.HTTPError as error:
        # A server with no such page is up. One that is loading its model says 503.
        return error.code < 500
    except (OSError, http.client.HTTPException):
        return False


class Client:
    """Uses /completions, since a chat endpoint would render the prompts its own way."""

    def __init__(
        self,
        url: str,
        model: str,
        key: str,
        problem_set: ProblemSet,
        reader: ReplyReader,
        timeout_seconds: float,
    ) -> None:
        self._url, self._model, self._timeout = url.rstrip("/"), model, timeout_seconds
        self._set, self._reader, self._key = problem_set, reader, key
        self._opener, self._form = _opener(url), _FORMS[0]

    def agree_on_prompts(self, request: CompletionRequest) -> None:
        """Find the form of prompt that the server reads as our tokens, and no second BOS."""
        findings = {}
        for form in _FORMS:
            self._form = form
            try:
                answer = self._ask(self._body(request) | {"max_tokens": 1})
            except _Refused as refusal:
                if refusal.status not in _MALFORMED:
                    raise
                findings[form.prompt] = str(refusal).rstrip(".")
                continue
            if answer.prompt_tokens == len(request.tokens):
                # So that the tokenizer is loaded before several threads want it.
                self._as_reply(request, answer)
                return
            findings[form.prompt] = f"it counts {answer.prompt_tokens} tokens"
        raise UserError(
            f"{self._url} does not read a prompt of {len(request.tokens)} tokens as we do. "
            + "".join(f"As {form}: {finding}. " for form, finding in findings.items())
            + "Check that it serves this model, with the model's own tokenizer."
        )

    def complete(self, request: CompletionRequest, settings: EvalConfig) -> Reply:
        sampling = {
            "max_tokens": request.max_new_tokens,
            "temperature": settings.temperature,
            "top_p": settings.top_p if settings.temperature else 1,
            "seed": request.seed,
        }
        answer = self._ask(self._body(request) | sampling)
        # Given text, a server may join tokens where the prompt meets the reply's earlier turns.
        slack = _JOINED_TOKENS * (request.is_continued and self._form.prompt != _TOKENS)
        if abs(answer.prompt_tokens - len(request.tokens)) > slack:
            raise UserError(
                f"{self._url} read the {len(request.tokens)} tokens of problem "
                f"{request.problem + 1} as {answer.prompt_tokens}. Check its tokenizer and "
                "context length."
            )
        return self._as_reply(request, answer)

    def _as_reply(self, request: CompletionRequest, answer: _Completion) -> Reply:
        """From token ids where there are any: a server may load the tokenizer wrongly."""
        if answer.token_ids:
            reply = self._reader.reply(request, self._reader.until_the_end(answer.token_ids))
            return replace(reply, cut_off=reply.cut_off and answer.cut_off)
        text, cut_off = answer.text, answer.cut_off
        # A byte-level vocabulary spells a space as Ġ.
        if text.count("Ġ") > 1 and " " not in text:
            raise UserError(
                f"{self._url} gives no token ids, and its text is garbled: {text[:40]!r}. Have it "
                "load a tokenizer_config.json whose tokenizer_class is PreTrainedTokenizerFast."
            )
        # Some servers leave the stop text in.
        if (stop := self._set.stop_text) and stop in text:
            text, cut_off = text.partition(stop)[0], False
        return Reply(request.problem, request.sample, text, answer.tokens, cut_off)

    def _body(self, request: CompletionRequest) -> dict[str, Any]:
        bos = self._set.bos if self._form.prompt == _TEXT_WITHOUT_BOS else None
        text = request.prompt.removeprefix(bos or "")
        body: dict[str, Any] = {"prompt": request.tokens if self._form.prompt == _TOKENS else text}
        if stop_texts := self._reader.stop_texts():
            body["stop"] = stop_texts
        # In some models `</think>` is a special token, and the grader must see it.
        values = dict(zip(_EXTENSIONS, (self._set.stop_tokens, False, True), strict=True))
        return body | {name: values[name] for name in self._form.extensions}

    def _ask(self, body: dict[str, Any]) -> _Completion:
        try:
            return retry(lambda: self._post(body), self._url, ATTEMPTS)
        except TransientError as error:
            raise UserError(f"{self._url} failed {ATTEMPTS} times: {error}.") from None

    def _post(self, body: dict[str, Any]) -> _Completion:
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        data = json.dumps({"model": self._model} | body).encode()
        request = urllib.request.Request(f"{self._url}/completions", data, headers)
        try:
            with self._opener.open(request, timeout=self._timeout) as response:
                return _read_completion(json.load(response))
        except urllib.error.HTTPError as error:
            cause = f"HTTP {error.code}: {self._hide_key(error.read(2000))[:300]}"
            if error.code >= 500 or error.code in _WORTH_RETRYING:
                raise TransientError(cause) from None
            hint = " Check SNAKETUNE_API_KEY." if error.code in (401, 403) else ""
            raise _Refused(f"{self._url} answered {cause}.{hint}", error.code) from None
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise TransientError(str(error) or type(error).__name__) from None

    def _hide_key(self, said: bytes) -> str:
        text = said.decode(errors="replace")
        return text.replace(self._key, "[key]") if self._key else text


def _read_completion(answer: Any) -> _Completion:
    try:
        choice, usage = answer["choices"][0], answer["usage"]
        text, reason = choice["text"], choice["finish_reason"]
        counts = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
    except (KeyError, IndexError, TypeError):
        raise ValueError("its answer lacks a completion or token counts") from None
    # vLLM answers 200 with the reason `abort` when it shuts down in the middle of a reply.
    if reason not in ("stop", "length") or not isinstance(text, str):
        raise ValueError(f"the reply ended for the reason {reason!r}")
    return _Completion(text, choice.get("token_ids"), reason == "length", *counts)
