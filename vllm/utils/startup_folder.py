# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A folder for the processes of one start. It is gone once the engines are up."""

import os
from pathlib import Path

CAUSE_PATH_VARIABLE = "_VLLM_STARTUP_FAILURE"
"""Names the file in that folder to which the first process that fails writes."""


def shared_folder() -> Path | None:
    path = os.environ.get(CAUSE_PATH_VARIABLE)
    return Path(path).parent if path else None
