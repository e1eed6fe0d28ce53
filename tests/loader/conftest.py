# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
import logging
from unittest import mock

import pytest
from huggingface_hub import constants

from benchmarks.serving.load_speed import single_rank
from tests.hub import running_hub
from tests.loader.hub_files import FILES, SINGLE
from tests.models import EXAMPLE
from tools.check import make_glm5
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model


def whole_header(tmp_path_factory, preset):
    """The weights are a hole in the file."""
    path = tmp_path_factory.mktemp("full") / "glm5.gguf"
    make_glm5.write(path, make_glm5.PRESETS[preset])
    yield path
    path.unlink()


@pytest.fixture(scope="session")
def full_glm5(tmp_path_factory):
    yield from whole_header(tmp_path_factory, "full")


@pytest.fixture(scope="session")
def full_glm52(tmp_path_factory):
    yield from whole_header(tmp_path_factory, "full-5.2")


@pytest.fixture
def configure():
    def configure(model, **options):
        options = {"max_model_len": 256} | options
        return EngineArgs(model=str(model), **options).create_engine_config()

    return configure


@pytest.fixture
def load(configure):
    """Loads a model in this process, as a worker would."""

    def load(model, **options):
        config = configure(model, **options)
        with single_rank(config):
            return get_model(vllm_config=config)

    return load


@pytest.fixture
def waits():
    """huggingface_hub's pauses between its tries, which take no time here."""
    with mock.patch("huggingface_hub.utils._http.time") as time:
        yield time.sleep


@pytest.fixture
def hub(monkeypatch, tmp_path, waits):
    with running_hub(main=dict(FILES), old={SINGLE: EXAMPLE.read_bytes()}) as hub:
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url
            + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "DOWNLOAD_CHUNK_SIZE": 1 << 16,
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield hub


@pytest.fixture
def log(caplog):
    """vLLM's logger does not propagate to the root, where caplog listens."""
    logger = logging.getLogger("vllm")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
