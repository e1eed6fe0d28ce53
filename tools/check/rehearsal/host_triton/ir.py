# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Reads Triton's IR, from the generic form in which MLIR prints any operation alike."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_OPERATION = re.compile(r'(?:(%\w+)(?::(\d+))? = )?"([\w.]+)"\((.*?)\)(.*)')
_BLOCK = re.compile(r"\^(\w+)(?:\((.*)\))?:")
_TYPE = re.compile(r"(?:tensor<((?:\d+x)*))?(!tt\.ptr<)?(\w+)")


@dataclass(frozen=True)
class Value:
    name: str
    element: str
    """Such as i32 or bf16. For a pointer, what it points at."""
    is_pointer: bool
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass
class Block:
    label: str = ""
    arguments: list[Value] = field(default_factory=list)
    operations: list["Operation"] = field(default_factory=list)


@dataclass
class Operation:
    name: str
    operands: list[Value]
    results: list[Value]
    regions: list[list[Block]]
    attributes: str

    def text(self, key: str) -> str:
        pattern = rf'\b{key} = (?:"(.*?)"|(?:dense<|array<i\d+: )(.*?)>|([^ ,}}]+))'
        match = re.search(pattern, self.attributes)
        return "".join(match.groups("")) if match else ""

    def number(self, key: str) -> int:
        return int(self.text(key))


class Module:
    def __init__(self, text: str) -> None:
        self.values: dict[str, Value] = {}
        lines = (line.strip() for line in text.splitlines())
        (body,) = self._operation(next(lines), lines).regions[0]
        if len(body.operations) != 1:
            raise NotImplementedError("A kernel calls a function that is not inlined.")
        self.blocks = body.operations[0].regions[0]

    def _define(self, name: str, type: str) -> Value:
        match = _TYPE.match(type)
        assert match, type
        shape = tuple(map(int, re.findall(r"\d+", match[1] or "")))
        identifier = "v" + re.sub(r"\W", "_", name)
        self.values[name] = Value(identifier, match[3], bool(match[2]), shape)
        return self.values[name]

    def _operation(self, line: str, lines: Iterator[str]) -> Operation:
        match = _OPERATION.match(line)
        assert match, line
        result, count, name, used, attributes = match.groups()
        operands = [self.values[operand] for operand in re.findall(r"%[\w#]+", used)]
        regions = []
        while line.endswith("{"):
            blocks, line = self._region(lines)
            regions.append(blocks)
        names = [f"{result}#{n}" for n in range(int(count))] if count else [result]
        types = line.rpartition(" -> ")[2].strip("()").split(", ")
        results = list(map(self._define, names, types)) if result else []
        return Operation(name, operands, results, regions, attributes)

    def _region(self, lines: Iterator[str]) -> tuple[list[Block], str]:
        """Its blocks, and the line that closes it."""
        blocks: list[Block] = []
        while not (line := next(lines)).startswith("}"):
            if match := _BLOCK.match(line):
                pairs = re.findall(r"(%\w+): ([^,]+)", match[2] or "")
                blocks.append(Block(match[1], [self._define(*pair) for pair in pairs]))
            else:
                blocks = blocks or [Block()]
                blocks[-1].operations.append(self._operation(line, lines))
        return blocks, line
