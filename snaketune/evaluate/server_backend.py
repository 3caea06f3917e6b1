"""Generate on an OpenAI-compatible server: one that this job starts, or that the user named."""

import os
import queue
import secrets
import threading
from contextlib import AbstractContextManager, nullcontext

from snaketune.errors import UserError
from snaketune.evaluate.client import Client
from snaketune.evaluate.journal import Journal
from snaketune.evaluate.records import ProblemSet, Reply, Request
from snaketune.evaluate.server import server_command, serving
from snaketune.job import Job
from snaketune.processes import free_ports
from snaketune.progress import Progress


def generate_on_server(job: Job, problem_set: ProblemSet, requests: list[Request]) -> None:
    named, seconds = job.settings["server"], 60 * job.options["timeout_minutes"]
    server: AbstractContextManager[None] = nullcontext()
    if "url" in named:
        key = os.environ.get("SNAKETUNE_API_KEY", "").strip()
        client = Client(named["url"], named["model"], problem_set, seconds, key)
    else:
        model, port = job.inputs["model"].absolute(), free_ports(1)[0]
        # Every user of the node can reach a loopback port.
        key = secrets.token_urlsafe(32)
        client = Client(f"http://127.0.0.1:{port}/v1", str(model), problem_set, seconds, key)
        command = server_command(job.settings, model, port, job.options["gpus"])
        log_path = job.state / f"server-{job.part}.log"
        server = serving(command, key, client.is_ready, log_path, seconds)
    with server:
        client.agree_on_prompts(requests[0])
        _ask_all(job, client, requests)


def _ask_all(job: Job, client: Client, requests: list[Request]) -> None:
    """After a failure no new request is sent, but the replies under way are still saved."""
    waiting, has_failed = list(reversed(requests)), threading.Event()
    results: queue.Queue[Reply | Exception | None] = queue.Queue()

    def ask() -> None:
        while not has_failed.is_set():
            try:
                request = waiting.pop()
            except IndexError:
                break
            try:
                results.put(client.complete(request, job.settings))
            except Exception as error:
                has_failed.set()
                results.put(error)
        results.put(None)

    askers = min(job.options["concurrency"], len(requests))
    # Daemons, unlike an executor's threads, so that Ctrl-C does not wait for long replies.
    for _ in range(askers):
        threading.Thread(target=ask, daemon=True).start()
    journal, errors = Journal(job.state), []
    with Progress("generate", len(requests), "reply") as progress:
        while askers:
            result = results.get()
            if result is None:
                askers -= 1
            elif isinstance(result, Reply):
                journal.add([result])
                progress.advance()
            else:
                errors.append(result)
    if errors and isinstance(errors[0], UserError):
        resumes = " The finished replies are saved, so the same command goes on from there."
        is_ours = "url" not in job.settings["server"]
        raise UserError(f"{errors[0]} Nothing was scored.{resumes * is_ours}")
    if errors:
        raise errors[0]
