# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What `--n-cpu-moe auto` means, to `plan` and to the engine."""

import bisect
from dataclasses import fields, replace
from typing import Any

from vllm.entrypoints.cli.gguf.plan.drafts import FROM_THE_CONTEXT
from vllm.entrypoints.cli.gguf.plan.fit import Fit
from vllm.entrypoints.cli.gguf.plan.gpus import smallest_gpu
from vllm.entrypoints.cli.gguf.plan.model import Model
from vllm.entrypoints.cli.gguf.plan.options import Options
from vllm.platforms.gpu_survey import find_gpus
from vllm.transformers_utils.gguf import GGUFError, is_gguf_model
from vllm.transformers_utils.gguf.planning.plan import LoadPlan

_BY_HAND = "Give --n-cpu-moe a number"


def on_the_host(fit: Fit) -> Fit:
    """With the fewest layers there that leave a useful context, or else with all."""
    layers = [n for n in fit.model.plan.expert_layers if n < fit.layer_count]
    choices = [fit.but(cpu_moe=False, n_cpu_moe=n + 1) for n in layers[:-1]]
    # The first such layer gains nothing, since its uploads take as much.
    if (none := fit.but(cpu_moe=False, n_cpu_moe=0)).has_room_on_gpus or not layers:
        return none
    index = bisect.bisect_left(choices, True, key=lambda each: each.has_room_on_gpus)
    return choices[index] if index < len(choices) else none.but(cpu_moe=True)


def _model_of(config: Any) -> Model:
    reference = config.model_weights or config.model
    return Model(reference, LoadPlan.read(config.model), config.hf_config.to_dict())


def host_layers_for_engine(arguments: Any, config: Any, drafts: Any) -> int:
    """From EngineArgs with their defaults, a ModelConfig and a SpeculativeConfig."""
    model = _model_of(config)
    given = {field.name: getattr(arguments, field.name) for field in fields(Options)}
    is_open = config.original_max_model_len == -1
    given |= {
        "max_model_len": None if is_open else config.max_model_len,
        "dtype": str(config.dtype).removeprefix("torch."),
        "cpu_offload_params": sorted(arguments.cpu_offload_params),
        "enable_dbo": None,
        "speculative_config": None,
    }
    if drafts:
        if drafts.method == "draft_model" and is_gguf_model(drafts.draft_model_config):
            model = replace(model, draft=_model_of(drafts.draft_model_config))
        elif drafts.method not in ("mtp", *FROM_THE_CONTEXT):
            cause = f"the memory of its draft, {drafts.method}, cannot be counted"
            raise GGUFError(model.reference, cause, _BY_HAND)
        given["speculative_config"] = {
            "method": drafts.method,
            "num_speculative_tokens": drafts.num_speculative_tokens,
        }
    options = Options(**{name: v for name, v in given.items() if v is not None})
    present = find_gpus()
    if not (gpu := smallest_gpu(present)):
        raise GGUFError(model.reference, "the GPUs' memory is not known", _BY_HAND)
    fit = Fit(model, gpu, replace(options, n_cpu_moe=0))
    fit.check()
    return on_the_host(fit).options.storage.host_layers
