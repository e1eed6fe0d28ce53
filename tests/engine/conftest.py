# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
import subprocess
import sys

import pytest

from tests.models import FIXTURES, ROOT
from tools.check import server


@pytest.fixture(scope="session")
def serve():
    def serve(*arguments, **env):
        return server.serve(*arguments, env={"TRITON_INTERPRET": "0"} | env)

    return serve


@pytest.fixture(scope="session")
def check_parity():
    def check(running, name, *options):
        command = [sys.executable, ROOT / "tools/parity.py", FIXTURES / name, *options]
        result = subprocess.run(
            [*command, "--url", running.url], capture_output=True, text=True
        )
        assert result.returncode == 0, (
            result.stdout + result.stderr + running.log()[-4000:]
        )

    return check
