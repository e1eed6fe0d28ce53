# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Puts together what `plan` reports."""

import argparse
from typing import Any

from vllm.entrypoints.cli.gguf.plan.arguments import names_a_layout, options_of
from vllm.entrypoints.cli.gguf.plan.automatic import on_the_host
from vllm.entrypoints.cli.gguf.plan.comparison import (
    Comparison,
    compare,
    on_fewest_gpus,
)
from vllm.entrypoints.cli.gguf.plan.fit import Fit
from vllm.entrypoints.cli.gguf.plan.gpus import GIB, KNOWN_GPUS, smallest_gpu
from vllm.entrypoints.cli.gguf.plan.model import open_model
from vllm.entrypoints.cli.gguf.plan.options import SHORT_FLAGS, Options
from vllm.entrypoints.cli.gguf.plan.remedies import change_of, remedies, shortfall
from vllm.entrypoints.cli.gguf.plan.speeds import project_speed
from vllm.platforms.gpu_survey import Gpu, find_gpus
from vllm.transformers_utils.gguf import GGUFError
from vllm.transformers_utils.gguf.configs.rules import is_latent
from vllm.transformers_utils.gguf.planning.working_memory import scratch_bytes


def _gpus(args: argparse.Namespace) -> tuple[Gpu, int | None]:
    """Their kind, and their number if it is known."""
    if args.gpu:
        return args.gpu, args.gpus
    present = find_gpus()
    if not (gpu := smallest_gpu(present)):
        remedy = f"Pass --gpu with a size in GiB, or one of {', '.join(KNOWN_GPUS)}"
        raise GGUFError(args.file, "no GPU was found to plan for", remedy)
    return gpu, args.gpus or len(present)


def _host_memory(args: argparse.Namespace) -> int | None:
    if args.host_memory is not None:
        return int(args.host_memory * GIB)
    if args.gpu:
        return None
    from vllm.platforms.host_memory import total_and_available

    return total_and_available()[0]


def _backend(fit: Fit) -> str:
    if fit.model.is_sparse:
        return "TRITON_MLA_SPARSE"
    if not is_latent(fit.model.config):
        return "vLLM's best attention backend for the GPU"
    if fit.gpu.capability and fit.gpu.capability // 10 in (8, 12):
        return "TRITON_MLA"
    return "vLLM's best dense MLA backend for the GPU"


def _speeds(fit: Fit) -> dict[str, int | None]:
    speeds = project_speed(fit)._asdict().items()
    return {
        f"estimated_{kind}_tokens_per_second": rate if fit.fits else None
        for kind, rate in speeds
    }


def _layout_flags(fit: Fit, base: Options) -> str:
    """Its layout, and what it adds to the options that were given."""
    options = fit.options
    layout = [name for name in options.differences(Options()) if name in SHORT_FLAGS]
    more = [name for name in options.differences(base) if name not in SHORT_FLAGS]
    flags = options.flags(layout or ["tensor_parallel_size"])
    if "speculative_config" in more:
        more.remove("speculative_config")
        flags += f" --spec-method mtp --spec-tokens {options.draft_tokens}"
    return f"{flags} {options.flags(more)}".strip()


def _row(fit: Fit, flags: str) -> dict[str, Any]:
    return {
        "flags": flags,
        "gpu_count": fit.options.layout.ranks,
        "max_context_tokens": fit.longest_context,
        "cache_tokens": fit.cache_tokens,
        "host_bytes": fit.host_bytes,
        **_speeds(fit),
        "command": fit.command,
    }


def _compared(found: Comparison | None, base: Options) -> dict[str, Any]:
    if not found:
        return {"layouts": [], "recommended": {}}
    best = {"latency": found.latency, "capacity": found.capacity}
    return {
        "layouts": [_row(fit, _layout_flags(fit, base)) for fit in found.rows],
        "recommended": {
            aim: _row(fit, _layout_flags(fit, base)) for aim, fit in best.items()
        },
    }


def _advised(fit: Fit) -> dict[str, Any]:
    if fit.fits:
        return {"advice": None, "remedies": []}
    rows = [_row(remedy, change_of(fit, remedy)) for remedy in remedies(fit)]
    advice = "Each of the remedies makes it fit."
    if not rows:
        advice = "Use larger GPUs, a shorter context or a smaller file."
    return {"advice": f"{shortfall(fit)} {advice}", "remedies": rows}


def _described(fit: Fit) -> dict[str, Any]:
    ranks, options = fit.ranks, fit.options
    context = min(fit.context, fit.model.whole_context(options))
    parts = fit.working_parts(context)
    settings = options.layout, fit.workload(context), options.storage
    hosted = min(options.storage.host_layers, fit.layer_count)
    return {
        "fits": fit.fits,
        "gpu": fit.gpu.name,
        "gpu_count": len(ranks),
        "memory_bytes_per_gpu": fit.gpu.memory_bytes,
        "weight_bytes_per_gpu": max(rank.weight_bytes for rank in ranks),
        "offloaded_bytes_per_gpu": max(rank.offloaded_bytes for rank in ranks),
        "cpu_moe_layers": sum(n < hosted for n in fit.model.plan.expert_layers),
        "host_expert_bytes": sum(rank.host_expert_bytes for rank in ranks),
        "host_bytes": fit.host_bytes,
        "estimated_working_bytes_per_gpu": sum(parts.values()),
        "working_bytes_by_part": {name: n for name, n in parts.items() if n},
        "scratch_bytes_per_gpu": scratch_bytes(fit.model.config, *settings),
        "cache_bytes_per_token": max(rank.cache_bytes_per_token for rank in ranks),
        "cache_tokens": fit.cache_tokens,
        "cache_tokens_per_replica": fit.replica_tokens,
        "max_context_tokens": fit.longest_context,
        "missing_bytes_per_gpu": fit.missing_bytes,
        "missing_host_bytes": fit.missing_host_bytes,
        **_speeds(fit),
        "backend": _backend(fit),
        "command": fit.command if fit.fits else None,
    }


def report(args: argparse.Namespace) -> dict[str, Any]:
    gpu, count = _gpus(args)
    options = options_of(args, count or 1)
    model = open_model(args.file, options)
    fit, found = Fit(model, gpu, options, _host_memory(args)), None
    if args.n_cpu_moe == "auto":  # the number holds for one layout
        fit.check()
        fit = on_the_host(fit)
    elif not names_a_layout(args):
        found = compare(fit, count) if count else on_fewest_gpus(fit)
        if fit.is_refused and count and found:  # all of them cannot be one group
            fit = found.latency.but(speculative_config=options.speculative_config)
    return _described(fit) | _advised(fit) | _compared(found, options)
