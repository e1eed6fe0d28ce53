# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The fixtures, and changed copies of them."""

import functools
import json
import shutil
from pathlib import Path

import gguf
import numpy as np

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests/fixtures"
NAMES = sorted(path.name for path in FIXTURES.iterdir() if path.is_dir())
EXAMPLE = ROOT / "examples/tiny-glm5.gguf"
# Forking saves each process its imports. It is safe with one OpenMP thread.
FORKED = {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "OMP_NUM_THREADS": "1"}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}


_reader = functools.cache(gguf.GGUFReader)


def shards(name):
    return sorted((FIXTURES / name).glob("*.gguf"))


def path_of(name):
    return shards(name)[0]


def copy_shards(name, folder):
    return [Path(shutil.copy(shard, folder)) for shard in shards(name)]


def original_config(name):
    return json.loads((FIXTURES / name / "hf/config.json").read_text())


def config_folder(folder, name, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(original_config(name) | changes))
    return folder


def raw_tensors(name):
    """Each tensor's data and type, as the gguf package reads them."""
    readers = map(_reader, shards(name))
    return {t.name: (t.data, t.tensor_type) for r in readers for t in r.tensors}


def values_of(name):
    return {
        key: np.array(gguf.dequantize(*tensor))
        for key, tensor in raw_tensors(name).items()
    }


def write(target, metadata, tensors, alignment=None):
    """A value may be a pair with its GGUF type. None omits a key or a tensor."""
    metadata = dict(metadata)
    writer = gguf.GGUFWriter(target, metadata.pop("general.architecture", None))
    if writer.arch is None:  # a later shard
        writer.kv_data[0].clear()
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in metadata.items():
        if isinstance(value, tuple):
            writer.add_key_value(key, *value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, tensor in tensors.items():
        if isinstance(tensor, tuple) and len(tensor) == 3:  # bytes, type and shape
            data, kind, shape = tensor
            writer.add_tensor(key, data.view(np.int8), shape, raw_dtype=kind)
        elif isinstance(tensor, tuple):
            writer.add_tensor(key, np.ascontiguousarray(tensor[0]), raw_dtype=tensor[1])
        elif tensor is not None:
            writer.add_tensor(key, tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def metadata_of(name):
    fields = _reader(path_of(name)).fields
    own = ("GGUF.", "split.")
    return {k: field.contents() for k, field in fields.items() if not k.startswith(own)}


def rewrite(name, target, metadata=None, tensors=None, alignment=None):
    """Writes a fixture as one file, with changes. None removes a key or a tensor."""
    metadata = metadata_of(name) | (metadata or {})
    return write(target, metadata, raw_tensors(name) | (tensors or {}), alignment)


def write_shards(folder, stem, metadata, groups):
    """One shard for each group of tensors."""
    paths, count = [], len(groups)
    totals = {"split.count": count, "split.tensors.count": sum(map(len, groups))}
    for number, tensors in enumerate(groups):
        path = folder / f"{stem}-{number + 1:05}-of-{count:05}.gguf"
        keys = totals | {"split.no": number} | ({} if number else metadata)
        paths.append(write(path, keys, tensors))
    return paths


def import_model_classes():
    """Otherwise vLLM starts a new interpreter to look at each one."""
    from vllm import ModelRegistry
    from vllm.transformers_utils.gguf.configs.architectures import ARCHITECTURES

    for table in ARCHITECTURES.values():
        for variant in filter(None, (table, table.with_experts)):
            if "kv_lora_rank" not in variant.fields:
                name = variant.model_class
                model_class = ModelRegistry.models[name].load_model_cls()
                ModelRegistry.register_model(name, model_class)
