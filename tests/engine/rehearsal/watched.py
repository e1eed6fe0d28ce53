# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Workers for `--worker-cls`, whose first rank logs how it took each step."""

import json
from unittest import mock

from vllm.distributed import get_tp_group
from vllm.model_executor.models.gguf_deepseek import cores, indexer
from vllm.v1.worker import gguf_overlap_worker, ubatching
from vllm.v1.worker.gguf_overlap_worker import OverlapWorker


class Watched(OverlapWorker):
    def execute_model(self, scheduled):
        tokens = scheduled.num_scheduled_tokens
        if self.rank or not any(name.startswith(("cmpl", "chat")) for name in tokens):
            return super().execute_model(scheduled)
        communicator, halves = get_tp_group().device_communicator, set()
        all_reduce, manager = (
            communicator.all_reduce,
            self.model_runner.cudagraph_manager,
        )

        def noted(x):
            if ubatching.dbo_enabled():
                halves.add(ubatching.dbo_current_ubatch_id())
            return all_reduce(x)

        def spy(owner, name):
            return mock.patch.object(owner, name, wraps=getattr(owner, name))

        with (
            mock.patch.object(communicator, "all_reduce", noted),
            spy(indexer, "_gather") as gather,
            spy(manager, "run_fullgraph") as replay,
        ):
            result = super().execute_model(scheduled)
        step = {"tokens": list(tokens.values()), "is_split": halves == {0, 1}}
        step |= {"is_divided": gather.called, "in_full_graph": replay.called}
        print("STEP", json.dumps(step), flush=True)
        return result


class SharedRows(Watched):
    """The fault that both halves use the first rows of the top-k buffer."""

    def load_model(self, **options):
        for module in (cores, ubatching):
            module.dbo_current_ubatch_token_offset = lambda: 0
        super().load_model(**options)


class StockOrder(Watched):
    """The fault that a request may come before the one whose prefix it reuses."""

    def load_model(self, **options):
        gguf_overlap_worker._with_these_last = lambda batch, last: batch
        super().load_model(**options)
