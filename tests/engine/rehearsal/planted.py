# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Workers for `--worker-cls`. Each plants a fault that no CPU would show."""

import os
import time

from torch._inductor import config as inductor

from vllm.kernels.gguf import hand_over
from vllm.kernels.sparse_mla import ops
from vllm.model_executor.layers.quantization.gguf.host import runtime
from vllm.model_executor.model_loader import gguf_loader
from vllm.utils.cpu_resource_utils import LogicalCPUInfo
from vllm.v1.attention.backends.mla.token_context import TokenContextBuilder
from vllm.v1.attention.backends.mla.triton_mla_sparse import TritonMLASparseImpl
from vllm.v1.worker.gpu_worker import Worker


class Faulty(Worker):
    def load_model(self, **options):
        self.plant()
        super().load_model(**options)


class HostRead(Faulty):
    def plant(self):
        select = ops.select

        def select_up_to_the_longest(q, weights, cache, context, selected):
            context = context._replace(max_length=int(context.lengths.max()))
            select(q, weights, cache, context, selected)

        ops.select = select_up_to_the_longest


class MovingBuffer(Faulty):
    def plant(self):
        locate = TokenContextBuilder._locate_tokens

        def locate_in_new_memory(builder, common):
            context = locate(builder, common)
            return context._replace(lengths=context.lengths.clone())

        TokenContextBuilder._locate_tokens = locate_in_new_memory


class TrueLength(Faulty):
    def plant(self):
        locate, selected = (
            TokenContextBuilder._locate_tokens,
            TritonMLASparseImpl.selected,
        )

        def note_the_longest(builder, common):
            self.longest = int(common.seq_lens.max())
            return locate(builder, common)

        def only_so_many(impl, tokens):
            return selected(impl, tokens)[:, : self.longest].contiguous()

        TokenContextBuilder._locate_tokens = note_the_longest
        TritonMLASparseImpl.selected = only_so_many


def with_late_indexers(nodes):
    """Inductor's nodes in a legal order, with each indexer as late as it can be."""
    waiting = sorted(nodes, key=lambda n: "generic_indexer" in str(op_of(n)))
    ordered, done = [], set()
    while waiting:
        node = next(n for n in waiting if n.ancestors <= done | n.get_operation_names())
        waiting.remove(node)
        ordered.append(node)
        done.update(node.get_operation_names())
    return ordered


def op_of(node):
    return getattr(node.node, "op_overload", None)


class LateIndexer(Faulty):
    """No fault yet: the compiler may choose this order for itself."""

    def plant(self):
        inductor._post_fusion_custom_pass = with_late_indexers
        inductor.reorder_for_peak_memory = False


class HiddenDependency(LateIndexer):
    def plant(self):
        super().plant()
        TritonMLASparseImpl.topk_indices_dep = None


class SlowDisk(Faulty):
    SECONDS = 100

    def plant(self):
        plan_steps = gguf_loader.plan_steps

        def with_pauses(*arguments):
            steps = plan_steps(*arguments)
            pause = steps[0]._replace(run=lambda: time.sleep(1), nbytes=0)
            return steps + [pause] * self.SECONDS * gguf_loader._READERS

        gguf_loader.plan_steps = with_pauses


class TwoNodes(Faulty):
    """No fault: a machine whose CPUs belong to two NUMA nodes, with one each."""

    def plant(self):
        cpus = sorted(os.sched_getaffinity(0))
        nodes = [LogicalCPUInfo(cpus[-n], n, numa_node=n) for n in (0, 1)]
        runtime.get_allowed_cpu_list = lambda: nodes


class DyingHost(Worker):
    def end_host_threads(self):
        for each in runtime._runtimes.values():
            each._mailbox.close()

    def load_model(self, **options):
        hand_over.PATIENCE_SECONDS = 5
        super().load_model(**options)
