# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Fills a model from GGUF files, as its load plan says."""

import contextlib
import functools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from vllm.config import (
    LoadConfig,
    ModelConfig,
    VllmConfig,
    get_current_vllm_config_or_none,
    replace,
)
from vllm.logger import init_logger
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.gguf_kernel_check import (
    check_kernels,
    report_layer_backends,
)
from vllm.model_executor.model_loader.gguf_reader import (
    Step,
    dense_step,
    factors_step,
    halves_step,
    packed_steps,
)
from vllm.model_executor.model_loader.weight_utils import (
    enable_tqdm,
    finalize_model_weights,
)
from vllm.platforms import current_platform
from vllm.transformers_utils.gguf import GGUFError, is_gguf_model, name_some
from vllm.transformers_utils.gguf.planning.plan import MTP_LAYER, LoadPlan
from vllm.transformers_utils.gguf.planning.sharding import parts_of
from vllm.utils import gguf_progress
from vllm.utils.idle_warnings import lower_warning

logger = init_logger(__name__)

_READERS = 4
# The plan names a parameter as if an MTP layer or a LoRA's wrapper were what it wraps.
_WRAPPED = ("mtp_block", "base_layer")


def _packed_steps(layer: nn.Module, filled: dict[object, torch.Tensor]) -> list[Step]:
    """`filled` holds the parameters so far, by their source."""
    method: Any = layer.quant_method
    parameters = method.parameters(layer)
    if whole := getattr(method, "whole", None):
        return [halves_step([p.data for p in parameters], method.parts, whole)]
    steps: list[Step] = []
    for parameter, part in zip(parameters, method.parts, strict=True):
        # Tied embeddings: the head shares the table's memory.
        first = filled.setdefault((part.tensor, part.rows, part.columns), parameter)
        parameter.data = first.data
        if first is parameter:
            steps += packed_steps(parameter.data, part)
    if (factors := method.factors(layer)) is not None:
        steps.append(factors_step(factors.data, method.parts))
    return steps


def plan_steps(model: nn.Module, plan: LoadPlan, is_draft: bool = False) -> list[Step]:
    """Matches the real model against the plan, in both directions."""
    # These modules import this package.
    from vllm.model_executor.layers.attention import MLAAttention
    from vllm.model_executor.layers.quantization.gguf.weights import PackedMethod
    from vllm.model_executor.models.utils import (
        StageMissingLayer,
        is_pp_missing_parameter,
    )

    steps: list[Step] = []
    unfilled = {id(parameter): name for name, parameter in model.named_parameters()}
    unused = dict(plan.draft if is_draft else plan.assignments)
    filled: dict[object, torch.Tensor] = {}
    for module in model.modules():
        if isinstance(module, StageMissingLayer):  # the head of an embedding model
            continue
        if isinstance(module, MLAAttention):  # once loaded, it has views of kv_b_proj
            for derived in module.parameters(recurse=False):
                del unfilled[id(derived)]
        # Its own method: a LoRA's wrapper would answer with that of its layer.
        if isinstance(method := vars(module).get("quant_method"), PackedMethod):
            if not method.is_duplicate:
                del unused[method.assignment.target]
            for tensor in (*method.parameters(module), method.factors(module)):
                unfilled.pop(id(tensor), None)  # those on the host are no parameters
            steps += _packed_steps(module, filled)
    for key, name in list(unfilled.items()):
        target = ".".join(part for part in name.split(".") if part not in _WRAPPED)
        if assignment := unused.pop(target, None):
            del unfilled[key]
            owner = model.get_submodule(name.rpartition(".")[0])
            rank, size = getattr(owner, "tp_rank", 0), getattr(owner, "tp_size", 1)
            parts = parts_of(assignment, rank, size)
            steps.append(
                dense_step(model.get_parameter(name).data, parts, assignment.storage)
            )

    strays = [
        tensor.name
        for target, assignment in unused.items()
        if not is_pp_missing_parameter(f"{target}.", model)
        for tensor in assignment.tensors
    ]
    faults = []
    if unfilled:
        faults.append(f"it has no tensor for {name_some(unfilled.values())}")
    if strays:
        faults.append(f"no parameter takes its tensors {name_some(strays)}")
    if faults:
        remedy = "Drop the options that change the model, such as --hf-overrides"
        raise GGUFError(plan.source, "; ".join(faults), remedy)
    return sorted(steps, key=lambda step: step.position)


