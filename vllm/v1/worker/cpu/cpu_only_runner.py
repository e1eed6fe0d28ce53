# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Upstream's standalone CPU runner, with two shortcuts that change no result."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from vllm.config import CompilationMode, VllmConfig
from vllm.distributed import get_dcp_group
from vllm.model_executor.custom_op import CustomOp
from vllm.transformers_utils.gguf import is_gguf_model
from vllm.v1.attention.backends.utils import PAD_SLOT_ID
from vllm.v1.worker.cpu import last_layer
from vllm.v1.worker.cpu.decode_replay import DecodeReplay, can_replay
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner


def _only_generates(config: VllmConfig) -> bool:
    """A known model runs as plain Python, and nothing else uses its tokens."""
    return (
        is_gguf_model(config.model_config)
        and config.compilation_config.mode == CompilationMode.NONE
        and config.model_config.runner_type == "generate"
        and config.parallel_config.data_parallel_size == 1
        and not config.parallel_config.use_sequence_parallel_moe
        and not config.aux_output_config.enabled
        and config.speculative_config is None
        and config.lora_config is None
    )


class CpuOnlyRunner(StandaloneCPUModelRunner):
    replay: DecodeReplay | None = None
    last_modules: Sequence[nn.Module] = ()
    """What follows the last layer's attention, if it may skip unsampled tokens."""
    _sampled_rows: torch.Tensor | None = None
    """Of the coming step, if no other rows are needed."""

    def load_model(self, *args: Any, **options: Any) -> None:
        super().load_model(*args, **options)
        if _only_generates(self.vllm_config):
            last_layer.skip_unsampled_tokens(self)
            if can_replay(self.vllm_config):
                # A step depends on the longest context only past an indexer's top-k.
                config = self.vllm_config.model_config
                top_k = getattr(config.hf_text_config, "index_topk", None)
                self.replay = DecodeReplay(
                    self.model, self.model, short_length=top_k or config.max_model_len
                )

    def prepare_inputs(self, *args: Any) -> Any:
        batch = super().prepare_inputs(*args)
        scoring: Any = self.prompt_logprobs_worker
        needs_all = (
            not self.last_modules
            or len(batch.logits_indices) == batch.num_tokens
            or scoring.token_id_scores
            or scoring.uses_prompt_logprobs[batch.idx_mapping_np].any()
            or last_layer.has_hooks(self.model)
        )
        self._sampled_rows = None if needs_all else batch.logits_indices
        return batch

    def prepare_attn(self, input_batch: Any) -> Any:
        """Upstream's slots are those of a cache that is whole."""
        group, positions = get_dcp_group(), input_batch.positions
        if group.world_size == 1:
            return super().prepare_attn(input_batch)
        rows = positions // group.world_size
        tables, slots = super().prepare_attn(replace(input_batch, positions=rows))
        is_others = positions % group.world_size != group.rank_in_group
        return tables, slots.masked_fill_(is_others, PAD_SLOT_ID)

    def run_model(self, inputs: dict[str, Any]) -> Any:
        # A dummy step prepares no inputs, and must not find this step's rows.
        rows, self._sampled_rows = self._sampled_rows, None
        run = self.replay or self.model
        if rows is None:
            return run(**inputs)
        with last_layer.only_for_rows(
            self.last_modules, rows, len(inputs["positions"])
        ):
            return run(**inputs)

    def sample_tokens(self, *args: Any, **options: Any) -> Any:
        # Upstream's sampler has torch.compile trace it anew for each kind of batch.
        # That holds up all requests, and this platform's backend would fuse nothing.
        with torch.compiler.set_stance("force_eager"):
            return super().sample_tokens(*args, **options)

    def get_model(self) -> nn.Module:
        if self.replay is not None:  # the caller may change the model
            self.replay.recordings.clear()
        return super().get_model()

    def shutdown(self) -> None:
        self.replay, self.last_modules = None, ()  # they would keep the model alive
        super().shutdown()


@functools.cache
def register() -> None:
    """Upstream's worker then builds this runner in place of its own."""
    CustomOp.register_oot(CpuOnlyRunner, name=StandaloneCPUModelRunner.__name__)
