# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What a faked card says about itself: an RTX PRO 6000 Blackwell."""

from types import ModuleType, SimpleNamespace

COUNT, NAME, CAPABILITY = 8, "Rehearsed RTX PRO 6000", (12, 0)
MULTIPROCESSORS, SHARED_MEMORY, MEMORY = 188, 101_376, 96 << 30

PROPERTIES = SimpleNamespace(
    name=NAME,
    major=CAPABILITY[0],
    minor=CAPABILITY[1],
    total_memory=MEMORY,
    multi_processor_count=MULTIPROCESSORS,
    shared_memory_per_block_optin=SHARED_MEMORY,
    L2_cache_size=128 << 20,
    is_integrated=False,
)


def answer_nvml(nvml: ModuleType) -> None:
    """vLLM then finds its CUDA platform by itself. A card's handle is its index."""
    vars(nvml).update(
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlSystemGetDriverVersion=lambda: "580.0",
        nvmlDeviceGetCount=lambda: COUNT,
        nvmlDeviceGetHandleByIndex=range(COUNT).__getitem__,
        nvmlDeviceGetName=lambda card: NAME,
        nvmlDeviceGetUUID=lambda card: f"GPU-{card}",
        nvmlDeviceGetCudaComputeCapability=lambda card: CAPABILITY,
        nvmlDeviceGetMemoryInfo=lambda card: SimpleNamespace(total=MEMORY),
        nvmlDeviceGetP2PStatus=lambda *_: nvml.NVML_P2P_STATUS_NOT_SUPPORTED,
    )
