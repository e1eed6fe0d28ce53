# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
import os
import sys

import pytest
import torch

os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ["VLLM_HOST_IP"] = "127.0.0.1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["HF_HUB_OFFLINE"] = "1"
if not torch.cuda.is_available() and "tools.check.rehearsal" not in sys.modules:
    os.environ["TRITON_INTERPRET"] = "1"
    import tests.interpreter.sitecustomize  # noqa: F401
if "PYTEST_XDIST_WORKER" in os.environ:
    # Tests run side by side, and idle OpenMP threads would spin on each other's cores.
    os.environ["OMP_WAIT_POLICY"] = "passive"


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["VLLM_CACHE_ROOT"] = str(tmp_path_factory.mktemp("vllm-cache"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
