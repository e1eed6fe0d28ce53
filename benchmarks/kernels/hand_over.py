# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Times a layer of GLM-5's experts in host memory, from the GPU's side.

These are the figures that the estimate in docs/host-experts.md assumes.
"""

import argparse
import functools

import torch

from benchmarks.kernels.timing import seconds_each
from vllm.kernels.common.model_shape import GLM_5
from vllm.kernels.gguf import reference
from vllm.kernels.gguf.cuda_moe import Mlp
from vllm.kernels.gguf.hand_over import Hosted, Mailbox, Team
from vllm.kernels.gguf.panels import PackedWeight, pack
from vllm.model_executor.layers.quantization.gguf.host import cores, memory, trials
from vllm.model_executor.layers.quantization.gguf.host.uploads import Uploads, pieces_of
from vllm.platforms import current_platform
from vllm.transformers_utils.gguf.planning.sharding import share
from vllm.utils.cpu_resource_utils import get_allowed_cpu_list
from vllm.utils.gguf_formats import BY_NAME
from vllm.utils.torch_utils import available_cpu_count

_BLOCK, _CALLS = 256, 32


def _stack(name: str, rows: int, columns: int, count: int, team: Team) -> PackedWeight:
    one = pack(reference.random_blocks(BY_NAME[name], rows, columns), BY_NAME[name])
    data = memory.zeros((count, *one.data.shape), torch.uint8, team)
    return PackedWeight(data.copy_(one.data), *one[1:])


def _shares(teams: list[Team], experts: int) -> list[Mlp | None]:
    shares: list[Mlp | None] = []
    for number, team in enumerate(teams):
        width = len(share(GLM_5.expert_width, number, len(teams), _BLOCK))
        inward = GLM_5.inward, width, GLM_5.hidden
        shapes = inward, inward, (GLM_5.outward, GLM_5.hidden, width)
        stacks = (_stack(*shape, experts, team) for shape in shapes)
        shares.append(Mlp(*stacks) if width else None)
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=GLM_5.experts)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 3, 32, 128, 512])
    parser.add_argument(
        "--prompt", type=int, default=8192, help="for an uploaded layer"
    )
    args = parser.parse_args()
    device, cpus = torch.device(current_platform.device_type), get_allowed_cpu_list()
    threads = cores.default_threads(cpus, available_cpu_count(), workers=1)
    teams = cores.teams_of(cpus, threads, rank=0, ranks=1)
    box = Mailbox(teams, max(args.tokens), GLM_5.hidden, GLM_5.routes, torch.bfloat16)
    layer = Hosted(box, _shares(teams, args.experts))
    pieces = pieces_of(list(filter(None, layer.shares)))
    nbytes = sum(piece.nbytes for piece in pieces)
    sizes = GLM_5.hidden, args.experts, GLM_5.routes
    batches = trials.Batches(*sizes, torch.bfloat16, device)
    print(f"{' + '.join(str(team.threads) for team in teams)} threads")

    x, ids, scales = batches.of(1)
    idle = functools.partial(layer.moe, x, torch.full_like(ids, -1), scales)
    print(f"A hand-over alone: {1e6 * seconds_each([idle] * _CALLS, device):.1f} µs")
    for tokens in args.tokens:
        given = [batches.of(tokens) for _ in range(max(1, _CALLS // tokens))]
        taken = seconds_each([functools.partial(layer.moe, *b) for b in given], device)
        read = nbytes / args.experts * len(given[0][1].unique()) / taken
        print(
            f"{tokens} tokens on the host: {1e3 * taken:.2f} ms, {read / 1e9:.0f} GB/s"
        )

    (uploads := Uploads(device)).make_room(pieces)
    taken = trials.seconds(uploads.fill, pieces)
    print(f"An upload alone: {1e3 * taken:.1f} ms, {nbytes / taken / 1e9:.1f} GB/s")
    prompt = batches.of(args.prompt)
    taken = trials.seconds(uploads.moe, pieces, pieces, *prompt)
    print(f"{args.prompt} tokens beside the next layer's upload: {1e3 * taken:.1f} ms")


if __name__ == "__main__":
    main()
