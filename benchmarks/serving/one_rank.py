# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Times one of GLM-5's TP=8 ranks through the real loader and engine, on one GPU.

It writes a GGUF file with that rank's shapes and random weights, so the engine launches
the same kernels as the rank would, without the collectives.
"""

import argparse
import functools
import multiprocessing
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks import llama_cpp
from benchmarks.serving.rank_file import (
    count_weight_bytes,
    make_rank_preset,
    write_rank_file,
)
from vllm.kernels.common.model_shape import GLM_5

# Per token and layer: the MLA row and the indexer's key, in bfloat16.
_KV_CACHE_BYTES = 2 * (GLM_5.latent + GLM_5.rope + GLM_5.index_width)
_GPU_RESERVE_BYTES = 10 << 30  # for activations, CUDA graphs and the driver
_FILE_RESERVE_BYTES = 256 << 20  # for the header and the directory's other users
_MARGIN_TOKENS = 128  # per request: untimed steps, and rounding up to whole blocks
_SHARED_MEMORY = Path("/dev/shm")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--layers", type=int, help="default: all 78, or as many as fit")
    add("--context", type=int, default=2048, help="prompt tokens per decode request")
    add("--batch-sizes", type=int, nargs="+", default=[1, 32, 3], help="of decode")
    add("--steps", type=int, default=50, help="decode steps, whose median is reported")
    add("--prefill", type=int, default=8192, help="tokens of the long prompt")
    add("--compile", action="store_true", help="use torch.compile, as a server does")
    add(
        "--directory",
        type=Path,
        help="for the temporary file of up to 60 GB (default: /dev/shm, or the "
        "temporary directory if more layers fit there)",
    )
    add(
        "--llama-cpp-source",
        type=Path,
        metavar="DIR",
        help="also run the file through llama.cpp, built for CUDA from this source",
    )
    add("--build-only", action="store_true", help="only build llama.cpp")
    args = parser.parse_args()
    if min(args.context, args.steps, args.prefill, *args.batch_sizes) < 1:
        parser.error("--context, --steps, --prefill and --batch-sizes must be positive")
    if args.layers is not None and not 1 <= args.layers <= GLM_5.layers:
        parser.error(f"--layers must be in 1..{GLM_5.layers}, not {args.layers}")
    if args.build_only and not args.llama_cpp_source:
        parser.error("--build-only requires --llama-cpp-source")
    if (source := args.llama_cpp_source) and not (source / "CMakeLists.txt").is_file():
        parser.error(f"--llama-cpp-source {source} has no CMakeLists.txt")
    return args


def count_fitting_layers(free_bytes: int, extra_bytes_per_layer: int = 0) -> int:
    """The most layers whose weights fit in `free_bytes`, or 0 if two do not."""
    for num_layers in range(GLM_5.layers, 1, -1):
        weight_bytes = count_weight_bytes(make_rank_preset(num_layers))
        if weight_bytes + num_layers * extra_bytes_per_layer <= free_bytes:
            return num_layers
    return 0


def _choose_directory_and_layers(
    args: argparse.Namespace, kv_cache_bytes_per_layer: int
) -> tuple[Path, int]:
    num_layers = args.layers or count_fitting_layers(
        torch.cuda.mem_get_info()[0] - _GPU_RESERVE_BYTES, kv_cache_bytes_per_layer
    )
    if not num_layers:
        raise SystemExit("The GPU has too little free memory for two layers.")
    defaults = [_SHARED_MEMORY, Path(tempfile.gettempdir())]
    capacities = {
        path: count_fitting_layers(shutil.disk_usage(path).free - _FILE_RESERVE_BYTES)
        for path in ([args.directory] if args.directory else defaults)
    }
    directory = max(capacities, key=lambda path: min(capacities[path], num_layers))
    if capacities[directory] < (args.layers or 2):
        raise SystemExit(
            f"{directory} has space for {capacities[directory]} layers. Pass another "
            "--directory, or fewer --layers."
        )
    return directory, min(capacities[directory], num_layers)


def _run_engine(*arguments: Any) -> None:
    from benchmarks.serving.engine_steps import report_steps

    report_steps(*arguments)


def _build_llama_cpp(source_directory: Path) -> Path:
    return llama_cpp.build("llama-batched-bench", True, source_directory)


def _report_llama_cpp(model: Path, args: argparse.Namespace) -> None:
    stream_results = functools.partial(
        llama_cpp.stream_gpu_results, _build_llama_cpp(args.llama_cpp_source), model
    )
    print("\n### llama.cpp\n")
    print("| Step | Flash attention | ms | Tokens/s |")
    print("| --- | --- | --- | --- |", flush=True)

    def print_row(step: str, setting: str, num_tokens: int, rate: float) -> None:
        milliseconds = 1e3 * num_tokens / rate
        print(f"| {step} | {setting} | {milliseconds:,.2f} | {rate:,.0f} |", flush=True)

    for setting in ("on", "off"):
        for run in stream_results(args.context, args.steps, args.batch_sizes, setting):
            step = f"Decode, batch size {run['pl']}, context {args.context:,}"
            print_row(step, setting, run["pl"], run["speed_tg"])
    for setting in ("on", "off"):
        for run in stream_results(args.prefill, 1, [1], setting):
            step = f"Prefill of {args.prefill:,} tokens"
            print_row(step, setting, args.prefill, run["speed_pp"])


def main() -> None:
    args = _parse_arguments()
    if args.build_only:
        os.nice(19)  # other benchmarks may be running
        print(_build_llama_cpp(args.llama_cpp_source))
        return
    decode_length = args.context + args.steps + _MARGIN_TOKENS
    max_model_len = max(decode_length, args.prefill + 1)
    kv_cache_tokens = max(max(args.batch_sizes) * decode_length, max_model_len)
    bytes_per_layer = (kv_cache_tokens + _MARGIN_TOKENS) * _KV_CACHE_BYTES
    directory, num_layers = _choose_directory_and_layers(args, bytes_per_layer)
    with tempfile.TemporaryDirectory(prefix="one-rank-", dir=directory) as temporary:
        model, start = Path(temporary, "one-rank.gguf"), time.monotonic()
        write_rank_file(model, make_rank_preset(num_layers))
        print(
            f"{torch.cuda.get_device_name()}: {num_layers} layers, no collectives. "
            f"Wrote {model.stat().st_size / 1e9:.1f} GB to {directory} in "
            f"{time.monotonic() - start:.0f} s.",
            flush=True,
        )
        # A child process, whose exit frees the GPU's memory for llama.cpp.
        engine = multiprocessing.get_context("spawn").Process(
            target=_run_engine,
            args=(
                model,
                args,
                max_model_len,
                num_layers * bytes_per_layer,
            ),
        )
        engine.start()
        engine.join()
        if args.llama_cpp_source:
            _report_llama_cpp(model, args)
    if engine.exitcode:
        raise SystemExit(f"The engine's process exited with code {engine.exitcode}.")


if __name__ == "__main__":
    main()
