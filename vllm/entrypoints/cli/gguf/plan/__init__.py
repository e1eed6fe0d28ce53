# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Say whether a model fits on some GPUs, with how much context, and how to start it."""

from vllm.entrypoints.cli.gguf.plan.answer import report
from vllm.entrypoints.cli.gguf.plan.arguments import add_arguments
from vllm.entrypoints.cli.gguf.plan.gpus import GIB, KNOWN_GPUS

__all__ = ["GIB", "KNOWN_GPUS", "add_arguments", "report"]
