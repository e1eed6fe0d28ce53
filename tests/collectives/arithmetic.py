# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The arithmetic of FlashInfer's and b12x's all-reduce kernels, in torch.

Each function takes the inputs of all ranks, and returns the output on `rank`. They
follow `pcie_ipc_all_reduce.cuh`, `_oneshot_cute.py` and `_twoshot_bf16_cute.py`.
"""

import functools

import torch


def _sum_in_order(values):
    return functools.reduce(torch.add, values)


def _sum_in_float32(values):
    return _sum_in_order([value.float() for value in values])


def _rotate(values, first_index):
    return values[first_index:] + values[:first_index]


def _send(x):
    """FlashInfer polls for +0, so it replaces +0 in the payload by -0."""
    return torch.where(x == 0, -x.abs(), x)


def _gather_from_owner(total, owner_count, local_index):
    """The owner of a shard keeps its sum as computed, and sends it to the others."""
    shards = total.flatten().tensor_split(owner_count)
    received = [s if i == local_index else _send(s) for i, s in enumerate(shards)]
    return torch.cat(received).view_as(total)


def flashinfer_two_ranks(inputs, rank):
    """`ipc_tp2_remote_push_kernel`"""
    return inputs[rank] + _send(inputs[1 - rank])


def flashinfer_one_shot(inputs, rank):
    """`push_oneshot_param_kernel`"""
    return _sum_in_order(map(_send, inputs))


def flashinfer_reduce_scatter(inputs, rank):
    """`ipc_rsag_push_param_kernel`"""
    return _gather_from_owner(_sum_in_order(map(_send, inputs)), len(inputs), rank)


def flashinfer_islands(inputs, rank):
    """`ipc_topo_rsag8_push_param_kernel`: two islands of four ranks."""
    sums = [_sum_in_order(map(_send, inputs[i : i + 4])) for i in (0, 4)]
    total = sums[rank // 4] + _send(sums[1 - rank // 4])
    return _gather_from_owner(total, 4, rank % 4)


def b12x_pull(inputs, rank):
    """The one-shot kernels' default transport."""
    return _sum_in_float32(_rotate(inputs, rank)).to(inputs[0].dtype)


def b12x_stage_push(inputs, rank):
    """The fused kernel with B12X_PCIE_ONESHOT_PUSH=1: the local input comes first."""
    ordered = [inputs[rank], *inputs[:rank], *inputs[rank + 1 :]]
    return _sum_in_float32(ordered).to(inputs[0].dtype)


def b12x_owner_reduce(inputs, rank):
    """The fused kernel's `stage_tp8_owner` mode."""
    sums = [_sum_in_float32(inputs[i : i + 4]) for i in (0, 4)]
    return (sums[rank // 4] + sums[1 - rank // 4]).to(inputs[0].dtype)


def b12x_two_shot(inputs, rank):
    """Each owner sums its shard in rotated order, and all ranks copy the result."""
    shards = [
        b12x_pull(inputs, owner).flatten().tensor_split(len(inputs))[owner]
        for owner in range(len(inputs))
    ]
    return torch.cat(shards).view_as(inputs[0])
