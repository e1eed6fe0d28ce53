# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Writes samples of what a release exposes and stores, by running that release's code.

In an installed checkout of the release:

    PYTHONPATH=. .venv/bin/python /path/to/this/samples.py FOLDER

It uses only released names, so the tests can repeat its steps on the present code.
"""

import argparse
import ast
import base64
import contextlib
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from huggingface_hub import constants

from tests.hub import REPOSITORY, running_hub
from tests.kernels.launches import recorded
from tests.models import FIXTURES, path_of, write
from tools import compile_kernels
from vllm.config import ModelConfig
from vllm.entrypoints.cli.gguf import run_early
from vllm.kernels.gguf import ops
from vllm.kernels.portable import kernel_set, tuning
from vllm.transformers_utils.gguf import GGUFError
from vllm.transformers_utils.gguf.files import open_model

RELEASE = Path(__file__).with_name("c1086c6")
FIXTURES_MARK = "$FIXTURES"
"""Stands for that folder's path in a stored load plan."""
META = torch.device("meta")
WHOLE, PARTIAL = f"{REPOSITORY}:Q8_0", f"{REPOSITORY}:Q4_0"


def sample(name):
    return json.loads((RELEASE / name).read_text())


def _write_rows(path, content):
    rows = (f" {json.dumps(k)}: {json.dumps(v)}" for k, v in content.items())
    path.write_text("{\n" + ",\n".join(rows) + "\n}\n")


def _assigned_names(body):
    for node in body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            if "TypeVar(" in ast.unparse(node) or "init_logger(" in ast.unparse(node):
                continue
            for target in getattr(node, "targets", None) or [node.target]:
                names = getattr(target, "elts", [target])
                yield from (name.id for name in names if isinstance(name, ast.Name))


def _attributes(source):
    """A module's public constants, and its classes' public methods and fields."""
    body = ast.parse(source).body
    names = list(_assigned_names(body))
    for node in body:
        if isinstance(node, ast.ClassDef):
            methods = [n.name for n in node.body if isinstance(n, ast.FunctionDef)]
            members = [*_assigned_names(node.body), *methods]
            names += [f"{node.name}.{member}" for member in members]
    return sorted({name for name in names if "._" not in f".{name}"})


def record_attributes(folder):
    modules = {}
    for top in ("benchmarks", "tools", "vllm"):
        for path in sorted(Path(top).rglob("*.py")):
            name = ".".join(path.with_suffix("").parts).removesuffix(".__init__")
            if attributes := _attributes(path.read_text()):
                modules[name] = attributes
    _write_rows(folder / "attributes.json", modules)


class _Parsing(Exception):
    """Stops a command when it starts to parse. Its argument is the parser."""


def _arguments(parser):
    """Each flag and positional argument, with its count of values and its choices."""
    found, position = {}, 0
    for action in parser._actions:
        if isinstance(action.choices, dict) and action.nargs == argparse.PARSER:
            for command, inner in action.choices.items():
                found |= {f"{command} {k}": v for k, v in _arguments(inner).items()}
            continue
        position += not action.option_strings
        for name in action.option_strings or [f"#{position}"]:
            choices = action.choices and list(action.choices)
            found[name] = [action.nargs, action.required, choices]
    return {name: found[name] for name in found if name not in ("-h", "--help")}


def arguments_of(command):
    """What `vllm gguf` or `python -m COMMAND` accepts. The command does no work."""

    def stop(parser, *unused):
        raise _Parsing(parser)

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop),
        mock.patch.dict(os.environ),
    ):
        try:
            if command == "vllm gguf":
                run_early(["gguf"])
            else:
                runpy.run_module(command, run_name="__main__")
        except _Parsing as stopped:
            return _arguments(*stopped.args)
    raise AssertionError(f"{command} parsed no arguments")


def record_commands(folder):
    commands = ["vllm gguf"]
    for top in ("benchmarks", "examples", "tools"):
        for path in sorted(Path(top).rglob("*.py")):
            if re.search(r"ArgumentParser.*__main__", path.read_text(), re.S):
                name = ".".join(path.with_suffix("").parts)
                commands.append(name.removesuffix(".__main__"))
    _write_rows(folder / "commands.json", {c: arguments_of(c) for c in commands})


