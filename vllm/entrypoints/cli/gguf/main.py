# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The arguments of `vllm gguf`, and how its reports are printed."""

import argparse
import contextlib
import json
import logging
import sys
from collections.abc import Iterator
from typing import Any

from vllm.entrypoints.cli.gguf import HELP, check, inspect, plan
from vllm.entrypoints.cli.gguf.doctor import command as doctor
from vllm.entrypoints.cli.gguf.plan import text as plan_text
from vllm.transformers_utils.gguf import GGUFError, printable
from vllm.utils.argparse_utils import FlexibleArgumentParser


def _cell(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int) and "bytes" in name:
        unit, size = ("GB", 1e9) if value >= 1e9 else ("MB", 1e6)
        return f"{value:,}" if value < 1e6 else f"{value / size:,.2f} {unit}"
    return f"{value:,}" if isinstance(value, int) else printable(str(value))


def table(report: dict[str, Any]) -> str:
    rows: list[tuple[str, str]] = []
    for name, value in report.items():
        label = name.replace("_", " ")
        if isinstance(value, dict):
            rows += [(label, "")] if value else []
            rows += [(f"  {printable(k)}", _cell(name, v)) for k, v in value.items()]
        elif isinstance(value, list):
            rows += [("" if i else label, _cell(name, v)) for i, v in enumerate(value)]
        elif value is not None:
            rows.append((label, _cell(name, value)))
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:{width}}  {cell}".rstrip() for label, cell in rows)


def _plan_tables(report: dict[str, Any]) -> str:
    return "\n".join([table(plan_text.summary(report)), *plan_text.tables(report)])


@contextlib.contextmanager
def _without_logs(level: int) -> Iterator[None]:
    """The standard output, to which vLLM logs, must hold only the report."""
    before = logging.root.manager.disable
    logging.disable(max(level, before))
    try:
        yield
    finally:
        logging.disable(before)


def _print_report(args: argparse.Namespace) -> None:
    is_plan = args.report is plan.report  # it tries layouts, some of which vLLM logs
    with _without_logs(logging.INFO if is_plan else logging.NOTSET):
        report = args.report(args)
    as_text = _plan_tables if is_plan else table
    print(json.dumps(report, indent=2) if args.json else as_text(report))
    if "error" in report:
        sys.exit(f"error: {report['error']}")


def _parse(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    try:
        with _without_logs(logging.WARNING):
            return parser.parse_args(arguments)
    except IndexError:  # it takes any word with a dash and a dot for a dotted key
        fault = f"{arguments[-1]} is a dotted key without a value, or negative"
    except (OSError, ValueError) as error:  # of --config FILE
        fault = str(error)
    parser.error(fault)


def main(arguments: list[str]) -> None:
    # The outer parser rewrites underscores and dotted keys, as it does for `serve`.
    parser = FlexibleArgumentParser(
        prog="vllm gguf", description=HELP, formatter_class=argparse.HelpFormatter
    )
    commands = parser.add_subparsers(
        required=True, parser_class=argparse.ArgumentParser
    )
    for name, module in {"inspect": inspect, "plan": plan, "check": check}.items():
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__
        )
        command.add_argument(
            "file", help="a GGUF file, a shard, a folder, repo:QUANT or repo/file.gguf"
        )
        command.add_argument("--revision", help="as for `vllm serve`")
        command.add_argument("--json", action="store_true", help="print JSON")
        module.add_arguments(command)
        command.set_defaults(run=_print_report, report=module.report)
    about = doctor.__doc__
    command = commands.add_parser("doctor", help=about, description=about)
    command.add_argument("--json", action="store_true", help="print JSON")
    doctor.add_arguments(command)
    command.set_defaults(run=doctor.run)
    args = _parse(parser, arguments)
    try:
        args.run(args)
    except GGUFError as error:
        if args.json:
            print(json.dumps({"ok": False, "error": str(error)}))
        raise
