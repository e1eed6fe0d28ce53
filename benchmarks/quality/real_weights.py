# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Token ids and perplexity of trained models, beside llama.cpp on the same files.

Downloads each model, and converts and quantizes it with llama.cpp's own tools. Exits
with 1 if a token differs, or if a perplexity differs by more than 1%.
"""

import argparse
import itertools
import math
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import snapshot_download

from benchmarks import llama_cpp
from tools.build.upstream import ROOT
from tools.check.server import Server, serve
from vllm.utils.torch_utils import available_cpu_count

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
]
QUANTIZATIONS = ["Q4_K_M", "IQ4_XS"]
FOLDER = ROOT / "build/real-weights"
CONTEXT, TOLERANCE = 512, 0.01

# Python's own manual is prose with code, and comes with the interpreter.
PROSE = "\n".join(topics[name] for name in ("execmodel", "objects", "types", "calls"))
VARIED = (
    "It's 09:41; they'LL pay $1,234,567.89 (or 3.5e-10 ¥) for naïve cafés, won't they?",
    "def f(x):\n\tif x<=0:  return  [ ]\r\n        yield x**2 # https://a.b/c?d=1&e=2",
    "量化后的模型占用更少的内存。東京タワーは高いです。한국어 문장도 있습니다.",
    "Съешь ещё этих булок. Γειά σου κόσμε! مرحبا بالعالم שלום नमस्ते दुनिया สวัสดี",
    "🙂👩‍🚀🇩🇪 e\u0301 ﬁ Ⅻ ½ x² \u00a0\u2003\u200b ∑∞≠ “quoted” — ‘so’…",
    "   leading, trailing   \n\n\n \t \n camelCaseID snake_case ___ !!!??? 00012345",
    "<|im_start|>user\nHi<|im_end|> <|start_of_role|>user<|end_of_role|>",
)


def _made(path: Path, make: Callable[[Path], None]) -> Path:
    if not path.exists():
        print(f"Making {path}", file=sys.stderr, flush=True)
        make(partial := path.with_suffix(".partial"))
        partial.replace(path)
    return path


def quantized(repository: str, quantization: str) -> Path:
    def convert(target: Path) -> None:
        patterns = ["*.json", "*.safetensors", "*.txt", "tokenizer.model"]
        llama_cpp.convert(
            snapshot_download(repository, allow_patterns=patterns), target
        )

    def quantize(target: Path) -> None:
        whole = _made(FOLDER / f"{name}-F16.gguf", convert)
        llama_cpp.quantize(whole, target, quantization)

    name = repository.rpartition("/")[2]
    return _made(FOLDER / f"{name}-{quantization}.gguf", quantize)


def perplexity(server: Server, ids: list[int], chunks: int) -> float:
    """As llama-perplexity: each chunk is a prompt, and its second half is scored."""
    start = server.post("/tokenize", prompt="")["tokens"]
    logprobs = []
    for first in range(0, chunks * CONTEXT, CONTEXT):
        chunk = start + ids[first + len(start) : first + CONTEXT]
        reply = server.post(
            "/v1/completions", prompt=chunk, max_tokens=1, prompt_logprobs=0
        )
        scored = zip(chunk, reply["choices"][0]["prompt_logprobs"], strict=True)
        half = itertools.islice(scored, CONTEXT // 2 + 1, None)
        logprobs += [step[str(token)]["logprob"] for token, step in half]
    return math.exp(-statistics.fmean(logprobs))


def compare(model: Path, text: str, chunks: int, threads: int) -> bool:
    """Prints a row of the table, and says whether it is within the limits."""
    path = FOLDER / "text.txt"
    path.write_bytes(text.encode())
    theirs = llama_cpp.tokenize(model, path)
    if len(theirs) < max(2, chunks) * CONTEXT:
        sys.exit(f"The text has {len(theirs)} tokens, too few for {chunks} chunks.")
    expected = llama_cpp.perplexity(model, path, CONTEXT, chunks, threads)
    env = {"OMP_NUM_THREADS": str(threads)}
    with serve(model, "--max-model-len", 2 * CONTEXT, env=env) as server:
        ours = server.post("/tokenize", prompt=text)["tokens"]
        found = perplexity(server, ours, chunks)
    different = sum(a != b for a, b in itertools.zip_longest(ours, theirs))
    change = found / expected - 1
    print(
        f"| {model.stem} | {different} of {len(theirs):,} | {found:.3f} "
        f"| {expected:.3f} | {change:+.2%} |",
        flush=True,
    )
    return not different and abs(change) <= TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--quantizations", nargs="+", default=QUANTIZATIONS)
    parser.add_argument("--text", type=Path, help="default: parts of Python's manual")
    parser.add_argument("--chunks", type=int, default=12, help=f"of {CONTEXT} tokens")
    parser.add_argument("--threads", type=int, default=available_cpu_count())
    args = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    prose = args.text.read_text("utf-8") if args.text else PROSE
    text = "\n".join([prose, *VARIED])
    files = [quantized(m, q) for m in args.models for q in args.quantizations]
    print("| File | Token ids that differ | Perplexity | llama.cpp's | Difference |")
    print("| --- | --- | --- | --- | --- |")
    results = [compare(file, text, args.chunks, args.threads) for file in files]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
