# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps every released name importable after it has moved.

A former module is a view of the modules that hold its names now. `python -m` runs the
first of them. This file imports only the standard library, since `tools` and
`benchmarks` load it where vLLM is not installed.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

_GGUF = "vllm.transformers_utils.gguf"

# From a former module to those in which its names are looked up, in order.
MODULES = {
    "benchmarks.beside_llama_cpp": ["benchmarks.serving.beside_llama_cpp"],
    "benchmarks.comparison": ["benchmarks.serving.comparison"],
    "benchmarks.comparison.machine": ["benchmarks.serving.comparison.machine"],
    "benchmarks.comparison.ours": ["benchmarks.serving.comparison.ours"],
    "benchmarks.comparison.peer": ["benchmarks.serving.comparison.peer"],
    "benchmarks.comparison.results": ["benchmarks.serving.comparison.results"],
    "benchmarks.comparison.workloads": ["benchmarks.serving.comparison.workloads"],
    "benchmarks.launch_time": ["benchmarks.serving.launch_time"],
    "benchmarks.load_speed": ["benchmarks.serving.load_speed"],
    "benchmarks.long_context": ["benchmarks.serving.long_context"],
    "benchmarks.packed_kernels": ["benchmarks.kernels.packed_kernels"],
    "benchmarks.real_weights": ["benchmarks.quality.real_weights"],
    "benchmarks.serving_sweep": ["benchmarks.serving.serving_sweep"],
    "benchmarks.step_profile": ["benchmarks.serving.step_profile"],
    "benchmarks.throughput": ["benchmarks.serving.throughput"],
    "tools.compile_kernels": [
        "tools.check.compile_kernels",
        "vllm.retired.kernel_sizes",
    ],
    "tools.compose": ["tools.build.compose"],
    "tools.cuda_toolkit": ["tools.build.cuda_toolkit"],
    "tools.download": ["tools.build.download"],
    "tools.fuzz_header": ["tools.check.fuzz_header"],
    "tools.git": ["tools.build.git"],
    "tools.gpu_check": ["tools.check.gpu_check"],
    "tools.make_glm5": ["tools.check.make_glm5"],
    "tools.manifest": ["tools.submit.manifest"],
    "tools.parity": ["tools.check.parity"],
    "tools.patches": ["tools.build.patches"],
    "tools.pin": ["tools.build.pin"],
    "tools.projects": ["tools.submit.projects"],
    "tools.prs": ["tools.submit.prs"],
    "tools.server": ["tools.check.server"],
    "tools.tree": ["tools.submit.tree"],
    "tools.upstream": ["tools.build.upstream"],
    "tools.workbench": ["tools.submit.workbench"],
    "vllm.kernels.portable.kernel_set": ["vllm.kernels.common.kernel_set"],
    "vllm.kernels.portable.native": ["vllm.kernels.common.native"],
    "vllm.kernels.portable.numerics": ["vllm.kernels.common.numerics"],
    "vllm.kernels.portable.recording": ["vllm.v1.worker.cpu.recording"],
    "vllm.kernels.portable.self_check": ["vllm.kernels.common.self_check"],
    "vllm.kernels.portable.small_ops": ["vllm.kernels.layer.cpu"],
    "vllm.kernels.portable.tuning": ["vllm.kernels.common.tuning"],
    "vllm.kernels.portable.variants": ["vllm.kernels.common.variants"],
    "vllm.model_executor.layers.portable_indexer": [
        "vllm.model_executor.models.generic_indexer",
        "vllm.retired.indexer_op",
    ],
    "vllm.model_executor.models.portable_dsa": [
        "vllm.model_executor.models.generic_dsa"
    ],
    "vllm.model_executor.models.top_k_relay": ["vllm.retired.top_k_relay"],
    "vllm.platforms.portable_cpu": ["vllm.platforms.cpu_only"],
    f"{_GGUF}.architectures": [
        f"{_GGUF}.configs.architectures",
        f"{_GGUF}.configs.rules",
    ],
    f"{_GGUF}.config": [f"{_GGUF}.configs.config"],
    f"{_GGUF}.files": [f"{_GGUF}.format.model", f"{_GGUF}.sources.opening"],
    f"{_GGUF}.footprint": [
        f"{_GGUF}.planning.footprint",
        f"{_GGUF}.planning.working_memory",
    ],
    f"{_GGUF}.header": [f"{_GGUF}.format.header"],
    f"{_GGUF}.hf_config": [f"{_GGUF}.configs.hf_config"],
    f"{_GGUF}.hub": [f"{_GGUF}.sources.hub"],
    f"{_GGUF}.plan": [f"{_GGUF}.planning.plan"],
    f"{_GGUF}.pre_tokenizers": [f"{_GGUF}.tokenizers.pre_tokenizers"],
    f"{_GGUF}.preflight": ["vllm.config.gguf_preflight"],
    f"{_GGUF}.preview": [f"{_GGUF}.sources.preview"],
    f"{_GGUF}.references": [f"{_GGUF}.sources.references"],
    f"{_GGUF}.rope": [f"{_GGUF}.configs.rope"],
    f"{_GGUF}.rules": [f"{_GGUF}.configs.rules"],
    f"{_GGUF}.scales": [f"{_GGUF}.format.scales"],
    f"{_GGUF}.sentence_piece": [f"{_GGUF}.tokenizers.sentence_piece"],
    f"{_GGUF}.sharding": [f"{_GGUF}.planning.sharding"],
    f"{_GGUF}.shards": [f"{_GGUF}.format.shards"],
    f"{_GGUF}.tokenizer": [f"{_GGUF}.tokenizers.tokenizer"],
    "vllm.utils.gpu_survey": ["vllm.platforms.gpu_survey"],
    "vllm.v1.attention.backends.mla.portable_mla": [
        "vllm.v1.attention.backends.mla.generic_mla"
    ],
    "vllm.v1.attention.backends.portable_attn": [
        "vllm.v1.attention.backends.cpu.cpu_only_attn"
    ],
    "vllm.v1.worker.cpu.portable_ops": ["vllm.v1.worker.cpu.runner_ops"],
    "vllm.v1.worker.portable_cpu_worker": ["vllm.v1.worker.cpu.cpu_only_worker"],
}

