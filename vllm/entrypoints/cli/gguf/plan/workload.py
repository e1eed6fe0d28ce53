# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What `vllm serve` settles on where its options leave something open."""

from vllm.entrypoints.cli.gguf.plan.drafts import FROM_THE_CONTEXT
from vllm.entrypoints.cli.gguf.plan.gpus import default_batch, may_lack_nvlink
from vllm.entrypoints.cli.gguf.plan.model import Model
from vllm.entrypoints.cli.gguf.plan.options import Options
from vllm.platforms.gpu_survey import Gpu
from vllm.transformers_utils.gguf.planning.working_memory import Workload

OVERLAP_TOKENS = 2048
"""With smaller batches, overlap is off by default."""


def obstacle_to_overlap(options: Options) -> str | None:
    """Of the engine's, in `gguf_overlap.obstacles`, those that `Options` can hold."""
    obstacles = {
        "a single rank": options.tensor_parallel_size == 1,
        "--pipeline-parallel-size": options.pipeline_parallel_size > 1,
        "--data-parallel-size": options.data_parallel_size > 1,
        "--enable-expert-parallel": options.enable_expert_parallel,
        "--cpu-offload-gb": options.cpu_offload_gb > 0,
        "--cpu-moe or --n-cpu-moe": options.storage.host_layers > 0,
        "--enable-lora": options.enable_lora,
    }
    return next((name for name, is_there in obstacles.items() if is_there), None)


def _batch(gpu: Gpu, options: Options, context: int) -> tuple[int, int]:
    times = 2 if options.performance_mode == "throughput" else 1
    tokens, requests = (times * default for default in default_batch(gpu))
    requests = options.max_num_seqs or requests
    if not options.enable_chunked_prefill:
        tokens = max(tokens, context)
    tokens = options.max_num_batched_tokens or min(tokens, requests * context)
    return tokens, options.max_num_seqs or min(requests, tokens)


def workload(model: Model, gpu: Gpu, options: Options, context: int) -> Workload:
    tokens, requests = _batch(gpu, options, context)
    overlap = options.enable_dbo
    if overlap is None:  # the engine times its links, which `plan` cannot
        overlap = model.is_sparse and may_lack_nvlink(gpu) and tokens >= OVERLAP_TOKENS
    return Workload(
        batch_tokens=tokens,
        requests=requests,
        context=context,
        block_size=options.block_slots,
        draft_tokens=options.draft_tokens,
        drafts_from_context=options.draft_method in FROM_THE_CONTEXT,
        graphs=not options.enforce_eager,
        overlap=overlap and not obstacle_to_overlap(options),
    )
