# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Python runs this in each process that the kit starts."""

import os

from tools.check.gpu_kit import shims

shims.install()
if os.getenv(shims.REHEARSAL):
    from tools.check import rehearsal

    rehearsal.install()
