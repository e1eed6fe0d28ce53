# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A custom logits processor, which a server imports by its name."""

from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

TOKEN = 123


class Forced(LogitsProcessor):
    def __init__(self, vllm_config, req_states):
        pass

    def add_request(self, req_idx, sampling_params):
        return True

    def apply(self, logits, ctx):
        logits[:, TOKEN] = 1e4
        return logits
