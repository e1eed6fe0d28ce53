# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Loading a model from a cold page cache, taking turns with a plain read of it."""

import argparse
import contextlib
import os
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator

from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils.torch_utils import set_default_torch_dtype


@contextlib.contextmanager
def single_rank(config: VllmConfig) -> Iterator[None]:
    """What a worker sets up before it builds a model."""
    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(config):
        distributed.init_distributed_environment(
            world_size=1,
            rank=0,
            distributed_init_method=f"file://{folder}/store",
            local_rank=0,
            backend="gloo",
        )
        try:
            distributed.initialize_model_parallel()
            yield
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


def evict(paths: Iterable[str]) -> None:
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_seconds(paths: Iterable[str]) -> float:
    buffer, start = bytearray(8 << 20), time.perf_counter()
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.perf_counter() - start


def load_seconds(config: VllmConfig) -> float:
    """The time to fill a new model's parameters, with the page faults of first use."""
    loader, settings = get_model_loader(config.load_config), config.model_config
    config.compilation_config.static_forward_context.clear()
    with set_default_torch_dtype(settings.dtype), config.device_config.device:
        model = loader.create_model(config, settings)
    start = time.perf_counter()
    loader.load_weights(model, settings)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="from `tools/make_glm5.py slice`")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    arguments = EngineArgs(model=args.model, max_model_len=4096, use_tqdm_on_load=False)
    config = arguments.create_engine_config()
    files = config.quant_config.plan.files
    rates: dict[str, list[float]] = {"read": [], "load": []}
    with single_rank(config):
        for _ in range(args.rounds):
            evict(files)
            rates["read"].append(sum(files.values()) / read_seconds(files) / 1e9)
            evict(files)
            rates["load"].append(sum(files.values()) / load_seconds(config) / 1e9)
    for name, values in rates.items():
        low, middle, high = min(values), statistics.median(values), max(values)
        print(f"{name}: {middle:.2f} GB/s ({low:.2f} to {high:.2f})")
    ratio = statistics.median(rates["load"]) / statistics.median(rates["read"])
    print(f"loading runs at {ratio:.0%} of the plain read")


if __name__ == "__main__":
    main()
