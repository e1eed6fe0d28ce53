# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Refuses the options that `vllm serve` would refuse on a GPU.

The checks of a layout are the engine's own. The others need its whole configuration
there, which takes many seconds to import, so a test holds these against them.
"""

from collections.abc import Iterator

from vllm.entrypoints.cli.gguf.plan.model import Model
from vllm.entrypoints.cli.gguf.plan.options import CACHE_VALUE_BYTES, Options
from vllm.entrypoints.cli.gguf.plan.workload import obstacle_to_overlap, workload
from vllm.platforms.gpu_survey import Gpu
from vllm.transformers_utils.gguf import GGUFError
from vllm.transformers_utils.gguf.configs.rules import is_latent
from vllm.transformers_utils.gguf.planning.divisibility import check_layout

_Refusal = tuple[str, str]
"""The cause and the remedy."""


def _of_the_cache(model: Model, options: Options) -> Iterator[_Refusal]:
    dtype, known = options.kv_cache_dtype, ["auto", *CACHE_VALUE_BYTES]
    if is_latent(model.config):
        known.remove("fp8_e5m2")
    if dtype not in known:
        cause = "its attention backend cannot use"
        cause = cause if model.is_sparse else "`plan` cannot count"
        remedy = f"Give --kv-cache-dtype one of {', '.join(known)}"
        yield f"{cause} a cache of type {dtype}", remedy
    if not model.is_sparse and options.block_slots % 16:
        cause = (
            f"its attention backend cannot use blocks of {options.block_slots} tokens"
        )
        yield cause, "Give --block-size a multiple of 16"


def _of_the_batch(model: Model, gpu: Gpu, options: Options) -> Iterator[_Refusal]:
    work = workload(model, gpu, options, options.max_model_len or 1 << 30)
    cause = f"a step of {work.batch_tokens} tokens cannot hold"
    remedy = "Raise --max-num-batched-tokens, or"
    if work.batch_tokens < work.requests:
        yield f"{cause} {work.requests} requests", f"{remedy} lower --max-num-seqs"
    if work.batch_tokens <= work.draft_tokens:
        yield f"{cause} a token and {work.draft_tokens} drafts", f"{remedy} draft fewer"
    context = options.max_model_len or 0
    if not options.enable_chunked_prefill and work.batch_tokens < context:
        yield f"{cause} a whole prompt of {context}", f"{remedy} enable chunked prefill"


def _of_features(model: Model, options: Options) -> Iterator[_Refusal]:
    if options.enable_dbo and (obstacle := obstacle_to_overlap(options)):
        cause = f"its steps cannot be split for overlap with {obstacle}"
        yield cause, "Drop --enable-dbo"
    if options.enable_lora and options.storage.float_bytes > 2:
        yield "on a GPU, adapters need a 16-bit model", "Drop --dtype"
    sizes = options.tensor_parallel_size, options.data_parallel_size
    divides_tokens = options.enable_expert_parallel and min(sizes) > 1
    if options.enable_lora and divides_tokens and model.config.get("n_shared_experts"):
        yield (
            (
                "with data, tensor and expert parallelism together, its shared experts "
                "cannot take adapters"
            ),
            "Drop one of the three",
        )
    for name, size in (
        ("draft_tensor_parallel_size", options.tensor_parallel_size),
        ("draft_decode_context_parallel_size", options.decode_context_parallel_size),
    ):
        if (options.speculative_config or {}).get(name) not in (None, size):
            cause = "`plan` counts only a draft that is divided as the main model is"
            yield cause, f'Drop "{name}" from --speculative-config'


def check_options(model: Model, gpu: Gpu, options: Options) -> None:
    check_layout(model.reference, model.config, options.layout)
    if options.layout.mtp:
        model.plan.check_draft()
    if draft := model.draft_of(options):
        check_layout(draft.reference, draft.config, draft.as_draft(options.layout))
    for cause, remedy in (
        *_of_the_cache(model, options),
        *_of_the_batch(model, gpu, options),
        *_of_features(model, options),
    ):
        raise GGUFError(model.reference, cause, remedy)
