# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The plain backend and indexer of the first two pull requests, on stock vLLM."""

import os
import sys

import pytest

from tools.build.upstream import ROOT
from tools.submit import manifest, prs
from tools.submit.projects import VLLM
from tools.submit.workbench import Workbench

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("request-kernels")]
START = """
import torch
from vllm.v1.attention.ops import triton_sparse_indexer as indexer
from vllm.v1.attention.ops import triton_sparse_mla as mla
"""
COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

class Compiler:
    def __init__(self, kernel):
        self.kernel = kernel
    def __getitem__(self, grid):
        return self.compile
    def compile(self, *args, num_warps=4, num_stages=3, **named):
        values = dict(zip(self.kernel.arg_names, args)) | named
        fixed = {name: value for name, value in values.items() if name.isupper()}
        types = {name: mangle_type(value) for name, value in values.items()}
        types |= dict.fromkeys(fixed, "constexpr")
        options = dict(num_warps=num_warps, num_stages=num_stages)
        for sm in (80, 120):
            source = ASTSource(self.kernel, types, fixed)
            binary = triton.compile(source, GPUTarget("cuda", sm, 32), options)
            assert binary.metadata.shared <= 101_376, binary.metadata.shared
            print("compiled")

mla._store, mla._attend = Compiler(mla._store), Compiler(mla._attend)
indexer._score = Compiler(indexer._score)
ints = lambda *shape: torch.zeros(shape, dtype=torch.int32)
context, selected = mla.Context(ints(2), ints(2), ints(2, 64), 4096), ints(2, 2048)
for dtype in (torch.bfloat16, torch.float32):
    new = lambda *shape: torch.zeros(shape, dtype=dtype)
    mla.store(new(4, 64, 576), ints(2).long(), new(2, 576))
    mla.attend(new(2, 8, 576), new(4, 64, 576), context, selected, 512, 0.1)
    indexer.select(new(2, 64, 128), new(2, 64), new(4, 64, 128), context, selected)
"""
SELECT = """
torch.manual_seed(0)
indexer.MAX_SCORES = 300  # so that the tokens are scored in two parts
table = torch.randperm(20).view(2, 10).int()
lengths = torch.tensor([150, 3, 0, 70]).int()
requests, cache = torch.tensor([1, 0, 0, 0]).int(), torch.zeros(20, 16, 32)
keys = torch.randn(2, 160, 32)
slots = (table[..., None] * 16 + torch.arange(16)).flatten()
mla.store(cache, slots, keys.flatten(0, 1))
mla.store(cache, torch.tensor([-1]), torch.full((1, 32), torch.nan))
q, weights = torch.randn(4, 24, 32), torch.randn(4, 24)
selected = torch.zeros(6, 8).int()
indexer.select(q, weights, cache, mla.Context(requests, lengths, table, 150), selected)
for token, (request, length) in enumerate(zip(requests, lengths)):
    scores = weights[token] @ (q[token] @ keys[request, :length].T).relu()
    best = scores.topk(min(8, length)).indices.tolist()
    assert selected[token].tolist() == best + [-1] * (8 - len(best)), token
assert not cache.isnan().any() and not selected[4:].any()
"""
GENERATE = """
from tests.models import tiny_glm_dsa as tiny
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    config = tiny.reference_model(indexer_types=["full", "full"]).config
    config.update(dict(kv_lora_rank=512, qk_rope_head_dim=64, index_head_dim=128))
    config.update(dict(head_dim=64, qk_head_dim=96))
    model = tiny.GlmMoeDsaForCausalLM(config).eval()
    model.save_pretrained("tiny")
    prompts = [torch.randint(3, 256, (length,)).tolist() for length in (50, 7, 33)]
    engine = LLM(
        "tiny", dtype="float32", skip_tokenizer_init=True, max_model_len=128,
        max_num_seqs=4, max_num_batched_tokens=32, kv_cache_memory_bytes=64 << 20,
        hf_overrides={"generic_indexer": True},
    )
    greedy = SamplingParams(temperature=0, max_tokens=10, ignore_eos=True)
    answers = engine.generate([{"prompt_token_ids": ids} for ids in prompts], greedy)
    for ids, answer in zip(prompts, answers):
        for token in answer.outputs[0].token_ids:
            assert token == model(torch.tensor([ids])).logits[0, -1].argmax()
            ids = [*ids, token]
    print("The tokens agree")
"""


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    bench = Workbench(VLLM, tmp_path_factory.mktemp("request"))
    requests = {request.name: request for request in manifest.pull_requests()}
    prs.make_patch(requests["02-generic-indexer"], bench)
    return bench


def run(bench, script, **settings):
    (path := bench.path / "script.py").write_text(START + script)
    # Without visible cards, vLLM takes the real Triton and asks for no driver.
    result = bench.run([sys.executable, path], {"CUDA_VISIBLE_DEVICES": ""} | settings)
    assert result.returncode == 0, result.stdout[-4000:]
    return result.stdout


def test_they_compile_within_shared_memory(bench):
    assert run(bench, COMPILE).splitlines().count("compiled") == 12


def test_a_long_batch_is_selected_in_parts(bench):
    run(bench, SELECT, TRITON_INTERPRET="1")


def test_a_faked_card_gives_the_tokens_of_transformers(bench):
    """Compiled and in graphs, with chunked prefills beside decodes."""
    paths = bench.path, ROOT / "tools/check/rehearsal/site"
    log = run(bench, GENERATE, PYTHONPATH=os.pathsep.join(map(str, paths)))
    assert "Capturing CUDA graphs (FULL)" in log and "The tokens agree" in log
