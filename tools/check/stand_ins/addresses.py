# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Tensors over memory that they do not own."""

import ctypes

import torch


def at_address(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The same memory as a tensor on `device`, which does not keep it alive."""
    own = like.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        own.data_ptr(), device, own.nbytes()
    )
    layout = like.storage_offset(), like.shape, like.stride()
    return torch.empty(0, dtype=like.dtype, device=device).set_(storage, *layout)


def weak_ref_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return at_address(tensor, tensor.device)


def seen_from_the_gpu(tensor: torch.Tensor) -> torch.Tensor:
    """Pinned memory has the same address on the host and on every GPU."""
    pinned = tensor.pin_memory()
    view = at_address(pinned, torch.device("cuda", torch.cuda.current_device()))
    view.untyped_storage().owner = pinned  # type: ignore[attr-defined]
    return view


def swap_blocks_batch(
    sources: torch.Tensor,
    targets: torch.Tensor,
    sizes: torch.Tensor,
    in_any_order: bool = False,
) -> None:
    """Copies between addresses, which the three tensors hold on the host."""
    copies = zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True)
    if not torch.cuda.is_available():
        for copy in copies:
            ctypes.memmove(*copy)
        return
    driver, stream = ctypes.CDLL("libcuda.so.1"), torch.cuda.current_stream()
    for copy in copies:
        if error := driver.cuMemcpyAsync(
            *map(ctypes.c_uint64, (*copy, stream.cuda_stream))
        ):
            raise RuntimeError(f"cuMemcpyAsync failed with error {error}.")
