# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Compares `vllm.LLM` under adapters with transformers and PEFT, on a CPU or a GPU.

    python -m tests.lora.parity '{"glm5": {"dtype": "float16"}, "llama3": {}}'

For each base, the argument has options of `vllm.LLM` or of `measure`. Requests for the
base and for three adapters share two slots, the batches and the prefix cache. The
script fails if an error is not far below the effect of the weakest adapted module.
"""

import gc
import json
import os
import random
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from peft.tuners.lora import LoraLayer

from tests.lora import adapters, bases
from tests.models import import_model_classes
from vllm import LLM, SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest

PROMPTS = [random.Random(n).choices(range(690), k=n) for n in (70, 3, 21)]
# Prefill is chunked, and mixes with the other requests' decode.
OPTIONS = {
    "max_model_len": 128,
    "max_num_batched_tokens": 48,
    "max_num_seqs": 4,
    "enable_lora": True,
    "max_loras": 2,
    "max_lora_rank": 8,
}
GENERATING = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)
SCORING = SamplingParams(max_tokens=1, prompt_logprobs=0)


class Case:
    def __init__(self, name, folder, tables=False, quantized=(), mtp=False):
        model, self.tables = bases.build(name), tables
        self.path = bases.convert(name, folder / "m.gguf", model, quantized, mtp)
        modules = adapters.linear_modules(model)
        everything = modules + adapters.TABLES * tables
        patterns = {"rank_pattern": {"o_proj": 2}, "alpha_pattern": {"o_proj": 3}}
        self.models = {
            None: model,
            "folder": adapters.attach(model, 8, 12, target_modules=everything),
            "file": adapters.attach(model, 4, 6, target_modules=everything),
            # It leaves parts of fused layers alone, in a slot that was used before.
            "few": adapters.attach(
                model, 3, 3, target_modules=modules[::3], use_rslora=True, **patterns
            ),
        }
        paths = {
            n: adapters.save(self.models[n], folder / n) for n in ("folder", "few")
        }
        paths["file"] = adapters.convert(
            name, self.models["file"], folder / "lora.gguf", halves=name == "glm5"
        )
        self.requests = {None: None} | {
            adapter: LoRARequest(adapter, number, str(path))
            for number, (adapter, path) in enumerate(paths.items(), 1)
        }

    @torch.no_grad()
    def expected(self, adapter, ids):
        """The logprob of each token but the first."""
        ids = torch.tensor(ids)
        logits = self.models[adapter](ids[None]).logits
        return logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]

    def weakest_effect(self):
        """The least that logprobs move, on average, when one module is ignored."""
        whole, effects = self.expected("folder", PROMPTS[0]), []
        for layer in self.models["folder"].modules():
            if isinstance(layer, LoraLayer):
                layer.enable_adapters(False)
                change = self.expected("folder", PROMPTS[0]) - whole
                effects.append(change.abs().mean().item())
                layer.enable_adapters(True)
        return min(effects)

    def try_a_faulty_adapter(self, llm):
        """The engine has to outlive it."""
        faulty = LoRARequest("faulty", 9, str(self.path))
        for call in (
            lambda: llm.generate([[1, 2]], lora_request=faulty, use_tqdm=False),
            lambda: llm.llm_engine.add_lora(faulty),
        ):
            try:
                call()
            except VLLMValidationError as error:
                assert "it is no adapter" in str(error)
            else:
                raise AssertionError("A model's file passed as an adapter")

    def errors(self, llm):
        """By adapter, each logprob's distance from PEFT's."""
        batch = [(adapter, prompt) for prompt in PROMPTS for adapter in self.requests]
        prompts = [{"prompt_token_ids": prompt} for _, prompt in batch]
        loras = [self.requests[adapter] for adapter, _ in batch]
        errors = {adapter: [] for adapter in self.requests}
        # Upstream scores no prompt under an adapted head. The second pass is cached.
        for sampling in (GENERATING if self.tables else SCORING, GENERATING):
            results = llm.generate(
                prompts, sampling, lora_request=loras, use_tqdm=False
            )
            for (adapter, ids), result in zip(batch, results, strict=True):
                if sampling is SCORING:
                    steps = result.prompt_logprobs[1:]
                else:
                    steps = result.outputs[0].logprobs
                    ids = [*ids, *result.outputs[0].token_ids]
                pairs = zip(ids[-len(steps) :], steps, strict=True)
                found = torch.tensor([step[id].logprob for id, step in pairs])
                errors[adapter].append(
                    found - self.expected(adapter, ids)[-len(steps) :]
                )
        assert results[0].num_cached_tokens > 0
        return {adapter: torch.cat(parts).abs() for adapter, parts in errors.items()}


def measure(name, folder, sleep=False, reload=False, **options):
    own = {key: options.pop(key) for key in ("tables", "quantized") if key in options}
    case = Case(name, folder, mtp="speculative_config" in options, **own)
    options |= {"enable_lora_embedding_modules": case.tables}
    gc.freeze()  # or each start would spend seconds on collections
    llm = LLM(str(case.path), enable_sleep_mode=sleep, **OPTIONS | options)
    case.try_a_faulty_adapter(llm)
    errors = [*case.errors(llm).values()]
    if sleep:
        llm.sleep(level=2)
        llm.wake_up()
    if sleep or reload:
        llm.collective_rpc("reload_weights")
        llm.reset_prefix_cache()
        case.requests = dict(reversed(case.requests.items()))  # those in slots first
        errors += case.errors(llm).values()
    llm.llm_engine.engine_core.shutdown()
    return {
        "worst": torch.cat(errors).max().item(),
        "mean": torch.stack([error.mean() for error in errors]).max().item(),
        "weakest": case.weakest_effect(),
    }


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="peft")
    os.environ["HF_HUB_OFFLINE"] = "1"
    import_model_classes()
    found = {}
    for label, options in json.loads(sys.argv[1]).items():
        with tempfile.TemporaryDirectory() as folder:
            found[label] = measure(label.split()[0], Path(folder), **options)
        print(f"\nMEASURED {label}: {found[label]}", flush=True)
    print("\nRESULTS", json.dumps(found))
    sys.exit(not all(each["mean"] < each["weakest"] / 2 for each in found.values()))
