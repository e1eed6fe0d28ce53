# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
import functools
from types import SimpleNamespace

import pytest

from tests.lora import adapters, bases
from tests.models import import_model_classes
from vllm.engine.arg_utils import EngineArgs


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """By a base's name: its model, its file, and an adapter for all its layers."""
    import_model_classes()

    @functools.cache
    def made(name):
        folder, model = tmp_path_factory.mktemp(name), bases.build(name)
        path = bases.convert(name, folder / "base.gguf", model)
        wrapped = adapters.attach(model)
        saved = adapters.save(wrapped, folder / "adapter")
        return SimpleNamespace(model=model, path=path, wrapped=wrapped, saved=saved)

    return made


@pytest.fixture(scope="session")
def engine_config(made):
    def engine_config(name, **options):
        options = {"enable_lora": True, "dtype": "float32"} | options
        return EngineArgs(str(made(name).path), **options).create_engine_config()

    return engine_config
