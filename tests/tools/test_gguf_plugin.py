# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
import importlib.metadata
import os
from importlib.metadata import EntryPoint
from unittest import mock

from vllm import plugins
from vllm.plugins import DEFAULT_PLUGINS_GROUP, gguf_plugin, load_plugins_by_group


def test_the_plugin_is_left_out_and_the_log_says_so_once():
    installed = [
        EntryPoint(name, target, DEFAULT_PLUGINS_GROUP)
        for name, target in [("gguf", "vllm_gguf_plugin:register"), ("b", "os:getpid")]
    ]
    with (
        mock.patch("importlib.metadata.entry_points", return_value=installed),
        mock.patch.dict(os.environ),
        mock.patch.object(gguf_plugin, "logger") as logger,
    ):
        for _ in range(2):
            assert load_plugins_by_group(DEFAULT_PLUGINS_GROUP) == {"b": os.getpid}
    logger.warning.assert_called_once()


def test_plugin_loader_with_the_gguf_plugin_installed_loads_only_others(monkeypatch):
    group = plugins.DEFAULT_PLUGINS_GROUP
    installed = [
        importlib.metadata.EntryPoint("gguf", "vllm_gguf_plugin:register", group),
        importlib.metadata.EntryPoint("other", "os:getpid", group),
    ]
    monkeypatch.setenv("_VLLM_GGUF_PLUGIN_ANNOUNCED", "1")
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: installed)
    monkeypatch.setattr(importlib.metadata.EntryPoint, "load", lambda self: self.value)
    assert plugins.load_plugins_by_group(group) == {"other": "os:getpid"}
