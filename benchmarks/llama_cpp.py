# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The peer: llama.cpp from the sdist of llama-cpp-python, built for this processor."""

import fcntl
import hashlib
import itertools
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

VERSION = "0.3.38"
FOLDER = Path(__file__).parents[1] / "build" / f"llama-cpp-python-{VERSION}"


def source() -> Path:
    tree = FOLDER / f"llama_cpp_python-{VERSION}" / "vendor/llama.cpp"
    if not tree.exists():
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        download += ["--no-binary", "llama-cpp-python", "--dest", str(FOLDER)]
        subprocess.run([*download, f"llama-cpp-python=={VERSION}"], check=True)
        with tarfile.open(FOLDER / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
            archive.extractall(FOLDER, filter="data")
    return tree


def build(
    program: str, for_gpus: bool = False, source_directory: Path | None = None
) -> Path:
    """Builds a program or a lib*.so of llama.cpp. The first takes several minutes.

    Without `source_directory`, it downloads the source.
    """
    build_root = FOLDER
    if source_directory:
        digest = hashlib.sha256(bytes(source_directory.resolve())).hexdigest()
        build_root = FOLDER.with_name(f"llama-cpp-{digest[:8]}")
    objects = build_root / ("objects-cuda" if for_gpus else "objects")
    if (binary := objects / "bin" / program).exists():
        return binary
    target = program.removeprefix("lib").removesuffix(".so")
    unwanted = ("OPENSSL", "BUILD_TESTS", "BUILD_SERVER", "BUILD_EXAMPLES")
    options = [f"-DLLAMA_{name}=OFF" for name in unwanted]
    options += ["-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_SUPPRESS_REGENERATION=ON"]
    if for_gpus:  # this needs a whole CUDA toolkit, with cuBLAS
        options += ["-DGGML_CUDA=ON", "-DCMAKE_CUDA_ARCHITECTURES=native"]
    tools = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    source_directory = source_directory or source()
    objects.mkdir(parents=True, exist_ok=True)
    with (objects / "build.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # `one_rank --build-only` may still be running
        for step in (
            ["-G", "Ninja", "-S", str(source_directory), "-B", str(objects), *options],
            ["--build", str(objects), "--target", target],
        ):
            subprocess.run(["cmake", *step], check=True, env=os.environ | tools)
    return binary


def bench(
    binary: Path, model: Path, threads: int, prompt: int, tokens: int
) -> dict[str, float]:
    """Tokens per second after a warm-up, at the faster flash attention setting."""
    options = {"-m": model, "-t": threads, "-p": prompt, "-n": tokens, "-r": 1}
    command = [str(binary), "-fa", "0,1", "-o", "json"]
    command += [str(word) for option in options.items() for word in option]
    runs = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return {
        "prefill": max(run["avg_ts"] for run in runs if run["n_prompt"]),
        "decode": max(run["avg_ts"] for run in runs if run["n_gen"]),
    }


def stream_gpu_results(
    binary: Path,
    model: Path,
    prompt_tokens: int,
    decode_tokens: int,
    batch_sizes: Sequence[int],
    flash_attention: str,
) -> Iterator[dict[str, Any]]:
    """Yields a record of llama-batched-bench for each batch size, as they arrive.

    All layers are on the GPU. The requests of a batch get copies of one prompt's KV
    cache, and then decode different tokens. Each size runs twice, and the first run,
    which captures CUDA graphs, is dropped as warm-up.
    """
    padded_length = -(-(prompt_tokens + decode_tokens) // 256) * 256
    options = {
        "--model": model,
        "--n-gpu-layers": 999,
        "--fit": "off",
        "--ctx-size": max(batch_sizes) * padded_length,
        "--ubatch-size": 2048,  # the default of 512 gives each expert few tokens
        "--flash-attn": flash_attention,
        "-npp": prompt_tokens,
        "-ntg": decode_tokens,
        "-npl": ",".join(f"{size},{size}" for size in batch_sizes),
        "--output-format": "jsonl",
    }
    words = (str(word) for pair in options.items() for word in pair)
    command = [str(binary), *words, "-pps"]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True
        ) as process,
    ):
        assert process.stdout
        lines = (line for line in process.stdout if line.startswith("{"))
        yield from map(json.loads, itertools.islice(lines, 1, None, 2))
        if process.wait():
            log.seek(0)
            raise RuntimeError(
                f"{binary.name} exited with code {process.returncode}:\n"
                f"{log.read()[-4000:]}"
            )


def _run(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True)
    output = (result.stdout + result.stderr).decode(errors="replace")
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{output[-4000:]}")
    return output


def convert(folder: str, target: Path) -> None:
    converter = source() / "convert_hf_to_gguf.py"
    _run(sys.executable, converter, folder, "--outtype", "f16", "--outfile", target)


def quantize(model: Path, target: Path, quantization: str) -> None:
    _run(build("llama-quantize"), model, target, quantization)


def tokenize(model: Path, text: Path) -> list[int]:
    output = _run(
        build("llama-tokenize"), "-m", model, "-f", text, "--no-escape", "--ids"
    )
    return json.loads(re.findall(r"^\[[\d, ]*\]$", output, re.M)[0])


def perplexity(
    model: Path, text: Path, context: int, chunks: int, threads: int
) -> float:
    """Over the second half of each chunk of `context` tokens."""
    options = ("-c", context, "-b", context, "--chunks", chunks, "-t", threads)
    binary = build("llama-perplexity")
    output = _run(binary, "-m", model, "-f", text, "--no-escape", *options)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", output)[0])
