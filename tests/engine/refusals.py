# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Prints how the command would end for each set of options, on a CPU or a faked GPU."""

import json
import os
import shlex
import sys
from unittest import mock


def ending(parser, line):
    from vllm.entrypoints.cli.gguf import report_errors

    words = shlex.split(line)
    env = dict([words.pop(0).split("=")]) if words[0].startswith("VLLM_") else {}
    arguments = EngineArgs.from_cli_args(parser.parse_args(words))
    try:
        with mock.patch.dict(os.environ, env), report_errors():
            arguments.create_engine_config()
    except SystemExit as end:
        return end.code
    except Exception as error:
        return f"a traceback of {error!r}"
    return "it starts"


if __name__ == "__main__":
    device, *lines = sys.argv[1:]
    if device == "gpu":
        import vllm.platforms
        from tests.engine.fake_cuda import FakeCuda

        FakeCuda.device_count = classmethod(lambda cls: 8)
        vllm.platforms._current_platform = FakeCuda()
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    print("\nRESULTS", json.dumps([ending(parser, line) for line in lines]))
