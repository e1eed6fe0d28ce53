# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The wheel's contents, and each way to install, in new environments."""

import base64
import csv
import email
import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import triton
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from examples.train import read_dialogues
from tests.models import EXAMPLE, ROOT
from tools.build import compose, upstream
from tools.check import server
from tools.submit.projects import PLUGIN

pytestmark = pytest.mark.release

UV = Path(sys.executable).with_name("uv")
VERSION = upstream.PIN["version"]
# The CUDA kernels take minutes. Only the first wheel has them, and no GPU is needed.
WITHOUT_CUDA = {"VLLM_GGUF_NVCC": "none"}


def run(*command, cwd=None, **settings):
    result = subprocess.run(
        command, cwd=cwd, env=os.environ | settings, capture_output=True, text=True
    )
    assert result.returncode == 0, (result.stdout + result.stderr)[-6000:]
    return result.stdout


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def clone(work):
    """The last commit, as a user would get it."""
    run("git", "clone", "--quiet", ROOT, work / "clone")
    return work / "clone"


def build(clone, kind, **settings):
    run("make", kind, f"UV={UV}", cwd=clone, **settings)
    (path,) = clone.glob("dist/*.whl" if kind == "wheel" else "dist/*.tar.gz")
    return path


@pytest.fixture(scope="module")
def sdist(clone):
    return build(clone, "sdist")


@pytest.fixture(scope="module")
def wheel(clone, work, sdist):
    """Built offline. Making the sdist has put the build's tools into uv's cache."""
    local = shutil.copy(upstream.wheel(), work / "release.whl")
    offline = {"UV_OFFLINE": "1", "PIP_NO_INDEX": "1", upstream.LOCAL_COPY: str(local)}
    return build(clone, "wheel", **offline)


def metadata_of(path):
    with zipfile.ZipFile(path) as archive:
        (name,) = (n for n in archive.namelist() if n.endswith(".dist-info/METADATA"))
        return email.message_from_bytes(archive.read(name))


def test_the_version_names_the_commit(clone, wheel):
    release, _, node = metadata_of(wheel)["Version"].partition("+gguf.g")
    assert release == VERSION and len(node) >= 7
    assert run("git", "rev-parse", "HEAD", cwd=clone).startswith(node)


def test_record_lists_every_file_with_its_hash(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (record,) = (n for n in archive.namelist() if n.endswith(".dist-info/RECORD"))
        expected = [[record, "", ""]]
        for name in set(archive.namelist()) - {record}:
            content = archive.read(name)
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest())
            expected += [[name, f"sha256={digest.decode()[:-1]}", str(len(content))]]
        rows = csv.reader(archive.read(record).decode().splitlines())
        assert sorted(rows) == sorted(expected)


def test_it_is_upstreams_wheel_with_our_changes(wheel):
    def contents(path):
        with zipfile.ZipFile(path) as archive:
            return {
                member.filename: (member.CRC, member.external_attr >> 16 & 0o100)
                for member in archive.infolist()
                if member.filename.startswith("vllm/") and not member.is_dir()
            }

    ours, stock = contents(wheel), contents(upstream.wheel())
    patched = {n for patch in compose.series() for n in compose.patched_files(patch)}
    patched &= stock.keys()
    differing = {name for name in stock if ours.get(name) != stock[name]}
    assert differing == patched | {"vllm/_version.py"}
    added = ours.keys() - stock.keys()
    libraries = {name for name in added if name.endswith(".so")}
    assert added - libraries == set(map(str, compose.our_files()))
    assert "vllm/kernels/common/_cpu_avx512_vnni.so" in libraries
    with zipfile.ZipFile(wheel) as archive:
        for name in patched:
            assert archive.read(name).decode().endswith(compose.CHANGE_NOTICE)


