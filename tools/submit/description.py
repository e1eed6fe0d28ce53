# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The texts of a pull request: its project's template filled in, and its RFC."""

import importlib.metadata
import platform
import re
import shlex

from tools.build.upstream import BuildError
from tools.submit.manifest import PullRequest
from tools.submit.pre_commit import Hooks
from tools.submit.projects import PROJECTS, VLLM
from tools.submit.workbench import TestRun

DISCLOSURE = "AI wrote this change, its tests and its description."
TEMPLATE = ".github/PULL_REQUEST_TEMPLATE.md"
_HEADINGS = ("Motivation", "Modifications", "Result", "Details")
# For a project that has no template.
_PLAIN = "".join(f"### {heading}\n\n" for heading in _HEADINGS)
# The checklist's items that `make prs` can vouch for, by a word of each. The review is
# the submitter's, and the design of a request with an RFC is for the maintainers.
_ALWAYS_TICKED = ("AI assistance", "Testing and Validation", "Pull Request Contents")
_TICKED_WITHOUT_RFC = ("Design Fit", "Code Quality")

_RESULT = """\
{plan}

```sh
{commands}
```

Run on {target}. The machine had {machine}.

| The tests ran | pytest's summary |
| --- | --- |
| Before the change | {before.summary} |
| After it | {after.summary} |"""

_RFC = """\
# [RFC]: {title}

To be filed as an issue of `vllm-project/{project}`, before the pull request
"{request}".

### Motivation.

{motivation}

### Proposed Change.

{proposal}

### Feedback Period.

Two weeks.

### Any Other Things.

{questions}

AI wrote this text, and the code that it describes.
"""


def _gpu() -> str | None:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def settings(request: PullRequest) -> dict[str, str]:
    """The environment of its tests on this machine."""
    return {} if _gpu() else request.environment


def _result(request: PullRequest, before: TestRun, after: TestRun) -> str:
    project = PROJECTS[request.project]
    words = [f"{key}={shlex.quote(v)}" for key, v in settings(request).items()]
    command = " ".join([*words, "python -m pytest", *request.tests])
    target = f"a clean copy of {project.name} {project.version}"
    if request.depends:
        target += " with only the dependencies below"
    if project is not VLLM:
        target += f" beside stock vllm {VLLM.version}"
    versions = [f"Python {platform.python_version()}"]
    versions += [f"{n} {importlib.metadata.version(n)}" for n in ("torch", "triton")]
    return _RESULT.format(
        plan=request.test_plan.strip(),
        commands="\n".join([*request.build, command]),
        target=target,
        machine=f"{', '.join(versions)} and {_gpu() or 'no GPU'}",
        before=before,
        after=after,
    )


def _fill(template: str, sections: dict[str, str], ticked: tuple[str, ...]) -> str:
    """Puts each section in place of the comment under its heading."""
    text = template
    for heading, body in sections.items():
        place = re.search(rf"^### {heading}\s+(<!--.*?-->\s*)?", text, re.M | re.S)
        if not place:
            raise BuildError(
                f"{TEMPLATE} has no section {heading}. Bring "
                "tools/submit/description.py in line with it."
            )
        text = (
            f"{text[: place.start()]}### {heading}\n\n{body}\n\n{text[place.end() :]}"
        )
    for words in ticked:
        text = re.sub(rf"^- \[ \](?=.*{words})", "- [x]", text, flags=re.M)
    return text


def describe(
    request: PullRequest,
    titles: dict[str, str],
    before: TestRun,
    after: TestRun,
    hooks: Hooks | None = None,
    template: str | None = None,
) -> str:
    result = _result(request, before, after)
    if hooks:
        result += f"\n\nThese pre-commit hooks pass: {', '.join(hooks.passed)}."
    if hooks and hooks.not_run:
        result += f" Not run: {', '.join(hooks.not_run)}."
    depends = "; ".join(f'"{titles[name]}"' for name in request.depends) or "nothing"
    details = [
        f"This depends on {depends}.",
        f"**Overlap with other work**\n\n{request.related.strip()}",
        DISCLOSURE,
    ]
    bodies = request.purpose, request.changes, result, "\n\n".join(details)
    sections = dict(zip(_HEADINGS, map(str.strip, bodies), strict=True))
    ticked = _ALWAYS_TICKED + (() if request.rfc else _TICKED_WITHOUT_RFC)
    head = [f"# {request.title}"]
    if request.overtaken:
        head.append(f"> **Overtaken: do not send.** {request.overtaken.strip()}")
    if request.rfc:
        head.append("> **File `rfc.md` first,** and link to it here.")
    return "\n\n".join([*head, _fill(template or _PLAIN, sections, ticked)])


def rfc(request: PullRequest) -> str:
    parts = {key: text.strip() for key, text in request.rfc.items()}
    return _RFC.format(request=request.title, **parts)
