# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A program written against the release still finds every name that it imports."""

import functools
import importlib
import inspect
from unittest import mock

import pytest

from tests.compatibility import released
from tests.compatibility.samples import sample
from tests.models import ROOT
from vllm import moved_names
from vllm.platforms import gpu_survey


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


def test_functions_classes_and_make_targets():
    assert released.broken(sample("names.json")) == []


@pytest.mark.parametrize(
    "module, names",
    [
        ("tools.gone", {}),
        ("tools.server", {"gone": None}),
        ("tools.server", {"free_port": ["dropped"]}),
        ("tools.git", {"commit": ["tree"]}),  # its message has no default
        ("tools.git", {"commit": ["message", "tree"]}),
    ],
)
def test_the_check_finds_a_broken_name(module, names):
    release = {"make": ["test", "gone"], "modules": {module: names}}
    target, name = released.broken(release)
    assert target == "make gone" and name.startswith(module)


def has(module, name):
    *classes, member = name.split(".")
    owner = functools.reduce(getattr, classes, module)
    # A field without a default is only an annotation of its class.
    fields = map(inspect.get_annotations, getattr(owner, "__mro__", ()))
    return hasattr(owner, member) or any(member in names for names in fields)


def test_constants_methods_and_fields():
    gone = [
        f"{module}.{name}"
        for module, names in sample("attributes.json").items()
        for name in names
        if not has(importlib.import_module(module), name)
    ]
    assert not gone, "\n".join(gone)


def test_each_moved_module_shows_the_objects_of_its_new_homes():
    for former, homes in moved_names.MODULES.items():
        view, expected = importlib.import_module(former), {}
        for home in reversed(homes):
            expected |= vars(importlib.import_module(home))
        for name, value in expected.items():
            if (
                not name.startswith("__")
                and f"{former}.{name}" not in moved_names.MODULES
            ):
                assert getattr(view, name) is value, f"{former}.{name}"


@pytest.mark.parametrize("former, present", moved_names.NAMES.items())
def test_each_renamed_object_has_both_names(former, present):
    views = map(importlib.import_module, moved_names.MODULES)
    holders = [view for view in views if hasattr(view, present)]
    assert holders
    assert all(getattr(view, former) is getattr(view, present) for view in holders)


def test_a_patch_through_a_former_module_reaches_the_code_and_is_undone():
    target, before = "vllm.utils.gpu_survey.MIN_DRIVER", gpu_survey.MIN_DRIVER
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(target, "by pytest")
        assert gpu_survey.MIN_DRIVER == "by pytest"
    with mock.patch(target, "by mock"):
        assert gpu_survey.MIN_DRIVER == "by mock"
    assert gpu_survey.MIN_DRIVER is before
