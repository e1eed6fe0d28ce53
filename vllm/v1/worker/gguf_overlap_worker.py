# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A GPU's worker for dual batch overlap with prefix caching.

A new request may reuse cache blocks that an earlier one fills in the same step. vLLM
orders a batch by length, so the first half could read what the second has yet to write.
"""

from collections.abc import Sequence

import numpy as np

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker


def _with_these_last(batch: BatchReqState, last: Sequence[str]) -> BatchReqState:
    places = {name: place for place, name in enumerate(last)}
    order = np.argsort([places.get(name, -1) for name in batch.req_ids], kind="stable")
    arrays = {
        field: values[order]
        for field, values in batch._asdict().items()
        if isinstance(values, np.ndarray)  # each has a value for each request
    }
    return batch._replace(req_ids=[batch.req_ids[i] for i in order], **arrays)


class _Runner(GPUModelRunner):
    def gather_batch_req_state(
        self, scheduler_output: SchedulerOutput, dummy_run: bool
    ) -> tuple[BatchReqState | None, int | None]:
        """Those that start from cached blocks go last, in the scheduler's order."""
        batch, uniform = super().gather_batch_req_state(scheduler_output, dummy_run)
        parallel, new = self.parallel_config, scheduler_output.scheduled_new_reqs
        least = min(
            parallel.dbo_prefill_token_threshold, parallel.dbo_decode_token_threshold
        )
        if batch is not None and batch.num_tokens >= least:
            reusing = [request.req_id for request in new if request.num_computed_tokens]
            batch = _with_these_last(batch, reusing)
        return batch, uniform


class OverlapWorker(Worker):
    def _make_model_runner(self) -> GPUModelRunner:
        return _Runner(self.vllm_config, self.device)
