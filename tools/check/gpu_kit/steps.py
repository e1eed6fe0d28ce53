# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The kit's steps. On a faked card, the benchmarks do far less work."""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tools.check.gpu_kit.comparison import BASELINE, BaselineComparison
from tools.check.gpu_kit.jobs import FEW_THREADS, KIT, Command, Job, Parity

CACHE = KIT / "cache"
_CORES = len(os.sched_getaffinity(0))
_PYTHON = (sys.executable, "-u", "-m")
_ONE_RANK = (*_PYTHON, "benchmarks.serving.one_rank")
_PYTEST = (*_PYTHON, "pytest", "-p", "xdist", "--quiet", "--tb=short", "-rs")
_PARALLEL_PYTEST = (*_PYTEST, "--numprocesses", max(1, _CORES // 3))
_CUDA_CASES = [f"tests/kernels/{n}_cases.py" for n in ("cuda", "fused", "prefill")]
_TRITON_CASES = (
    *(
        f"tests/kernels/test_{name}.py"
        for name in ("operations", "packed", "sparse_mla", "settings", "self_check")
    ),
    *("-k", "not (scalar or avx)"),
)
_KERNEL_CASES = {"CUDA": _CUDA_CASES, "Triton": _TRITON_CASES}
_SANITIZER = ("env", "compute-sanitizer", "--error-exitcode", 1, "--print-limit", 5)

# Small enough that all the servers fit one card at once.
_SMALL = (
    *("--max-model-len", 1024, "--max-num-seqs", 16, "--max-num-batched-tokens", 512),
    *("--kv-cache-memory-bytes", 256 << 20, "--gpu-memory-utilization", 0.05),
)
_COMPILED = "torch.compile took"
_IN_GRAPHS = _COMPILED, "Capturing CUDA graphs (FULL)"
_UPLOADED = "A large batch takes its experts on the GPU"
_MTP = '{"method": "mtp", "num_speculative_tokens": 2}'
_GLM5_VARIANTS: dict[str, tuple[Sequence[object], Sequence[str]]] = {
    "in graphs": ([], _IN_GRAPHS),
    "with MTP": (["--speculative-config", _MTP], _IN_GRAPHS),
    "with the fp8 cache": (["--kv-cache-dtype", "fp8"], _IN_GRAPHS),
    "compiled": (["-cc.cudagraph_mode=NONE"], [_COMPILED]),
    "eager": (["--enforce-eager"], []),
    "offloaded": (["--cpu-offload-gb", 0.003], [*_IN_GRAPHS, "CPU offloaded"]),
}
"""Each server's options, and the log lines that show that they took effect."""
_QUICK_GLM5_VARIANTS = "in graphs", "with MTP", "with the fp8 cache"
_TUNER_SECONDS = 200
_REAL_CARD = sys.executable, "-c", "import torch; torch.cuda.init()"


def _get_emulation_env(is_rehearsal: bool) -> dict[str, str]:
    """Makes a simulated GPU run the CUDA kernels, emulated on the host."""
    if not is_rehearsal:
        return {}
    from tools.check.rehearsal.kernels import SWITCH, emulated_cuda

    return {SWITCH: "1", "EMULATED_CUDA": emulated_cuda()}


def _build_kernel_test_jobs(is_rehearsal: bool) -> Iterator[Job]:
    env = _get_emulation_env(is_rehearsal) | FEW_THREADS
    for backend, cases in _KERNEL_CASES.items():
        yield Command(f"{backend} kernels", [*_PARALLEL_PYTEST, *cases], env)


def kernels(is_rehearsal: bool) -> Iterator[Job]:
    yield from _build_kernel_test_jobs(is_rehearsal)
    margin = [*_PYTEST, "--capture=no", "tests/kernels/test_check_margin.py"]
    yield Command("The start-up check's margin", margin)
    # torch's own pool would hide an overrun from the sanitizer.
    unpooled = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} | FEW_THREADS
    trial = [
        *_SANITIZER,
        sys.executable,
        "-c",
        "import torch; torch.ones(1).cuda() + 1",
    ]
    for name, cases in _KERNEL_CASES.items():
        command = [*_SANITIZER, *_PARALLEL_PYTEST, *cases]
        yield Command(f"{name} kernels under the sanitizer", command, unpooled, trial)


def _get_cuda_backends(is_rehearsal: bool) -> list[str]:
    """A simulated GPU serves on the C++ kernels."""
    return [] if is_rehearsal else ["cuda", "cuda_fused"]


def _build_glm5_jobs(is_rehearsal: bool, names: Iterable[str]) -> Iterator[Job]:
    """The first compiles the Triton kernels, which the others find in the cache."""
    backends, first = _get_cuda_backends(is_rehearsal), ""
    for name in names:
        options, logged = _GLM5_VARIANTS[name]
        options = [*_SMALL, *options]
        yield Parity(
            f"glm5 {name}",
            "glm5",
            options,
            logged,
            backends,
            autotunes=name == "with MTP",
            after=first,
        )
        first = first or f"glm5 {name}"


def engine(is_rehearsal: bool) -> Iterator[Job]:
    yield from _build_glm5_jobs(is_rehearsal, _GLM5_VARIANTS)
    for directory in sorted((KIT / "tests/fixtures").glob("*/")):
        if (fixture := directory.name) != "glm5":
            backends = _get_cuda_backends(is_rehearsal)
            yield Parity(f"{fixture} in graphs", fixture, _SMALL, _IN_GRAPHS, backends)


def build_nccl_jobs(is_rehearsal: bool) -> Iterator[Job]:
    backends = [*_get_cuda_backends(is_rehearsal), "pynccl"]
    dbo = *_SMALL, "--enable-dbo", "--dbo-prefill-token-threshold", 32
    logged = *_IN_GRAPHS, "Prefill overlaps its all-reduces"
    yield (first := Parity("TP=2 with DBO", "glm5", dbo, logged, backends, tp_size=2))
    dcp = *_SMALL, "-dcp", 2
    yield Parity(
        "TP=2 with -dcp 2",
        "glm5",
        dcp,
        _IN_GRAPHS,
        backends,
        tp_size=2,
        autotunes=True,
        after=first.name,
    )


def build_fused_layer_jobs(is_rehearsal: bool) -> Iterator[Job]:
    command = [*_PYTHON, "benchmarks.kernels.fused_layer"]
    job_class = BaselineComparison if BASELINE.exists() else Command
    env = _get_emulation_env(is_rehearsal)
    yield job_class("The fused layer", command, env)
    yield Command("The autotuner", [*_PYTHON, "benchmarks.kernels.autotune"], env)


def benchmarks(is_rehearsal: bool) -> Iterator[Job]:
    yield from build_fused_layer_jobs(is_rehearsal)
    command = [*_PYTHON, "benchmarks.kernels"]
    little = ["--tokens", 1, "--context", 4096] if is_rehearsal else []
    yield Command("Kernel benchmarks", [*command, *little])
    # In a cache of its own, so that the other steps keep the default settings.
    yield Command(
        "Tuner",
        [*command, "--tune", "--tokens", 1, 32, 8192, "--seconds", _TUNER_SECONDS],
        {"VLLM_CACHE_ROOT": str(CACHE / "tuned")},
        needs=_REAL_CARD,
    )


def one_rank(is_rehearsal: bool, options: Sequence[object] = ()) -> Iterator[Job]:
    little = ["--layers", 2, "--prefill", 128, "--context", 8, "--steps", 2]
    yield Command("One rank", [*_ONE_RANK, *options, *(little if is_rehearsal else [])])


def features(is_rehearsal: bool) -> Iterator[Job]:
    workers = "--numprocesses", max(1, 3 * _CORES // 4)
    yield Command(
        "Stock vLLM's features",
        [*_PYTEST, *workers, "-rp", "tests/engine/test_features.py", "-k", "gpu"],
        needs=_REAL_CARD,
    )


def host_experts(is_rehearsal: bool) -> Iterator[Job]:
    yield Command("The hand-over", [*_PYTEST, "tests/kernels/test_hand_over.py"])
    little = ["--experts", 8, "--tokens", 1, "--prompt", 16] if is_rehearsal else []
    yield Command("Its times", [*_PYTHON, "benchmarks.kernels.hand_over", *little])
    logged = [*_IN_GRAPHS, "are in host memory", _UPLOADED]
    # Some of the graphs, and all of the prompts, lie beyond that threshold.
    both_ways = "--cpu-moe-upload-tokens", 12
    options = *_SMALL, "--cpu-moe", *both_ways, "--speculative-config", _MTP
    yield Parity(
        "glm5 with --cpu-moe", "glm5", options, logged, _get_cuda_backends(is_rehearsal)
    )
    # So small a layer may be uploaded for any batch, which leaves none to be fused.
    measured = [*_IN_GRAPHS, "as measured"]
    yield Parity("glm5 with --n-cpu-moe", "glm5", [*_SMALL, "--n-cpu-moe", 2], measured)


def build_correctness_jobs(
    is_rehearsal: bool, llama_cpp_options: Sequence[object] = ()
) -> Iterator[Job]:
    if llama_cpp_options:
        command = [*_ONE_RANK, *llama_cpp_options, "--build-only"]
        yield Command("Building llama.cpp", command)
    first, *variants = _build_glm5_jobs(is_rehearsal, _QUICK_GLM5_VARIANTS)
    yield first
    yield from build_nccl_jobs(is_rehearsal)
    yield from _build_kernel_test_jobs(is_rehearsal)
    yield from variants


class Step(NamedTuple):
    title: str
    jobs: Callable[[bool], Iterator[Job]]
    max_jobs: int
    """Jobs that run concurrently. Those that are timed run alone."""
    quick_deadline: float = 0
    """Seconds from the start of a run with --quick."""


_MAX_JOBS = max(1, _CORES // 4)
STEPS = {
    1: Step("The kernels against their references", kernels, _MAX_JOBS),
    2: Step("The engine against the fixtures", engine, _MAX_JOBS),
    3: Step("Kernel benchmarks, and the tuner", benchmarks, 1),
    4: Step("One rank of the node", one_rank, 1),
    5: Step("Features", features, 1),
    6: Step("Experts in host memory", host_experts, 1),
    7: Step("TP=2 over NCCL on one GPU", build_nccl_jobs, 1),
}


def get_quick_steps(llama_cpp_source: Path | None = None) -> dict[int, Step]:
    """The most informative first. Each deadline leaves time for the later steps."""
    options = []
    if llama_cpp_source:
        options = ["--llama-cpp-source", str(llama_cpp_source.resolve())]
    correctness = functools.partial(build_correctness_jobs, llama_cpp_options=options)
    timing = functools.partial(one_rank, options=options)
    return {
        1: Step("The fused layer, and the autotuner", build_fused_layer_jobs, 1, 170),
        2: Step(
            "Kernels, servers and TP=2", correctness, _MAX_JOBS + bool(options), 340
        ),
        3: Step("One rank of the node", timing, 1, 470),
    }


def select_jobs(
    steps: Mapping[int, Step],
    numbers: Sequence[int],
    name_part: str,
    is_rehearsal: bool,
) -> dict[int, list[Job]]:
    """The jobs with `name_part` in their name, by step. Empty `numbers` is all."""
    selected = {}
    for number in numbers or steps:
        if number not in steps:
            raise SystemExit(f"Step {number} is not one of {list(steps)}.")
        jobs = steps[number].jobs(is_rehearsal)
        if matches := [job for job in jobs if name_part in job.name]:
            selected[number] = matches
    if not selected:
        raise SystemExit(f"No job of these steps has {name_part!r} in its name.")
    return selected
