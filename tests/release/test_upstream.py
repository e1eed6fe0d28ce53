# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The full tree beside stock vLLM: the same choices, and the same tests passing."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from transformers import LlamaConfig

from tests.models import config_folder
from tools.build.patches import BASE
from tools.submit.projects import VLLM
from tools.submit.workbench import Workbench

pytestmark = pytest.mark.release

UPSTREAM_TESTS = Path(__file__).with_name("upstream_tests.txt")
GLM_5 = {"num_attention_heads": 64, "qk_nope_head_dim": 192, "v_head_dim": 256}
DEEPSEEK = {"num_attention_heads": 128, "qk_nope_head_dim": 128, "v_head_dim": 128}


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    folder = tmp_path_factory.mktemp("upstream")
    yield Workbench(VLLM, folder)
    shutil.rmtree(folder)


def on_both(bench, action):
    """Its results on stock vLLM, and on the fork."""
    for revision in (BASE, "main"):
        bench.reset(revision)
        yield action()


def test_a_safetensors_model_gets_stock_choices(bench, tmp_path):
    llama = LlamaConfig(architectures=["LlamaForCausalLM"], dtype="bfloat16")
    llama.save_pretrained(tmp_path / "llama")
    config_folder(tmp_path / "v3", "deepseek_v3", **DEEPSEEK)
    config_folder(tmp_path / "v32", "deepseek_v32", index_topk=2048, **DEEPSEEK)
    config_folder(tmp_path / "glm", "glm5", index_topk=2048, **GLM_5)
    command = [sys.executable, Path(__file__).with_name("choices.py")]

    def choose():
        result = bench.run([*command, *sorted(tmp_path.iterdir())])
        assert result.returncode == 0, result.stdout[-6000:]
        (line,) = (x for x in result.stdout.splitlines() if x.startswith('{"package'))
        found = json.loads(line)
        assert Path(found["package"]).is_relative_to(bench.path)
        return found["choices"]

    stock, ours = on_both(bench, choose)
    assert len(stock) == 16
    refused = {case for case in stock if stock[case]["backend"] is None}
    assert refused == {"glm on sm_80", "v32 on sm_80"}
    for case in refused:
        assert ours[case]["backend"] == "TRITON_MLA_SPARSE"
    for case in sorted(stock.keys() - refused):
        for found in (stock[case], ours[case]):
            del found["config.instance_id"]  # the time
        # The compiler would split at this op, which none of these models has.
        key = "config.compilation_config.splitting_ops"
        ours[case][key] = ours[case][key].replace("'vllm::generic_indexer', ", "")
        assert ours[case] == stock[case], case
        print(case, len(stock[case]), stock[case]["class"], stock[case]["backend"])


def test_upstreams_tests_still_pass(bench):
    lines = UPSTREAM_TESTS.read_text().splitlines()
    tests = [line for line in lines if line and not line.startswith("#")]

    def run():
        # Without a platform, stock vLLM can run few of them.
        result = bench.test(tests, {"VLLM_TARGET_DEVICE": "cpu"})
        assert result.status in (0, 1), result.output[-6000:]
        return result

    stock, ours = on_both(bench, run)
    print(f"stock: {stock.summary}\nours:  {ours.summary}")
    passing = [name for name, outcome in stock.outcomes.items() if outcome == "passed"]
    print("Not passing on stock:", *sorted(stock.outcomes.keys() - passing), sep="\n")
    assert len(passing) > len(stock.outcomes) / 2, stock.output[-6000:]
    broken = [name for name in passing if ours.outcomes.get(name) != "passed"]
    assert not broken, ours.output[-10000:]
