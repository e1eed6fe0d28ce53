# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
import contextlib
from unittest import mock

import torch

from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils.torch_utils import set_default_torch_dtype


def group(rank=0, size=1):
    ends = {"is_first_rank": rank == 0, "is_last_rank": rank == size - 1}
    fake = mock.Mock(rank_in_group=rank, world_size=size, **ends)
    fake.device_group.size.return_value = size
    return fake


@contextlib.contextmanager
def rank_model(config, rank, device):
    """One rank's model. Building it needs the groups' sizes, but no other rank."""
    parallel = config.parallel_config
    stage, rank = divmod(rank, parallel.tensor_parallel_size)
    tensor = group(rank, parallel.tensor_parallel_size)
    groups = {
        "_TP": tensor,
        "_EP": tensor,
        "_ETP": tensor,
        "_PP": group(stage, parallel.pipeline_parallel_size),
    }
    groups |= {name: group() for name in ("_DP", "_PCP", "_DCP")}
    config.compilation_config.static_forward_context.clear()
    with mock.patch.multiple(parallel_state, **groups), set_current_vllm_config(config):
        with set_default_torch_dtype(config.model_config.dtype), torch.device(device):
            model = get_model_loader(config.load_config).create_model(
                config, config.model_config
            )
        yield model
