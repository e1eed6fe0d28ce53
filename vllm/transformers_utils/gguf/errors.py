# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The error for faulty input, and how its message quotes text from a file."""

from collections.abc import Iterable

_LONGEST_CAUSE = 8000


def printable(text: str) -> str:
    """Text from a file must not steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def name_some(names: Iterable[str], most: int = 8) -> str:
    listed = list(names)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return printable(", ".join(listed[:most])) + rest


class GGUFError(Exception):
    """A fault in the user's input. Not a ValueError, which pydantic would wrap."""

    def __init__(self, source: object, cause: str, remedy: str) -> None:
        if len(cause) > _LONGEST_CAUSE:  # it may quote a value of any length
            cause = f"{cause[: _LONGEST_CAUSE - 200]} [...] {cause[-100:]}"
        super().__init__(source, cause, remedy)
        self.source, self.cause, self.remedy = source, cause, remedy

    def __str__(self) -> str:
        return printable(f"{self.source}: {self.cause}. {self.remedy}.")
