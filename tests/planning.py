# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs `vllm gguf plan` in this process."""

import contextlib
import io
import json
import shlex

from vllm.entrypoints.cli.gguf import run_early

NODE = "--gpu rtx-pro-6000"


def printed(file, flags):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert run_early(["gguf", "plan", str(file), *shlex.split(flags)])
    return output.getvalue()


def plan(file, flags=""):
    """A `--gpu` among the flags replaces the node's."""
    return json.loads(printed(file, f"{NODE} {flags} --json"))


def plan_of_command(command, gpu=NODE):
    _, _, file, *flags = shlex.split(command)
    return plan(file, f"{gpu} {shlex.join(flags)}")
