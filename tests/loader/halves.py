# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A step, whole or in upstream's microbatch threads, without an engine or a GPU."""

import contextlib
import itertools
import threading
from unittest import mock

import torch

from tests.loader.batches import batch_of
from vllm.distributed import get_tp_group
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.v1.attention.backends.mla.token_context import TokenContextBuilder
from vllm.v1.worker import ubatching

BLOCK, BLOCKS = 16, 16  # of each request
COMPUTE, COMM = "the compute stream", "the comm stream"
_thread = threading.local()


def stream():
    return getattr(_thread, "stream", COMPUTE)


def tokens_of(*requests):
    """(request, position) of each token, from each request's range of positions."""
    return [(index, at) for index, span in enumerate(requests) for at in span]


def empty_caches(config, requests):
    for layer in config.compilation_config.static_forward_context.values():
        if hasattr(layer, "kv_cache"):
            spec = layer.get_kv_cache_config(config).spec
            shape = requests * BLOCKS, BLOCK, spec.head_size
            layer.kv_cache = torch.zeros(shape, dtype=spec.dtype)


def _prepare(config, tokens, **options):
    """The forward context and the model's inputs."""
    runs = [list(run) for _, run in itertools.groupby(tokens, lambda token: token[0])]
    starts = [0, *itertools.accumulate(map(len, runs))]
    table = [[run[0][0] * BLOCKS + block for block in range(BLOCKS)] for run in runs]
    lengths = [run[-1][1] + 1 for run in runs]
    batch = batch_of(starts, lengths, torch.tensor(table).int())
    requests, positions = torch.tensor(tokens).T.contiguous()
    batch.slot_mapping = requests * BLOCKS * BLOCK + positions
    batch.seq_lens_cpu_upper_bound = batch.seq_lens
    metadata = TokenContextBuilder(mock.Mock(), [], config, "cpu").build(0, batch)
    layers = config.compilation_config.static_forward_context
    slots = dict.fromkeys(layers, batch.slot_mapping)
    context = create_forward_context(
        dict.fromkeys(layers, metadata), config, slot_mapping=slots, **options
    )
    return context, ((positions * 7 + requests * 101) % 600, positions)


@torch.no_grad()
def whole(config, model, tokens, **options):
    context, inputs = _prepare(config, tokens, **options)
    with override_forward_context(context):
        return model(*inputs)


@contextlib.contextmanager
def _two_ranks_hand_offs(model):
    """One rank has no all-reduces, so upstream's is called where two would have one."""
    group = get_tp_group()

    def all_reduce(module, inputs, output):
        return group._all_reduce_out_place(output)

    with contextlib.ExitStack() as stack:
        alone = mock.Mock(all_reduce=torch.clone)
        stack.enter_context(mock.patch.object(group, "device_communicator", alone))
        for layer in model.model.layers:
            for module in (layer.self_attn.o_proj, layer.mlp):
                stack.enter_context(module.register_forward_hook(all_reduce))
        yield


class _Stream(str):
    def wait_event(self, event):
        pass


def in_parts(config, model, tokens, *cuts):
    """As `whole`, with a microbatch between each two cuts."""
    spans = [slice(*ends) for ends in itertools.pairwise([0, *cuts, len(tokens)])]
    steps = [_prepare(config, tokens[span], ubatch_slices=spans) for span in spans]
    ready, outputs = threading.Barrier(len(spans) + 1), {}

    @torch.no_grad()
    def run(part):
        with part:
            outputs[part.id] = model(*steps[part.id][1])

    def set_stream(chosen):
        _thread.stream = chosen

    with (
        _two_ranks_hand_offs(model),
        override_forward_context(None),
        mock.patch.object(torch, "Event"),
        mock.patch.object(torch.cuda, "set_stream", set_stream),
        mock.patch.object(ubatching, "current_stream", stream),
        mock.patch.dict(ubatching._THREAD_ID_TO_CONTEXT),  # a hung thread stays in it
    ):
        parts = ubatching.make_ubatch_contexts(
            num_micro_batches=len(spans),
            compute_stream=_Stream(COMPUTE),
            comm_stream=_Stream(COMM),
            forward_contexts=[context for context, _ in steps],
            ready_barrier=ready,
            schedule="all-reduce-overlap",
            token_offsets=[span.start for span in spans],
        )
        threads = [threading.Thread(target=run, args=[p], daemon=True) for p in parts]
        for thread in threads:
            thread.start()
        ready.wait()
        parts[0].cpu_wait_event.set()
        for thread in threads:
            thread.join(60)
    assert len(outputs) == len(parts), "A part failed, or waits for a hand-off."
    return torch.cat([outputs[part.id] for part in parts])
