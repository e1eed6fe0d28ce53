# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Python runs this in each process of a rehearsal."""

import importlib
import sys
from pathlib import Path

# Only while importing: the checkout's other folders must not hide any package.
sys.path.insert(0, str(Path(__file__).parents[4]))
rehearsal = importlib.import_module("tools.check.rehearsal")
del sys.path[0]

rehearsal.install()