def _versions(plan: LoadPlan) -> dict[str, tuple[int, int, int] | None]:
    versions: dict[str, tuple[int, int, int] | None] = dict.fromkeys(plan.files)
    for path in plan.files:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            versions[path] = status.st_size, status.st_ino, status.st_mtime_ns
    return versions


@contextlib.contextmanager
def _unchanged_files(plan: LoadPlan) -> Iterator[None]:
    """Another file at the same path would be read at the planned offsets."""
    before = _versions(plan)
    for path, version in before.items():
        digest = plan.digests.get(path)
        if (
            version is None
            or version[0] != plan.files[path]
            or (digest and not digest.matches(path))
        ):
            cause = "this worker does not see the file that was checked at start-up"
            raise GGUFError(path, cause, "Give every node the same file at this path")
    yield
    for path, version in _versions(plan).items():
        if version != before[path]:
            raise GGUFError(path, "the file changed while it was read", "Start again")


def _log_skipped(plan: LoadPlan) -> None:
    speculation = getattr(get_current_vllm_config_or_none(), "speculative_config", None)
    for reason, names in plan.skipped.items():
        if not (reason == MTP_LAYER and speculation and speculation.method == "mtp"):
            line = "Skipping %d tensors on purpose: %s (%s)."
            logger.info_once(line, len(names), reason, name_some(names, most=1))


def _run(step: Step) -> int:
    step.run()
    gguf_progress.note()
    return step.nbytes


@contextlib.contextmanager
def _readers(device: torch.device) -> Iterator[ThreadPoolExecutor]:
    # A new thread starts on the first GPU, and on another stream than this thread's.
    start = None
    if on_gpu := device.type == "cuda":
        index = torch.accelerator.current_device_index()
        start = functools.partial(torch.accelerator.set_device_index, index)
        torch.accelerator.synchronize()  # or a layer's initial values overwrite ours
    pool = ThreadPoolExecutor(_READERS, "gguf", start)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)  # an error or a signal ends the load
    if on_gpu:
        torch.accelerator.synchronize()


def _plan_of(model: nn.Module) -> LoadPlan:
    # Some model classes leave the quantization config to their layers.
    configs = (getattr(module, "quant_config", None) for module in model.modules())
    return next(filter(None, configs)).plan


def _is_mtp(model_config: ModelConfig) -> bool:
    return model_config.hf_config.model_type.endswith("_mtp")


class GGUFModelLoader(BaseModelLoader):
    def __init__(self, load_config: LoadConfig) -> None:
        super().__init__(load_config)
        # Our backend prefills with its sparse kernel by design. No flag changes that.
        module = "vllm.model_executor.layers.attention.mla_attention"
        lower_warning(module, "has no dense-MHA prefill path")

    def download_model(self, model_config: ModelConfig) -> None:
        """The files are local: their headers were read when the config was made."""

    def load_weights(self, model: Any, model_config: ModelConfig) -> None:
        if not is_gguf_model(model_config):  # a draft model in another format
            config = replace(self.load_config, load_format="auto")
            DefaultModelLoader(config).load_weights(model, model_config)
            return
        gguf_progress.follow_the_log()
        device = torch.device(current_platform.device_type)
        if current_platform.is_cuda():
            check_kernels(model, model_config.dtype, device)
        else:
            report_layer_backends(model)
        _log_skipped(_plan_of(model))
        self._read(model, model_config)

    def reload_model(
        self,
        vllm_config: VllmConfig,
        model_config: ModelConfig,
        model: nn.Module,
        *,
        is_checkpoint_format: bool = True,
    ) -> None:
        """Reads the same files into the same memory, so that graphs stay valid."""
        if _is_mtp(model_config):  # sleep keeps it, and its head is the main model's
            return
        self._read(model, model_config)
        finalize_model_weights(model)

    def _read(self, model: nn.Module, model_config: ModelConfig) -> None:
        plan, device = _plan_of(model), torch.device(current_platform.device_type)
        steps = plan_steps(model, plan, is_draft=_is_mtp(model_config))
        progress = tqdm(
            desc="Loading GGUF weights",
            total=sum(step.nbytes for step in steps),
            unit="B",
            unit_scale=True,
            disable=not enable_tqdm(self.load_config.use_tqdm_on_load),
        )
        with progress, _unchanged_files(plan), _readers(device) as pool:
            for nbytes in pool.map(_run, steps):
                progress.update(nbytes)