def test_it_holds_no_test_tool(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert all(name.startswith(("vllm/", "vllm-")) for name in names)
    assert not [name for name in names if "rehears" in name]


def test_it_holds_our_kernels_for_sm_120(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        library = archive.extract("vllm/kernels/gguf/_cuda.so", tmp_path)
    listing = run(triton.knobs.nvidia.cuobjdump.path, "--list-elf", library)
    assert "sm_120" in listing


def test_dependencies_and_licences(wheel):
    ours, stock = metadata_of(wheel), metadata_of(upstream.wheel())
    lines = (ROOT / "requirements/common.txt").read_text().splitlines()
    added = [line for line in lines if not line.startswith("#")]
    extra = (ROOT / "requirements/bench.txt").read_text().splitlines()[1:]
    added += [f'{line.split()[0]}; extra == "gguf-bench"' for line in extra]
    assert set(map(Requirement, ours.get_all("Requires-Dist"))) == set(
        map(Requirement, stock.get_all("Requires-Dist") + added)
    )
    assert ours.get_all("License-Expression") == stock.get_all("License-Expression")
    versions = [f"3.{minor}" for minor in range(10, 17)]
    supported = list(SpecifierSet(ours["Requires-Python"]).filter(versions))
    assert supported == ["3.12", "3.13", "3.14"]
    assert set(supported) <= set(
        SpecifierSet(stock["Requires-Python"]).filter(versions)
    )
    assert ours.get_all("Provides-Extra") == [
        *stock.get_all("Provides-Extra"),
        "gguf-bench",
    ]
    licences = zipfile.Path(wheel, f"vllm-{ours['Version']}.dist-info/licenses/")
    theirs = zipfile.Path(upstream.wheel(), f"vllm-{VERSION}.dist-info/licenses/")
    for file in theirs.iterdir():
        assert (licences / file.name).read_text().split() == file.read_text().split()
    assert (licences / "NOTICE").read_text() == (ROOT / "NOTICE").read_text()


def test_a_wrong_hash_stops_the_build(clone, work):
    wrong = shutil.copy(upstream.wheel(), work / "wrong.whl")
    with open(wrong, "ab") as file:
        file.write(b"\0")
    result = subprocess.run(
        [UV, "build", "--wheel", "--out-dir", work / "none", clone],
        env=os.environ | {upstream.LOCAL_COPY: str(wrong)},
        capture_output=True,
        text=True,
    )
    assert result.returncode and f"{wrong} has SHA-256" in result.stderr
    assert not list(work.glob("none/*.whl"))


class Environment:
    def __init__(self, folder, monkeypatch):
        self.python = folder / "bin/python"
        run(sys.executable, "-m", "venv", folder)
        monkeypatch.setattr(server, "VLLM", folder / "bin/vllm")

    def uv_install(self, *arguments):
        run(UV, "pip", "install", "--python", self.python, *arguments, **WITHOUT_CUDA)

    def answer(self, version):
        """Serves the example, checks its answer, and returns the log."""
        shutil.copy(EXAMPLE, "model.gguf")
        questions, expected = read_dialogues()[0]
        with server.serve("model.gguf", "--max-model-len", 256) as running:
            reply = running.post(
                "/v1/chat/completions",
                messages=[{"role": "user", "content": questions[0]}],
                temperature=0,
            )
            assert running.process.args[0] == str(self.python.with_name("vllm"))
            assert reply["choices"][0]["message"]["content"] == expected
            assert f'"{version}"' in running.get("/version")
            return running.log()


@pytest.fixture
def environment(work, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("PYTHONPATH", "TRITON_INTERPRET", "VIRTUAL_ENV"):
        monkeypatch.delenv(name, raising=False)
    # Each new environment has the same path, so that it finds the last one's bytecode.
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(work / "bytecode"))
    yield Environment(work / "environment", monkeypatch)
    shutil.rmtree(work / "environment")


@pytest.fixture(scope="module")
def version(sdist):
    return sdist.name.removeprefix("vllm-").removesuffix(".tar.gz")


def test_the_wheel_serves_also_beside_the_plugin(environment, wheel, version):
    environment.uv_install(wheel)
    assert "vllm-gguf-plugin" not in environment.answer(version)
    environment.uv_install(f"{PLUGIN.name}=={PLUGIN.version}")
    assert environment.answer(version).count("vllm-gguf-plugin is installed") == 1


def test_the_benchmarks_run_with_the_extra(environment, wheel, clone, tmp_path):
    """As on a node: a deployed wheel on the path, and a checkout with no install."""
    deployed = {"PATH": f"{environment.python.parent}{os.pathsep}{os.environ['PATH']}"}
    little = "--contexts 32 --concurrency 1 2 --tokens 8 --rounds 1 --needle 0"
    words = f"{little} --questions examples/dialogues.txt --output {tmp_path}/report"
    report = ["make", "node-report", f"MODEL={EXAMPLE}"]
    report += [f"ARGS={words} --steps kernels example plain mtp"]
    environment.uv_install(wheel)
    with pytest.raises(AssertionError, match="lacks matplotlib.*gguf-bench"):
        run(*report, cwd=clone, **deployed)
    environment.uv_install(f"{wheel}[gguf-bench]")
    run(*report, cwd=clone, **deployed)
    assert (tmp_path / "report/decode.png").exists() and not (clone / ".venv").exists()
    modules = [
        ".".join(path.relative_to(clone).with_suffix("").parts)
        for path in clone.glob("benchmarks/**/*.py")
    ]
    run(environment.python, "-c", f"import {', '.join(modules)}", cwd=clone)
    for name, *options in (
        ("throughput", "--rounds", "1", "--long", "0"),
        ("serving_sweep", "--mtp", "0", "--concurrency", "2", "--input", "32"),
    ):
        command = environment.python, "-m", f"benchmarks.serving.{name}", EXAMPLE
        run(*command, *options, "--output", tmp_path, cwd=clone)
    assert (tmp_path / "throughput.png").exists() and (
        tmp_path / "serving.json"
    ).exists()


def test_uv_installs_the_git_url(environment, clone, version):
    environment.uv_install(f"git+{clone.as_uri()}")
    environment.answer(version)


def test_pip_installs_the_git_url(environment, clone, work, version):
    # pip would copy 9 GB of dependencies, where uv links them.
    lines = upstream.metadata().requirements
    (work / "dependencies.txt").write_text("\n".join(lines))
    ours = ROOT / "requirements/common.txt"
    environment.uv_install("-r", work / "dependencies.txt", "-r", ours)
    pip = (environment.python, "-m", "pip", "install", "--no-deps", "--no-compile")
    run(*pip, f"git+{clone.as_uri()}", **WITHOUT_CUDA)
    environment.answer(version)


def test_a_wheel_built_from_the_sdist_serves(environment, clone, sdist, work, version):
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    sources = run("git", "ls-files", "csrc", "patches", "vllm", cwd=clone).split()
    assert packed >= set(sources)
    run(UV, "build", "--wheel", "--out-dir", work / "rebuilt", sdist, **WITHOUT_CUDA)
    environment.uv_install(*work.glob("rebuilt/*.whl"))
    environment.answer(version)
