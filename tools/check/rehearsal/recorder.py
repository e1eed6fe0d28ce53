# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Turns torch operations into launches of a `LaunchQueue`, without running them.

Results get their shapes from the meta device, and their memory from the queue.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tools.check.rehearsal import streams
from tools.check.rehearsal.schedule import Kernel
from tools.check.stand_ins.addresses import weak_ref_tensor

_aten = torch.ops.aten
_ALLOCATIONS = {
    _aten.empty,
    _aten.empty_like,
    _aten.empty_strided,
    _aten.empty_permuted,
    _aten.new_empty,
    _aten.new_empty_strided,
}
_ONLY_METADATA = {_aten._unsafe_view, _aten.lift_fresh, _aten.is_pinned}
_HOST_OPS = ("profiler::", "_C::weak_ref_tensor")
# Their operations are Python that launches kernels.
_PYTHON_NAMESPACES = ("vllm", "vllm_ir")
_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)

# By address, tensors that a real run keeps on the host. Reading them does not wait.
_host_tensors: dict[int, torch.Tensor] = {}
# Every thread that records shares the last one.
_active_queues: list[streams.LaunchQueue] = []


def _synchronize_stream(operation: str) -> None:
    if (queue := streams.get_queue()) is not None:
        frontier = queue.get_frontier(streams.get_current_stream())
        queue.synchronize(frontier or (), operation)


def _reads_on_the_host(op: Any, args: Any) -> bool:
    if op.overloadpacket in (_aten.index, _aten.index_put, _aten.index_put_):
        is_masked = any(i is not None and i.element_size() == 1 for i in args[1])
        # torch turns writing one value through a mask into `masked_fill`.
        return is_masked and (op is _aten.index.Tensor or args[2].numel() > 1)
    if op is _aten.repeat_interleave.Tensor:
        return False  # without `output_size`, the meta device raises an error
    tags = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
    return any(tag in op.tags for tag in tags)


def _to_meta(tensor: torch.Tensor) -> torch.Tensor:
    layout = tensor.shape, tensor.stride()
    return torch.empty_strided(*layout, dtype=tensor.dtype, device="meta")


def _compute_into(compute: Kernel, targets: list[torch.Tensor | None]) -> None:
    for target, value in zip(targets, tree_leaves(compute()), strict=True):
        if target is not None:
            target.copy_(value)


class _Recorder(TorchDispatchMode):
    def __init__(self, queue: streams.LaunchQueue) -> None:
        super().__init__()
        self.queue = queue

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.name().startswith(_HOST_OPS):
            return op(*args, **kwargs)
        with self:
            if op.namespace in _PYTHON_NAMESPACES:
                return op.redispatch(_KERNEL, *args, **kwargs)
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        is_view = op.is_view or torch.Tag.inplace_view in op.tags
        if is_view or op.overloadpacket in _ONLY_METADATA:
            return op(*args, **kwargs)
        if op.namespace == "c10d":  # gloo reads its inputs on threads of its own
            _synchronize_stream(f"a blocking collective ({op})")
        elif not _reads_on_the_host(op, args):
            return self._record(op, args, kwargs)
        elif args[0].data_ptr() not in _host_tensors:
            _synchronize_stream(f"reading a value on the host ({op})")
        return op(*args, **kwargs)

    def _record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

        def to_meta(tensor: torch.Tensor) -> torch.Tensor:
            meta = _to_meta(tensor)
            inputs[id(meta)] = meta, tensor
            return meta

        def to_real(meta: torch.Tensor) -> torch.Tensor:
            return inputs[id(meta)][1] if id(meta) in inputs else self._allocate(meta)

        result: Any = None
        if op._schema.returns:
            shapes, options = tree_map_only(torch.Tensor, to_meta, (args, kwargs))
            if any(argument.name == "device" for argument in op._schema.arguments):
                options["device"] = "meta"
            try:
                result = op(*shapes, **options)
            except RuntimeError as error:  # the shape depends on values, or is invalid
                _synchronize_stream(f"reading a value on the host ({op}: {error})")
                with streams.use_queue(None):
                    return op(*args, **kwargs)
            result = tree_map_only(torch.Tensor, to_real, result)
        if op.overloadpacket in _ALLOCATIONS:
            self.queue.initialize(result)
            return result
        args, kwargs = tree_map_only(torch.Tensor, self._borrow, (args, kwargs))
        mutated = {id(tensor) for _, tensor in inputs.values()}
        targets = [
            None if leaf is None or id(leaf) in mutated else weak_ref_tensor(leaf)
            for leaf in tree_leaves(result)
        ]
        compute = functools.partial(op, *args, **kwargs)
        streams.launch(functools.partial(_compute_into, compute, targets))
        return result

    def _allocate(self, meta: torch.Tensor) -> torch.Tensor:
        size = meta.untyped_storage().nbytes()
        storage = self.queue.allocate(size, streams.get_current_stream())
        layout = meta.storage_offset(), meta.shape, meta.stride()
        return torch.empty(0, dtype=meta.dtype).set_(storage, *layout)

    def _borrow(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.untyped_storage().nbytes() <= 8 and not tensor.ndim:
            return tensor  # may be a Python number, which a launch takes by value
        self.queue.borrow(tensor)
        return weak_ref_tensor(tensor)


def _patch_tensor_methods() -> contextlib.AbstractContextManager[Any]:
    """These methods bypass torch's dispatcher."""

    def data_ptr(tensor: torch.Tensor) -> int:
        if (queue := streams.get_queue()) is not None:
            queue.borrow(tensor)
        return torch._C.TensorBase.data_ptr(tensor)

    def make_reader(name: str) -> Callable[..., Any]:
        def read(*args: Any, **kwargs: Any) -> Any:
            _synchronize_stream(f"reading a value on the host ({name})")
            with streams.run_immediately():
                return getattr(torch._C.TensorBase, name)(*args, **kwargs)

        return read

    names = "tolist", "numpy", "cpu"
    readers: dict[str, Any] = {name: make_reader(name) for name in names}
    return mock.patch.multiple(torch.Tensor, data_ptr=data_ptr, **readers)


@contextlib.contextmanager
def record_launches(queue: streams.LaunchQueue) -> Iterator[None]:
    """Within it, this thread's launches and torch operations go into `queue`."""
    _active_queues.append(queue)
    try:
        with streams.run_immediately(), _patch_tensor_methods(), join_recording():
            yield
    finally:
        _active_queues.pop()


@contextlib.contextmanager
def join_recording() -> Iterator[None]:
    """For a thread that takes turns with the one in `record_launches`, if any."""
    with contextlib.ExitStack() as stack:
        if _active_queues:
            stack.enter_context(streams.use_queue(_active_queues[-1]))
            stack.enter_context(_Recorder(_active_queues[-1]))
        yield


def mark_lora_flags(module: Any) -> None:
    """LoRA's launchers read their flags on the host, which is where those live."""
    make = module.LoRAKernelMeta.make

    def make_and_mark(*args: Any, **options: Any) -> Any:
        metadata = make(*args, **options)
        for name in dir(metadata):
            if name.endswith("_cpu"):
                tensor = getattr(metadata, name)
                _host_tensors[tensor.data_ptr()] = tensor
        return metadata

    module.LoRAKernelMeta.make = staticmethod(make_and_mark)
