# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Real servers against the fixtures' reference logprobs."""

import pytest
import torch

from tests.models import FORKED, NAMES, ROOT, path_of

SHORT = ("--max-model-len", 1024)
# In chunks, these take no path that the others do not.
ALIKE = ("deepseek_v3", "deepseek_v32", "glm5", "glm5_topk128")
# In chunks below, or in test_parallel.
SERVED_ELSEWHERE = ("deepseek_v2_lite", "glm5_topk128", "glm52")
DENSE = ("deepseek_v2_lite", "deepseek_v3")


def fixtures(slow):
    return [pytest.param(n, marks=[pytest.mark.slow] * (n in slow)) for n in NAMES]


@pytest.mark.slow
def test_the_gpu_kernels_in_the_interpreter(serve, check_parity):
    settings = {"VLLM_GGUF_KERNELS": "triton", "TRITON_INTERPRET": "1"} | FORKED
    settings["PYTHONPATH"] = str(ROOT / "tests/interpreter")
    with serve(path_of("glm5"), *SHORT, "--enforce-eager", **settings) as server:
        # This prompt is longer than the top-k.
        check_parity(server, "glm5", "--prompts", "medium", "--tokens", "12")
        assert {r.backend for r in server.get_backends()} == {"triton_interpreter"}


@pytest.mark.parametrize("name", fixtures(slow=SERVED_ELSEWHERE))
def test_alone_and_in_mixed_batches(serve, check_parity, name):
    with serve(path_of(name), *SHORT, **FORKED) as server:
        check_parity(server, name)
        check_parity(server, name, "--together")
        if name not in DENSE:
            assert "Using the TRITON_MLA_SPARSE attention backend" in server.log()
        records = server.get_backends()
        operators = {record.operator for record in records}
        assert {"matmul", "moe", "attend"} <= operators
        assert ("select" in operators) == (name not in DENSE)
        assert not any(record.is_fallback for record in records)
        assert server.log().count("Operator backends:") == 1


@pytest.mark.parametrize("name", fixtures(slow=ALIKE))
def test_chunked_prefill(serve, check_parity, name):
    with serve(
        path_of(name), *SHORT, "--max-num-batched-tokens", 48, **FORKED
    ) as server:
        check_parity(server, name)
        check_parity(server, name, "--together")


@pytest.mark.slow
def test_the_model_traces_and_splits_as_on_a_gpu(serve, check_parity):
    compilation = '{"mode": 3, "backend": "eager", "cudagraph_mode": "NONE"}'
    options = ("--compilation-config", compilation, "--dtype", "float16")
    with serve(
        path_of("glm52"), *SHORT, *options, VLLM_DISABLE_COMPILE_CACHE="1"
    ) as server:
        check_parity(server, "glm52", "--together")
        assert "Dynamo bytecode transform" in server.log()


def test_an_fp8_cache(serve, check_parity):
    # 656 bytes for each of 3 layers, and 256 for each one's indexer.
    size = ("--kv-cache-memory-bytes", 4096 * 3 * (656 + 256), "--block-size", 16)
    with serve(
        path_of("glm5"), *SHORT, *size, "--kv-cache-dtype", "fp8", **FORKED
    ) as server:
        check_parity(server, "glm5", "--together")
        assert "cache size: 4,096 tokens" in server.log()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_gpu_checks_its_kernels_and_captures_whole_steps(serve, check_parity):
    with serve(path_of("glm5"), *SHORT) as server:
        check_parity(server, "glm5")
        assert "Capturing CUDA graphs (FULL)" in server.log()
        records = server.get_backends()
        assert "cuda_fused" in {record.backend for record in records}
        assert not any(record.is_fallback for record in records)
