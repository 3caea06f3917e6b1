"""Snakemake's Slurm executor, changed so that the workflow never waits for ever or submits twice.

Loading this file puts it in the stock one's place, so there is no plugin to install. Jobs of other
workflows are left to the stock code. The decisions are made in snaketune/cluster/watch.py.
"""

import asyncio
import os
import threading
import time
from collections.abc import AsyncIterator
from functools import cached_property
from pathlib import Path
from typing import Any

from snakemake_executor_plugin_slurm import Executor
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry

from snaketune.cluster import slurm
from snaketune.cluster.allocation import RESTARTS_VARIABLE
from snaketune.cluster.takeover import job_name, others_jobs
from snaketune.cluster.watch import Decision, Watch
from snaketune.errors import UserError
from snaketune.store.plan import Plan
from snaketune.store.redo import with_redo_advice
from snaketune.store.runner import is_reused

LONGEST_PAUSE_SECONDS = 30


class WatchfulExecutor(Executor):
    run_uuid: str

    def __init__(self, workflow: Any, logger: Any) -> None:
        # First, because the base class starts the polling thread.
        self._watches: dict[Any, Watch] = {}
        self._submitted: set[str] = set()
        self._submitting = threading.RLock()
        self._is_cancelled = False
        self._outage = slurm.Outage()
        self._pause = 0.0
        super().__init__(workflow, logger)

    @cached_property
    def _plan(self) -> Plan:
        return Plan.read(Path(os.environ["SNAKETUNE_PLAN"]))

    def run_job(self, job: Any) -> None:
        with self._submitting:
            if self._is_cancelled:
                return
            if job.is_group() or not all(".snakemake/snaketune/" in f for f in job.output or [""]):
                super().run_job(job)
                return
            # Nobody reads this thread's exceptions, and the workflow would wait for ever.
            try:
                self._submit_or_await(job)
            except Exception as error:
                self._fail(SubmittedJobInfo(job), f"It could not be submitted: {error}")

    def _submit_or_await(self, job: Any) -> None:
        if job not in self._watches:
            step = self._plan.step(job.wildcards.step)
            self._watches[job] = Watch(self._plan, step, int(job.wildcards.part))
        watch, self._pause = self._watches[job], 0
        name = job_name(watch.product, self.workflow.executor_settings.jobname_prefix)
        # Held until sbatch returns, so that of two runs started together only one submits.
        with watch.product.lock("submit"):
            try:
                others = others_jobs(name, self._submitted)
            except slurm.NoAnswer as error:
                # With no job to its name, it is offered again after the next poll.
                self._tolerate_outage(error)
                watch.awaited = []
                self.report_job_submission(SubmittedJobInfo(job, aux={}))
                return
            self._outage.end()
            if others:
                watch.wait_for(others)
                self.report_job_submission(SubmittedJobInfo(job, others[0], aux={}))
                return
            if is_reused(self._plan, self._plan.step(job.wildcards.step)):
                self._act(SubmittedJobInfo(job, aux={}), Decision("done"))
                return
            watch.before_submitting()
            # The base class names every job after the run.
            run, self.run_uuid = self.run_uuid, name
            try:
                super().run_job(job)
            finally:
                self.run_uuid = run

    def _report_job_submission_threadsafe(self, job_info: SubmittedJobInfo) -> None:
        if watch := self._watches.get(job_info.job):
            watch.job = str(job_info.external_jobid)
            watch.slurm_log = next(iter(_logs(job_info)), None)
            self._submitted.add(watch.job)
        super()._report_job_submission_threadsafe(job_info)

    def format_job_exec(self, job: Any) -> str:
        command = super().format_job_exec(job)
        if not (watch := self._watches.get(job)):
            return command
        # The job would end, and Slurm kill its ranks in mid-save, if any shell above them died of
        # SIGTERM. The jobstep layer has such a shell, and only starts Snakemake a second time.
        command = command.replace(self.additional_general_args(), "")
        return f"trap : TERM USR1; export {RESTARTS_VARIABLE}={watch.restarts}; {command}"

    async def check_active_jobs(self, active_jobs: list[Any]) -> AsyncIterator[SubmittedJobInfo]:
        ours = [info for info in active_jobs if info.job in self._watches]
        if theirs := [info for info in active_jobs if info.job not in self._watches]:
            async for info in super().check_active_jobs(theirs):
                yield info
        for info in self._follow(ours):
            yield info
        # Short jobs are noticed soon, and long ones spare the controller.
        shortest = self.workflow.remote_execution_settings.seconds_between_status_checks
        self._pause = max(shortest, min(LONGEST_PAUSE_SECONDS, self._pause * 1.1))

    def _follow(self, infos: list[SubmittedJobInfo]) -> list[SubmittedJobInfo]:
        """Those that are still to be waited for."""
        jobs = {job for info in infos for job in self._watches[info.job].jobs}
        try:
            statuses = slurm.statuses(jobs) if jobs else {}
        except slurm.NoAnswer as error:
            try:
                self._tolerate_outage(error)
            except UserError as verdict:
                for info in infos:
                    self._fail(info, str(verdict))
                return []
            return infos
        if jobs:
            self._outage.end()
        decisions = [(info, self._watches[info.job].decide(statuses)) for info in infos]
        for info, decision in decisions:
            self._act(info, decision)
        return [info for info, decision in decisions if decision.action == "wait"]

    def _act(self, info: SubmittedJobInfo, decision: Decision) -> None:
        if decision.action == "stop":
            self._fail(info, decision.reason)
        elif decision.action == "submit":
            if decision.reason:
                self.logger.warning(decision.reason)
            self.run_job(info.job)
        elif decision.action == "done":
            del self._watches[info.job]
            self._pause = 0
            if not self.workflow.executor_settings.keep_successful_logs:
                for path in _logs(info):
                    Path(path).unlink(missing_ok=True)
            self.report_job_success(info)

    def _fail(self, info: SubmittedJobInfo, reason: str) -> None:
        self._watches.pop(info.job, None)
        self.report_job_error(info, msg=f"{reason}\n", aux_logs=_logs(info))

    def _tolerate_outage(self, error: slurm.NoAnswer) -> None:
        try:
            self._outage.tolerate(error)
        except UserError as verdict:
            raise UserError(with_redo_advice(str(verdict), self._plan)) from None

    def cancel_jobs(self, active_jobs: list[SubmittedJobInfo]) -> None:
        """Ours by our own record, since `active_jobs` is empty during a poll. Never another's."""
        with self._submitting:
            self._is_cancelled = True
            watches = dict(self._watches)
        ours = [SubmittedJobInfo(job, watch.job) for job, watch in watches.items() if watch.job]
        super().cancel_jobs([*ours, *(info for info in active_jobs if info.job not in watches)])

    async def sleep(self) -> None:
        """In slices, so that neither a new job nor Ctrl-C waits out a long pause."""
        began = time.monotonic()
        shortest = self.workflow.remote_execution_settings.seconds_between_status_checks
        while self.wait and time.monotonic() - began < max(shortest, self._pause):
            await asyncio.sleep(0.2)


def _logs(info: SubmittedJobInfo) -> list[str]:
    return [str(path)] if (path := (info.aux or {}).get("slurm_logfile")) else []


ExecutorPluginRegistry().get_plugin("slurm").executor = WatchfulExecutor
