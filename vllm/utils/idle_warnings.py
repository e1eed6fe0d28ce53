# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Lowers the level of upstream's warnings where the user could not act on them."""

import logging
from dataclasses import dataclass


@dataclass(frozen=True)  # equal filters are added once
class _Lowered:
    phrase: str
    level: int

    def __call__(self, record: logging.LogRecord) -> bool:
        if record.levelno == logging.WARNING and self.phrase in record.getMessage():
            record.levelno = self.level
            record.levelname = logging.getLevelName(self.level)
        return True


def lower_warning(module: str, phrase: str, level: int = logging.DEBUG) -> None:
    """Applies, in this process, to each warning of the module that holds the phrase."""
    logging.getLogger(module).addFilter(_Lowered(phrase, level))
