# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The bookkeeping and sampling ops that upstream's standalone CPU runner calls.

Upstream has them in its CPU extension, which the CUDA wheel lacks. They touch a few
numbers for each request, so numpy is fast enough. `states[i]` is the row of the
runner's per-request tables that belongs to request i of the batch.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

_library = torch.library.Library("_C", "FRAGMENT")


def _spans(states: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each request's state, and where its tokens begin and end in the batch."""
    bounds = starts.tolist()
    return zip(states.tolist(), bounds, bounds[1:], strict=False)


def init_cpu_memory_env(nodes: list[int]) -> None:
    """Upstream binds memory to a NUMA node here. Our threads span all of them."""


def gather_block_table_cpu(
    table: Tensor, out: Tensor, states: Tensor, block_counts: Tensor, padded: int
) -> None:
    source, target, counts = table.numpy(), out.numpy(), block_counts.numpy()
    for request, state in enumerate(states.tolist()):
        target[request, : counts[state]] = source[state, : counts[state]]
    target[len(states) : padded] = 0


def compute_slot_mapping_cpu(
    table: Tensor,
    slots: Tensor,
    states: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    target = slots.numpy()
    target[:] = padding
    if enabled:
        owners = np.repeat(states.numpy(), np.diff(starts.numpy()[: len(states) + 1]))
        index, offset = np.divmod(positions.numpy()[: len(owners)], block_size)
        blocks = table.numpy()[owners, index].astype(np.int64)
        target[: len(owners)] = blocks * block_size + offset


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    next_tokens: Tensor,
    states: Tensor,
    starts: Tensor,
    token_ids: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    for state, begin, end in _spans(states, starts):
        prompt = token_ids.numpy()[state, computed[state] : prefill_lengths[state]]
        if len(prompt):
            input_ids.numpy()[begin:end] = prompt[: end - begin]
            following = prompt[end - begin :][: len(next_tokens)]
            next_tokens[:, state] = 0
            next_tokens.numpy()[: len(following), state] = following


def get_prompt_logprobs_token_ids_cpu(
    count: int, starts: Tensor, states: Tensor, computed: Tensor, token_ids: Tensor
) -> Tensor:
    """For each token of the batch, the one that follows it."""
    following = torch.zeros(count, dtype=torch.int64)
    for state, begin, end in _spans(states, starts):
        known = token_ids[state, int(computed[state]) + 1 :][: end - begin]
        following[begin : begin + len(known)] = known
    return following


def prepare_pos_seq_lens_cpu(
    states: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    bounds = starts.numpy()[: len(states) + 1]
    before, counts = computed.numpy()[states.numpy()], bounds[1:] - bounds[:-1]
    shifts = (before - bounds[:-1]).repeat(counts)
    positions.numpy()[: bounds[-1]] = np.arange(bounds[-1]) + shifts
    target = lengths.numpy()
    target[: len(counts)], target[len(counts) :] = before + counts, 0


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    states: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prefill_lengths: Tensor,
    drafts: Tensor,
    logit_starts: Tensor,
    logit_count: int,
    new_tokens: int,
) -> Tensor:
    """Feeds each decoding request its last token. Returns the rows to sample from."""
    if logit_count != len(states) or new_tokens != 1:
        raise NotImplementedError("This runner samples one token for each request.")
    rows, own = starts.numpy()[1 : logit_count + 1] - 1, states.numpy()
    decoding = lengths.numpy()[:logit_count] > prefill_lengths.numpy()[own]
    input_ids.numpy()[rows[decoding]] = last_sampled.numpy()[own[decoding], 0]
    return torch.from_numpy(rows.astype(np.int64))


def post_update_cpu(
    states: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    sampled_counts: Tensor,
    rejected_counts: Tensor,
    starts: Tensor | None,
    token_ids: Tensor,
    total_lengths: Tensor,
) -> None:
    steps = 0 if starts is None else np.diff(starts.numpy()[: len(states) + 1])
    advances = steps - rejected_counts.numpy()[: len(states)]
    totals, counts = total_lengths.numpy(), sampled_counts.tolist()
    for request, state in enumerate(states.tolist()):
        if state < 0:
            continue
        computed.numpy()[state] += advances[request]
        for token in sampled.numpy()[request, : counts[request]]:
            last_sampled.numpy()[state] = token
            if totals[state] < token_ids.shape[1]:
                token_ids.numpy()[state, totals[state]] = token
            totals[state] += 1
            if token_counts is not None:
                token_counts.numpy()[state, token] += 1


def gumbel_sample_cpu(
    logits: Tensor,
    states: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """The noise depends on the seed and the position alone, never on the batch."""
    scores = logits.float().numpy()
    chosen = scores.argmax(axis=1)
    for row, state in enumerate(states.tolist()):
        if state < 0 or not (temperature := temperatures.numpy()[state]):
            continue
        key = [int(seeds[state]) % 2**64, int(positions[row]), is_drafting]
        noise = np.random.default_rng(key).standard_exponential(scores.shape[1])
        scaled = scores[row] / temperature if apply_temperature else scores[row]
        chosen[row] = np.argmax(scaled - np.log(noise))
    return torch.from_numpy(chosen)


def apply_logit_bias_cpu(
    logits: Tensor,
    states: Tensor,
    positions: Tensor,
    allowed_counts: Tensor,
    allowed_ids: Tensor,
    bias_counts: Tensor,
    bias_ids: Tensor,
    biases: Tensor,
    min_lengths: Tensor,
    stop_counts: Tensor,
    may_restore: Tensor,
    stop_ids: Tensor,
    check_all_masked: bool,
) -> None:
    """Applies `allowed_token_ids`, `logit_bias` and `min_tokens`, in that order."""
    for index, state in enumerate(states.tolist()):
        row = logits[index]
        if len(allowed := allowed_ids[state, : allowed_counts[state]]):
            kept = row[allowed]
            row.fill_(-torch.inf)[allowed] = kept
        count = bias_counts[state]
        row[bias_ids[state, :count]] += biases[state, :count]
        if positions[index] + 1 < min_lengths[state]:
            stops = stop_ids[state, : stop_counts[state]]
            kept, row[stops] = row[stops], -torch.inf
            # A grammar may allow nothing but a stop.
            if check_all_masked and may_restore[state] and row.max() == -torch.inf:
                row[stops] = kept.where(kept.isfinite(), -torch.inf)


def cpu_topk_topp_exact(logits: Tensor, k: Tensor | None, p: Tensor | None) -> None:
    """Masks `logits` in place. On a CPU, the GPU's runner calls this too."""
    apply_top_k_top_p_pytorch(logits, k, p, allow_cpu_sync=True)


_MUTATED: dict[Callable[..., Tensor | None], list[str]] = {
    init_cpu_memory_env: [],
    gather_block_table_cpu: ["out"],
    compute_slot_mapping_cpu: ["slots"],
    prepare_prefill_inputs_cpu: ["input_ids", "next_tokens"],
    get_prompt_logprobs_token_ids_cpu: [],
    prepare_pos_seq_lens_cpu: ["positions", "lengths"],
    combine_sampled_and_draft_tokens_cpu: ["input_ids"],
    post_update_cpu: [
        "computed",
        "last_sampled",
        "token_counts",
        "token_ids",
        "total_lengths",
    ],
    gumbel_sample_cpu: [],
    apply_logit_bias_cpu: ["logits"],
    cpu_topk_topp_exact: ["logits"],
}


@functools.cache
def register() -> None:
    for op, mutated in _MUTATED.items():
        name = op.__name__
        _library.define(
            torch.library.infer_schema(op, mutates_args=mutated, op_name=name)
        )
        _library.impl(name, op, "CompositeExplicitAutograd")
