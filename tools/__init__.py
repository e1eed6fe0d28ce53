# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Tools to `build`, `check` and `submit` the fork."""

import importlib.util
from pathlib import Path

# By its path: importing `vllm` takes seconds, and a build has no such package yet.
_table = Path(__file__).resolve().parents[1] / "vllm/moved_names.py"
_spec = importlib.util.spec_from_file_location("moved_names", _table)
assert _spec and _spec.loader
_spec.loader.exec_module(importlib.util.module_from_spec(_spec))
