"""Generate with transformers: one process, with its own copy of the model, for each GPU."""

import multiprocessing
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import torch

from snaketune.command import log_to_stderr
from snaketune.data.tokenizer import Tokenizer
from snaketune.devices import DTYPES, pick_device
from snaketune.errors import UserError
from snaketune.evaluate.decoding import Decoder
from snaketune.evaluate.journal import Journal
from snaketune.evaluate.records import CompletionRequest, ProblemSet, Reply
from snaketune.evaluate.stages import Generate
from snaketune.job import Job
from snaketune.models.loading import load_model
from snaketune.processes import die_with_parent
from snaketune.progress import Progress

# More than any stop text takes.
_TOKENS_SEARCHED = 8


def generate_locally(
    stage: Generate, job: Job, problem_set: ProblemSet, groups: list[list[CompletionRequest]]
) -> None:
    count = max(1, min(stage.gpus, len(groups)))
    if count == 1:
        _generate_on_device(stage, job, problem_set, groups, 0, 1)
        return
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(count, context, _start_worker, max_tasks_per_child=1) as pool:
        shares = [
            pool.submit(
                _generate_on_device, stage, job, problem_set, groups[index::count], index, count
            )
            for index in range(count)
        ]
        try:
            for share in shares:
                share.result()
        except BrokenProcessPool:
            raise UserError(
                "A generation process was killed, perhaps for lack of memory. Finished replies "
                "are saved: run the same command again."
            ) from None


def _start_worker() -> None:
    log_to_stderr()
    die_with_parent()


def _generate_on_device(
    stage: Generate,
    job: Job,
    problem_set: ProblemSet,
    groups: list[list[CompletionRequest]],
    index: int,
    count: int,
) -> None:
    settings, stop_text = stage.settings, problem_set.stop_text
    device = pick_device(stage.device, index)
    torch.set_num_threads(max(1, job.cores // count))
    tokenizer = Tokenizer(stage.model.path, stage.trust_remote_code)
    stop_tokens = set(problem_set.stop_tokens)

    def has_ended(tokens: list[int]) -> bool:
        return tokens[-1] in stop_tokens or bool(
            stop_text and stop_text in tokenizer.decode(tokens[-_TOKENS_SEARCHED:])
        )

    def as_reply(request: CompletionRequest, tokens: list[int]) -> Reply:
        # Special tokens stay in the text: in some models, `</think>` is one.
        text = tokenizer.decode(tokens[:-1] if tokens[-1] in stop_tokens else tokens)
        text = text.partition(stop_text)[0] if stop_text else text
        return Reply(request.problem, request.sample, text, len(tokens), not has_ended(tokens))

    journal = Journal(job.state)
    try:
        dtype = DTYPES[stage.precision]
        model = load_model(stage.model.path, device, dtype, stage.trust_remote_code)
        sampling = settings.temperature, settings.top_p if settings.temperature else 1
        decoder = Decoder(model, settings.batch_size, has_ended, *sampling)
        with Progress(f"generate on {device}", sum(map(len, groups)), "reply") as progress:
            for group in groups:
                journal.add([as_reply(*done) for done in _with_progress(decoder, group, progress)])
    except torch.OutOfMemoryError:
        raise UserError(
            f"{device} ran out of memory. Lower eval.batch_size or eval.max_new_tokens, or, if the "
            "model does not fit one GPU, set eval.backend: server."
        ) from None


def _with_progress(
    decoder: Decoder, group: list[CompletionRequest], progress: Progress
) -> Iterator[tuple[CompletionRequest, list[int]]]:
    started, written, note = time.monotonic(), 0, ""

    def on_tokens(count: int) -> None:
        nonlocal written, note
        written += count
        note = f"{written / (time.monotonic() - started):,.0f} tokens/s"
        progress.advance(0, note)

    for done in decoder.run(group, on_tokens):
        progress.advance(1, note)
        yield done
