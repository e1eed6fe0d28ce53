# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`vllm gguf`, and the hooks by which `vllm` reaches it.

The commands load no model. They run before the CLI imports the server, which would take
longer than most of them do.
"""

import argparse
import contextlib
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from vllm.entrypoints.cli.gguf import chat_defaults, quick_start
from vllm.entrypoints.cli.types import CLISubcommand
from vllm.transformers_utils.gguf import GGUFError, is_gguf_reference, may_hold_gguf

HELP = "Inspect a GGUF model, plan its deployment, or check its files or the node."


def _refused_options(error: Exception) -> str | None:
    """The message, if upstream raised this as it checked a GGUF model's options."""
    from pydantic import ValidationError

    from vllm.engine.arg_utils import EngineArgs

    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is EngineArgs.create_engine_config.__code__:
            arguments, causes = frame.f_locals["self"], [str(error)]
            model = arguments.model_weights or arguments.model
            if isinstance(error, ValidationError):  # its text quotes the whole input
                causes = [
                    " ".join([*map(str, fault["loc"]), fault["msg"]])
                    for fault in error.errors()
                ]
            cause = " ".join("; ".join(causes).split()).removeprefix("Value error, ")
            return f"{model}: {cause}" if may_hold_gguf(model) else None
    return None


@contextlib.contextmanager
def report_errors() -> Iterator[None]:
    """Ends the command with the cause as its last line, and no traceback."""
    try:
        yield
    except GGUFError as error:
        sys.exit(f"error: {error}")
    except (ValueError, AssertionError, NotImplementedError) as error:
        if not (message := _refused_options(error)):
            raise
        sys.exit(f"error: {message}")
    except RuntimeError as error:
        from vllm.v1.engine.startup_failure import StartupError

        if not isinstance(error, StartupError):
            raise
        sys.exit(f"error: {error}")


def run_early(arguments: list[str]) -> bool:
    """Does what needs no server. True if that was the whole command."""
    with report_errors():
        if arguments[:1] == ["gguf"]:
            from vllm.entrypoints.cli.gguf.main import main

            main(arguments[1:])
            return True
        values = (argument.removeprefix("--model=") for argument in arguments)
        if arguments[:1] == ["serve"] and any(map(is_gguf_reference, values)):
            from vllm.platforms.gpu_survey import find_gpus

            if not find_gpus():
                quick_start.allow_forks()
                quick_start.import_server()
    return False


def complete_arguments(args: argparse.Namespace) -> None:
    """Gives `vllm serve` the defaults that depend on a GGUF model."""
    if args.subparser == "serve":
        with report_errors():
            chat_defaults.apply(args)


def check_adapters(args: argparse.Namespace) -> None:
    """Upstream would find a faulty adapter only after it has loaded the model."""
    if not getattr(args, "lora_modules", None):
        return
    reference = getattr(args, "model_tag", None) or args.model
    if may_hold_gguf(reference):
        from vllm.entrypoints.cli.gguf.adapters import check_lora_modules

        check_lora_modules(args, reference)


class GGUFSubcommand(CLISubcommand):
    """The entry in `vllm --help`. `run_early` has taken the command by then."""

    name = "gguf"

    def subparser_init(self, subparsers: "argparse._SubParsersAction[Any]") -> Any:
        if serve := subparsers.choices.get("serve"):
            serve.set_defaults(**dict.fromkeys(chat_defaults.STOCK_DEFAULTS))
        return subparsers.add_parser(self.name, help=HELP)


def cmd_init() -> list[CLISubcommand]:
    return [GGUFSubcommand()]
