# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Times and profiles decode and prefill steps of an in-process engine on one GPU."""

import argparse
import os
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.profiling import format_step_profile, profile_kernels
from tools.check.server import LOOPBACK
from vllm import LLM, SamplingParams

_PROFILED_STEPS, _PREFILL_ROUNDS = 4, 3
_SHORT_PROMPT_TOKENS = 512


def _time_call(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _make_prompt(llm: LLM, num_tokens: int) -> dict[str, list[int]]:
    token_ids = range(llm.model_config.get_vocab_size())
    return {"prompt_token_ids": random.choices(token_ids, k=num_tokens)}


def report_decode(llm: LLM, num_requests: int, context: int, num_steps: int) -> None:
    engine = llm.llm_engine
    request_ids = [f"{num_requests}-{index}" for index in range(num_requests)]
    # Random sampling keeps the requests' tokens, and so their experts, different.
    sampling = SamplingParams(max_tokens=None, ignore_eos=True, detokenize=False)
    for request_id in request_ids:
        engine.add_request(request_id, _make_prompt(llm, context), sampling)
    while len(engine.step()) < num_requests:  # until every prompt is prefilled
        assert engine.get_num_unfinished_requests() == num_requests
    engine.step()
    seconds = statistics.median(_time_call(engine.step) for _ in range(num_steps))
    assert engine.get_num_unfinished_requests() == num_requests
    print(
        f"\n### Decode, batch size {num_requests}, context {context:,}: "
        f"{seconds * 1e3:.2f} ms per step, {num_requests / seconds:,.0f} tokens/s\n",
        flush=True,
    )
    times = profile_kernels(lambda: [engine.step() for _ in range(_PROFILED_STEPS)])
    assert engine.get_num_unfinished_requests() == num_requests
    print(format_step_profile(times, _PROFILED_STEPS), flush=True)
    engine.abort_request(request_ids)


def report_prefill(llm: LLM, num_tokens: int) -> None:
    def prefill() -> None:
        sampling = SamplingParams(max_tokens=1)
        llm.generate(_make_prompt(llm, num_tokens), sampling, use_tqdm=False)

    seconds = statistics.median(_time_call(prefill) for _ in range(_PREFILL_ROUNDS))
    print(
        f"\n### Prefill of {num_tokens:,} tokens: {seconds * 1e3:,.0f} ms, "
        f"{num_tokens / seconds:,.0f} tokens/s\n",
        flush=True,
    )
    print(format_step_profile(profile_kernels(prefill), 1), flush=True)


def report_steps(
    model: Path, args: argparse.Namespace, max_model_len: int, kv_cache_bytes: int
) -> None:
    """`args` are those of `one_rank`."""
    batch_sizes = args.batch_sizes
    os.environ.update(LOOPBACK, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    compilation: dict[str, object] = {
        "decode_cudagraph_capture_request_sizes": sorted(batch_sizes)
    }
    if not args.compile:
        compilation |= {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    start = time.monotonic()
    llm = LLM(
        str(model),
        max_model_len=max_model_len,
        max_num_seqs=max(batch_sizes),
        max_num_batched_tokens=max(args.prefill, *batch_sizes),
        enable_prefix_caching=False,
        kv_cache_memory_bytes=kv_cache_bytes,
        compilation_config=compilation,
        use_tqdm_on_load=False,
    )
    print(f"\nThe engine started in {time.monotonic() - start:.0f} s.", flush=True)
    report_decode(llm, batch_sizes[0], args.context, args.steps)
    report_prefill(llm, args.prefill)
    for batch_size in batch_sizes[1:]:
        report_decode(llm, batch_size, args.context, args.steps)
    if args.prefill > _SHORT_PROMPT_TOKENS:
        report_prefill(llm, _SHORT_PROMPT_TOKENS)
