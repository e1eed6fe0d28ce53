# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A file chooses no path and runs no code, and its cached config is never stale."""

import errno
import json
import multiprocessing
import os
import signal
import traceback
from pathlib import Path

import numpy as np
import pytest

from tests.loader.ranks import rank_model
from tests.models import path_of, raw_tensors, rewrite
from vllm.entrypoints.cli.gguf import run_early
from vllm.exceptions import VLLMValidationError
from vllm.model_executor.model_loader import get_model_loader
from vllm.renderers.hf import safe_apply_chat_template
from vllm.tokenizers import get_tokenizer
from vllm.transformers_utils.gguf import GGUFError, cache
from vllm.transformers_utils.gguf.resolve import resolve, resolve_tokenizer

TEXTS = {"config.json": "{}" * 100_000, "templates/other.jinja": "模型" * 100_000}
FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    return tmp_path / "cache"


def contents(folder):
    files = filter(Path.is_file, folder.rglob("*"))
    return {str(path.relative_to(folder)): path.read_text("utf-8") for path in files}


def test_metadata_names_no_path_and_no_class(tmp_path, root, monkeypatch):
    (inner := tmp_path / "a/b").mkdir(parents=True)
    monkeypatch.chdir(inner)
    keys = {
        "general.name": "../../name",
        "tokenizer.chat_templates": ["../../template"],
        "tokenizer.chat_template.../../template": "text",
        "tokenizer.chat_template.tool_use": "tools",
        "tokenizer.huggingface.json": '{"auto_map": {"AutoTokenizer": "a.B"}}',
        "glm-dsa.auto_map": "a.B",
    }
    monkeypatch.setenv("VLLM_GGUF_IGNORE_KEYS", "glm-dsa.auto_map")
    path = str(rewrite("glm52", inner / "m.gguf", keys))
    assert resolve(path).config == resolve(str(path_of("glm52"))).config
    folder, usual = (Path(resolve_tokenizer(p)) for p in (path, path_of("glm52")))
    tools = {"additional_chat_templates/tool_use.jinja": "tools"}
    assert contents(folder) == contents(usual) | tools
    written = [p for p in tmp_path.rglob("*") if p.is_file() and root not in p.parents]
    assert written == [Path(path)]


@pytest.mark.parametrize(
    "template, cause",
    [
        ("{{ cycler.__init__.__globals__.os.getpid() }}", "'__init__' .* is unsafe"),
        ("{{ raise_exception('\x1b[2J') }}", r"\\x1b\[2J"),
    ],
)
def test_the_chat_template_stays_in_the_sandbox(
    configure, log, tmp_path, template, cause
):
    path = rewrite("glm52", tmp_path / "m.gguf", {"tokenizer.chat_template": template})
    config, chat = configure(path).model_config, [{"role": "user", "content": ""}]
    with pytest.raises(VLLMValidationError, match=cause) as caught:
        safe_apply_chat_template(
            config, get_tokenizer(config.tokenizer), chat, tools=[{}]
        )
    assert "\x1b" not in "".join(
        traceback.format_exception(caught.value) + log.messages
    )


def test_control_characters_are_escaped(load, log, tmp_path, capsys):
    odd = "\x1b]0;title\x07\x9b2J\u202e"
    drafts = {n: None for n in raw_tensors("glm5") if n.startswith("blk.3.")}
    tensors = drafts | {f"blk.3.{odd}": np.ones(4)}
    path = str(rewrite("glm5", tmp_path / "m.gguf", {"general.name": odd}, tensors))
    for command in ("inspect", "check", "inspect --json"):
        run_early(["gguf", *command.split(), path])
    load(path)
    shown = capsys.readouterr().out + "".join(log.messages)
    assert shown.replace("\n", "").isprintable()
    assert shown.count("]0;title") >= 4


def _store_at(barrier):
    barrier.wait()
    assert contents(cache.store(TEXTS)) == TEXTS


def test_launches_at_once_share_one_folder(root):
    barrier = FORK.Barrier(4)
    launches = [FORK.Process(target=_store_at, args=(barrier,)) for _ in range(4)]
    for launch in launches:
        launch.start()
    for launch in launches:
        launch.join()
    assert [launch.exitcode for launch in launches] == [0] * 4
    assert list((root / "gguf").iterdir()) == [cache.store(TEXTS)]


def _die_in_the_second_file():
    write = Path.write_bytes

    def write_half(path, data):
        if data.startswith(b"{"):
            return write(path, data)
        write(path, data[: len(data) // 2])
        os.kill(os.getpid(), signal.SIGKILL)

    Path.write_bytes = write_half
    cache.store(TEXTS)


def test_a_kill_while_it_is_written(root):
    (launch := FORK.Process(target=_die_in_the_second_file)).start()
    launch.join()
    assert launch.exitcode == -signal.SIGKILL
    (folder,) = (root / "gguf").glob("[!.]*")
    assert contents(folder) == {"config.json": TEXTS["config.json"]}
    assert cache.store(TEXTS) == folder and contents(folder) == TEXTS


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_a_folder_that_is_read_only_or_full(root, monkeypatch, log, code):
    write, failing = Path.write_bytes, [root]

    def write_or_fail(path, data):
        if path.is_relative_to(failing[-1]):
            raise OSError(code, os.strerror(code))
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", write_or_fail)
    folder = cache.store(TEXTS)
    assert root not in folder.parents and contents(folder) == TEXTS
    assert os.strerror(code) in log.text
    failing.append("/")
    with pytest.raises(GGUFError, match="cannot be written.*Set VLLM_CACHE_ROOT"):
        cache.store(TEXTS)


def test_a_model_replaced_in_place(configure, tmp_path):
    path = rewrite("glm52", tmp_path / "m.gguf")
    before, status = configure(path), path.stat()
    rewrite("glm52", path, {"glm-dsa.attention.indexer.top_k": 16})
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    folder = Path(configure(path).model_config.model)
    assert json.loads((folder / "config.json").read_text())["index_topk"] == 16
    # An engine that was starting meanwhile has the old file's plan.
    with (
        rank_model(before, 0, "cpu") as model,
        pytest.raises(GGUFError, match="not see the file that was checked"),
    ):
        get_model_loader(before.load_config).load_weights(model, before.model_config)