def launch_tunable_kernels():
    """Launches, without running, kernels of each kind that has a tile setting."""
    weight, empty = compile_kernels.weight, compile_kernels.empty
    fused = [weight("Q8_0", rows, 6144) for rows in (2048, 576)]
    for with_cuda in (True, False):
        with (
            recorded(with_cuda),
            mock.patch.dict(os.environ, {kernel_set.SETTING: "auto"}),
        ):
            for tokens in (1, 64, 8192):
                ops.matmul(empty(tokens, 6144), fused)
                compile_kernels.launch_moe("Q4_K", "Q5_K", tokens, torch.bfloat16)
                compile_kernels.launch_sparse(tokens, torch.bfloat16)


def record_tiles(folder):
    """No setting is a default, so a test can tell whether it was applied."""
    settings = {}
    while True:  # one choice can raise further ones
        with tuning.trying(settings) as asked:
            launch_tunable_kernels()
        if settings.keys() == asked.keys():
            break
        settings = {case: options[-1] for case, options in asked.items()}
    shutil.copy(tuning.save(META, settings), folder / "tiles.json")


def record_model_folder(folder):
    cached = Path(ModelConfig(str(path_of("glm5"))).model)
    (folder / "glm5").mkdir(exist_ok=True)
    for path in cached.iterdir():
        text = path.read_text("utf-8").replace(str(FIXTURES), FIXTURES_MARK)
        (folder / "glm5" / path.name).write_text(text, "utf-8")


@contextlib.contextmanager
def hub_of_small_files(home):
    """A hub with two models, which downloads into `home / "hub"`."""
    files = {}
    for size, name in enumerate(("Model-Q8_0.gguf", "Model-Q4_0.gguf"), 100):
        keys, tensors = {"general.architecture": "llama"}, {"t": np.arange(size)}
        files[name] = write(home / name, keys, tensors).read_bytes()
    with running_hub(main=files) as hub:
        url = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        with mock.patch.multiple(
            constants,
            ENDPOINT=hub.url,
            HUGGINGFACE_CO_URL_TEMPLATE=url,
            HF_HUB_CACHE=str(home / "hub"),
            HF_HUB_OFFLINE=False,
            HF_HUB_DISABLE_TELEMETRY=True,
            HF_HUB_DISABLE_IMPLICIT_TOKEN=True,
            DOWNLOAD_CHUNK_SIZE=64,
        ):
            yield hub


def record_downloads(folder, home):
    """One whole download and one that broke off, as a listing of the hub's cache."""
    with hub_of_small_files(home) as hub:
        open_model(WHOLE)
        hub.faults = ["drop", "refuse"]
        with contextlib.suppress(GGUFError):
            open_model(PARTIAL)
    listing = {"links": {}, "files": {}}
    for path in sorted((home / "hub").rglob("*")):
        name = str(path.relative_to(home / "hub"))
        if path.is_symlink():
            listing["links"][name] = os.readlink(path)
        elif path.is_file():
            listing["files"][name] = base64.b64encode(path.read_bytes()).decode()
    (folder / "hub_cache.json").write_text(json.dumps(listing, indent=1))


def record_throughput(folder, home):
    options = ["--rounds", "1", "--long", "600", "--output", home]
    command = [sys.executable, "benchmarks/throughput.py", "tests/fixtures/glm5"]
    subprocess.run([*command, *options], check=True)
    text = (home / "throughput.json").read_text()
    text = text.replace(str(FIXTURES), FIXTURES_MARK).replace(str(home), "results")
    (folder / "throughput.json").write_text(text)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as home:
        os.environ["VLLM_CACHE_ROOT"] = home
        record_attributes(folder)
        record_commands(folder)
        record_tiles(folder)
        record_model_folder(folder)
        record_downloads(folder, Path(home))
        record_throughput(folder, Path(home))
