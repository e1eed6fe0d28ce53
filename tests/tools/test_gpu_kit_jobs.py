# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The kit's jobs. `make check-kit` tests the whole kit."""

import math
import sys
import threading
import time
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest

from tools.check.gpu_kit.jobs import Command, Outcome, Verdict, late_compilations
from tools.check.gpu_kit.scheduler import run_jobs
from tools.check.gpu_kit.steps import STEPS, get_quick_steps, select_jobs
from vllm.utils import jit_monitor


def run(code, seconds=600, **options):
    job = Command("A job", [sys.executable, "-u", "-c", code], **options)
    return job.run(time.monotonic() + seconds)


def test_a_verdict_comes_with_the_output():
    assert run("print('figures')") == (Verdict.PASSED, "figures\n")
    assert run("exit('broken')") == (Verdict.FAILED, "broken\n")


def test_a_job_is_skipped_with_the_reason_if_the_machine_cannot_run_it():
    verdict, text = run("exit(1)", needs=["env", "no-such-program"])
    assert verdict == Verdict.SKIPPED and "no-such-program" in text


def test_a_job_that_hangs_is_ended():
    assert run("import time; time.sleep(999)", seconds=0.1).verdict == Verdict.LATE


def test_a_job_leaves_no_process():
    _, text = run("import subprocess; print(subprocess.Popen(['sleep', '999']).pid)")
    left = [p for p in psutil.process_iter() if p.pid == int(text)]
    _, alive = psutil.wait_procs(left, timeout=5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_only_our_kernels_count_as_compiled_late():
    """The lines are vLLM's own. If it reworded them, no kernel would ever seem late."""
    with mock.patch.object(jit_monitor, "logger") as logger:
        for kernel in ("_topk_log_softmax_kernel", "score_keys"):
            jit_monitor._log_triton_jit_compile(kernel, {})
    log = "\n".join(call.args[0] % call.args[1:] for call in logger.method_calls)
    assert late_compilations(log) == ["score_keys"]


def make_job(name, function, after=""):
    def run(deadline):
        function()
        return Outcome(Verdict.PASSED, "")

    return SimpleNamespace(name=name, after=after, run=run)


def test_scheduler_starts_a_job_only_after_its_dependency_is_reported():
    reported, has_reported_other = [], threading.Event()
    seen_by_dependent = []
    jobs = [
        make_job("compiler", lambda: has_reported_other.wait(60)),
        make_job("dependent", lambda: seen_by_dependent.extend(reported), "compiler"),
        make_job("other", lambda: None, after="a job that was not selected"),
    ]
    for result in run_jobs(jobs, 3, math.inf):
        reported.append(result.job.name)
        has_reported_other.set()
    assert reported == ["other", "compiler", "dependent"]
    assert seen_by_dependent == ["other", "compiler"]


def test_scheduler_reports_a_crash_and_continues():
    jobs = [make_job("crash", lambda: 1 / 0), make_job("next", lambda: None, "crash")]
    crash, following = run_jobs(jobs, 1, math.inf)
    assert crash.outcome.verdict == Verdict.FAILED
    assert "ZeroDivisionError" in crash.outcome.text
    assert following.outcome.verdict == Verdict.PASSED


def test_scheduler_starts_no_job_after_the_deadline():
    (result,) = run_jobs([make_job("late", lambda: 1 / 0)], 1, -math.inf)
    assert result.outcome.verdict == Verdict.LATE


def test_quick_steps_end_within_eight_minutes_and_compile_once():
    steps = get_quick_steps().values()
    assert all(0 < step.quick_deadline < 8 * 60 for step in steps)
    servers = [
        job for step in steps for job in step.jobs(False) if hasattr(job, "tp_size")
    ]
    assert sorted(job.tp_size for job in servers if not job.after) == [1, 2]


def test_select_jobs_keeps_the_requested_order_and_drops_empty_steps():
    selected = select_jobs(STEPS, [6, 1, 2], "glm5 with", is_rehearsal=False)
    assert [(n, [job.name for job in jobs]) for n, jobs in selected.items()] == [
        (6, ["glm5 with --cpu-moe", "glm5 with --n-cpu-moe"]),
        (2, ["glm5 with MTP", "glm5 with the fp8 cache"]),
    ]


@pytest.mark.parametrize(
    "numbers, name_part, message",
    [([7], "", r"Step 7 is not one of \[1, 2, 3\]"), ([], "Tuner", "has 'Tuner' in")],
)
def test_select_jobs_rejects_what_quick_steps_lack(numbers, name_part, message):
    with pytest.raises(SystemExit, match=message):
        select_jobs(get_quick_steps(), numbers, name_part, is_rehearsal=False)
