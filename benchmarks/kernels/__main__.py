# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Times each kernel at the shapes of one of GLM-5's eight ranks, beside a baseline."""

import argparse
import math
import time
from collections.abc import Sequence

import torch

from benchmarks.kernels import report
from benchmarks.kernels.cases import Rank
from benchmarks.kernels.timing import Limits, cold_bytes
from benchmarks.kernels.tune import tune
from vllm.kernels.common import tuning
from vllm.kernels.gguf.ops import describe
from vllm.utils.gguf_formats import BY_NAME

# From its data sheet: 1,792 GB/s, and about 500 TFLOPS in dense bfloat16.
RTX_PRO_6000 = Limits(1792e9, 500e12)
REPORTED_TOKENS = (1, 8, 32, 8192)
TUNED_TOKENS = tuple(2**n for n in range(14))


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    mode("--tune", action="store_true", help="write the best settings for this GPU")
    mode("--bound", action="store_true", help="compute the limit of an RTX PRO 6000")
    add("--tokens", type=int, nargs="+", help="streams up to 256; beyond, one prompt")
    add("--seconds", type=float, default=math.inf, help="after which tuning stops")
    add("--context", type=int, default=Rank.context, help="of each stream")
    add("--heads", type=int, default=Rank.heads, help="of this rank")
    add("--fp8-cache", action="store_true")
    add("--dense", choices=BY_NAME, default=Rank.dense, metavar="TYPE")
    add(
        "--inward",
        choices=BY_NAME,
        default=Rank.inward,
        metavar="TYPE",
        help="experts' gate and up",
    )
    add(
        "--outward",
        choices=BY_NAME,
        default=Rank.outward,
        metavar="TYPE",
        help="experts' down",
    )
    assumed = "assumed, for the node's projection"
    add("--all-reduce-us", type=float, default=report.Node.all_reduce_us, help=assumed)
    add("--link-gbps", type=float, default=report.Node.link_gbps, help=assumed)
    return parser.parse_args()


def _tune(rank: Rank, batches: Sequence[int], seconds: float) -> None:
    device, until = rank.device, time.monotonic() + seconds
    for tokens in batches:
        print(f"\n{tokens} tokens")
        for case in rank.cases(tokens):
            tuning.save(device, tuning.tuned(device) | tune(case, device))
            if time.monotonic() > until:
                print("The time is up. The other cases keep their settings.")
                return


def main() -> None:
    args = _arguments()
    found = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.empty(0, device="meta" if args.bound else found).device
    formats = args.dense, args.inward, args.outward
    rank = Rank(
        device,
        cold_bytes(device),
        args.context,
        *formats,
        args.fp8_cache,
        heads=args.heads,
    )
    node = report.Node(args.all_reduce_us, args.link_gbps)
    torch.manual_seed(0)
    if args.tune:
        if device.type != "cuda":
            raise SystemExit("Tile settings are for a GPU, and none was found.")
        _tune(rank, args.tokens or TUNED_TOKENS, args.seconds)
        print(f"\nWrote {tuning.path_for(device)}")
        return
    limits = RTX_PRO_6000 if args.bound else Limits.measure(device, 2 * rank.cold_bytes)
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    name = (
        "RTX PRO 6000, by its data sheet"
        if args.bound
        else f"{name}, {describe(device)}"
    )
    print(
        f"{name}: {limits.bytes_per_second / 1e9:,.0f} GB/s, "
        f"{limits.flops / 1e12:,.2f} TFLOPS. Context: {args.context:,}. {node}."
    )
    for tokens in args.tokens or REPORTED_TOKENS:
        (report.bound if args.bound else report.measure)(rank, tokens, limits, node)


if __name__ == "__main__":
    main()
