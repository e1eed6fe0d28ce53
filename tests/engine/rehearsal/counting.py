# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""For `--worker-extension-cls`: a worker counts the bytes of its own tensors."""

import json

import torch


def _bytes(tensors):
    found = (t for t in tensors if isinstance(t, torch.Tensor))
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in found}.values())


def _named(modules, name):
    return [getattr(module, name, None) for module in modules]


class Counting:
    def print_allocations(self):
        """To the log, since the server returns only the first replica's results."""
        runner, config = self.model_runner, self.vllm_config
        draft = getattr(runner.speculator, "model", None)
        main = list(runner.get_model().modules())
        extra = list(draft.modules()) if draft else []
        is_mtp = draft and config.speculative_config.method == "mtp"
        modules, whole = (main + extra, []) if is_mtp else (main, extra)

        parameters = [p for m in main + extra for p in m.parameters(recurse=False)]
        offloaded = [p for p in parameters if hasattr(p, "_vllm_is_uva_offloaded")]
        adapters = [
            tensor
            for name in ("lora_a_stacked", "lora_b_stacked")
            for stack in _named(main, name)
            for tensor in stack or ()
        ]
        ranks = config.parallel_config.decode_context_parallel_size
        block, tables = config.cache_config.block_size * ranks, runner.block_tables
        blocks = runner.kv_cache_config.num_blocks
        history = runner.req_states.all_token_ids
        has_history = config.speculative_config and not draft
        shared = "topk_indices_buffer", "cos_sin_cache"
        ours = [tensor for name in shared for tensor in _named(modules, name)]
        drafts = [tensor for name in shared for tensor in _named(whole, name)]
        penalties = getattr(runner.sampler, "penalties_state", None)
        buffers = {
            "top-k": _bytes(_named(modules, "topk_indices_buffer")),
            "RoPE tables": _bytes(_named(modules, "cos_sin_cache")),
            "draft's buffers": _bytes(ours + drafts) - _bytes(ours),
            "block tables": _bytes(
                _named(tables.block_tables, "gpu") + tables.input_block_tables
            ),
            "penalty counts": _bytes(_named([penalties], "output_bin_counts")),
            "token history": _bytes([history.gpu]) if has_history else 0,
            "MTP's input": _bytes(_named([runner.speculator], "hidden_states")),
            "a stage's input": _bytes(
                getattr(runner.intermediate_tensors, "tensors", {}).values()
            ),
        }
        counts = {
            "weights": _bytes(parameters + adapters),
            "offloaded": _bytes(offloaded),
            "largest parameter": max(p.nbytes for p in parameters),
            "cache per token": _bytes(runner.kv_caches) / (blocks * block),
            "cache tokens": (blocks - 1) * block,
            "buffers": buffers,
        }
        print("ALLOCATED", json.dumps(counts), flush=True)
