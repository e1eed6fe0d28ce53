# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A file that was cut into runs of bytes, as by `split`, to pass a limit on its size.

Unlike shards, such parts are not GGUF files, and the user has to join them.
"""

import glob
import os
import shlex
from collections.abc import Iterable
from pathlib import Path

import regex as re

from vllm.transformers_utils.gguf.errors import GGUFError

_NUMBER = r"\d+(?:[-_]?of[-_]?(?P<count>\d{1,9}))?"
_WORD = r"(?:part|split|chunk)[-._]?"
# As in m.gguf.part1of2, m.gguf-split-a, m.gguf.partaa, m.gguf.001 and m.gguf.aa.
_AFTER = re.compile(
    rf"(?P<stem>.+)(?P<suffix>\.gguf)[-._]?"
    rf"(?:(?:{_WORD})?{_NUMBER}|{_WORD}[a-z]{{1,2}}|a?[a-z])",
    re.I,
)
# As in m.part1of2.gguf. A whole file could have such a name too.
_BEFORE = re.compile(
    rf"(?P<stem>.+)[-._]{_WORD}(?:{_NUMBER}|[a-z]{{1,2}})(?P<suffix>\.gguf)", re.I
)


def whole_of(name: str) -> str | None:
    """If this is named like a part, the name of the file that it was cut from."""
    match = _AFTER.fullmatch(name) or _BEFORE.fullmatch(name)
    return match["stem"] + match["suffix"] if match else None


def _natural_order(name: str) -> list[str]:
    return [run.zfill(20) if run.isdigit() else run for run in re.split(r"(\d+)", name)]


def parts_of(whole: str, names: Iterable[str]) -> list[str]:
    return sorted((n for n in names if whole_of(n) == whole), key=_natural_order)


def _parts_beside(whole: Path) -> list[str]:
    return parts_of(whole.name, glob.glob("*", root_dir=whole.parent))


def unjoined(source: object, parts: list[str], folder: str | None) -> GGUFError:
    """`parts` are those of one file, in a local `folder` or else on a hub."""
    whole = whole_of(parts[0]) or ""
    match = _AFTER.fullmatch(parts[0]) or _BEFORE.fullmatch(parts[0])
    count = max(int(match and match["count"] or 0), len(parts), 2)
    cause = f"{whole} has been cut into parts, which are not GGUF files by themselves"
    paths = [os.path.join(folder or "", name) for name in (*parts, whole)]
    command = f"`cat {shlex.join(paths[:-1])} > {shlex.quote(paths[-1])}`"
    if len(parts) < count:
        cause += (
            f", and only {len(parts)} of them {'is' if len(parts) == 1 else 'are'} here"
        )
        remedy = "Download them all, and join them in order with `cat`"
    elif folder is None:
        remedy = f"Fetch them with `hf download`, and join them with {command}"
    else:
        remedy = f"Join them with {command}"
    return GGUFError(source, cause, f"{remedy}. Then name the joined file")


def refuse_unjoined(whole: Path) -> None:
    """Raises if a local file is there only in parts."""
    if not os.path.exists(whole) and (parts := _parts_beside(whole)):
        raise unjoined(whole, parts, str(whole.parent))


def refuse_part(path: Path) -> None:
    """For a file that could not be read: raises if that is since it is only a part."""
    whole = whole_of(path.name)
    if whole and (parts := _parts_beside(path.with_name(whole))):
        raise unjoined(path, parts, str(path.parent)) from None