# From a former name in one of those modules to its present one.
NAMES = {
    "PortableAttentionBackend": "CpuOnlyAttentionBackend",
    "PortableAttentionBuilder": "CpuOnlyAttentionBuilder",
    "PortableAttentionImpl": "CpuOnlyAttentionImpl",
    "PortableAttentionMetadata": "CpuOnlyAttentionMetadata",
    "PortableCPUWorker": "CpuOnlyWorker",
    "PortableCpuPlatform": "CpuOnlyPlatform",
    "PortableIndexer": "GenericIndexer",
    "PortableIndexerBackend": "GenericIndexerBackend",
    "PortableIndexerCache": "GenericIndexerCache",
    "PortableMLABackend": "GenericMLABackend",
    "PortableMLAImpl": "GenericMLAImpl",
    "uses_portable_indexer": "uses_generic_indexer",
}


def _homes(former: str) -> list[ModuleType]:
    return [importlib.import_module(name) for name in MODULES[former]]


def _find(former: str, name: str) -> tuple[ModuleType, str] | None:
    """The module that holds one of a former module's names, and its name there."""
    if name.startswith("__") or f"{former}.{name}" in MODULES:
        return None
    name = NAMES.get(name, name)
    return next(((home, name) for home in _homes(former) if hasattr(home, name)), None)


class _FormerModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [name for name in dir(self) if not name.startswith("_")]
        if place := _find(self.__name__, name):
            return getattr(*place)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if place := _find(self.__name__, name):
            setattr(*place, value)
        else:
            super().__setattr__(name, value)

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """`mock.patch` and pytest look here for the value that they will put back."""
        return {name: getattr(self, name) for name in dir(self) if hasattr(self, name)}

    def __dir__(self) -> list[str]:
        names = {name for home in _homes(self.__name__) for name in dir(home)}
        return sorted(names | {old for old, new in NAMES.items() if new in names})


class _Importer:
    """A finder and loader for `sys.meta_path`."""

    def find_spec(self, name: str, *unused: Any) -> ModuleSpec | None:
        if name not in MODULES:
            return None
        is_package = any(other.startswith(f"{name}.") for other in MODULES)
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _FormerModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        _homes(module.__name__)

    def get_code(self, name: str) -> CodeType:
        """What `python -m` runs."""
        run = f"run_module({MODULES[name][0]!r}, run_name='__main__', alter_sys=True)"
        return compile(f"import runpy; runpy.{run}", name, "exec")


# First, or a folder that an upgrade left behind would pass for a package.
sys.meta_path.insert(0, _Importer())
