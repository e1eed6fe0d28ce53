# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The report's tables and quotations."""


def row(*cells: object) -> str:
    texts = (" ".join(str(cell).split()).replace("|", "\\|") for cell in cells)
    return f"| {' | '.join(texts)} |"


def table(*titles: str) -> str:
    """Its head."""
    return f"{row(*titles)}\n{row(*['---'] * len(titles))}"


def quoted(text: str, lines: int = 60) -> str:
    """The end of a log."""
    return "````\n" + "\n".join(text.strip().splitlines()[-lines:]) + "\n````"
