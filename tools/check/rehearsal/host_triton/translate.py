# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Translates a kernel's IR to C++. Each value is a flat array, and a scalar has one."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tools.check.rehearsal.host_triton.elementwise import element, expression, type_of
from tools.check.rehearsal.host_triton.ir import Block, Module, Operation, Value

Code = Iterator[str]

_NO_EFFECT = ("gpu.barrier", "ttg.barrier", "llvm.intr.assume", "tt.print")
# By Triton's number of the operation: the new value, from the `old` one and from `x`.
_ATOMICS = (
    *(None, "old & x", "old | x", "old ^ x", "old + x", "old + x"),
    *("larger(sx(old), sx(x))", "smaller(sx(old), sx(x))"),
    *("larger(old, x)", "smaller(old, x)", "x"),
)


def _each(value: Value, statement: str) -> str:
    if not value.shape:
        return f"{{ [[maybe_unused]] const int i = 0; {statement}; }}"
    return f"for (int i = 0; i < {value.size}; ++i) {{ {statement}; }}"


def _copy(target: str, source: str) -> str:
    return f"__builtin_memcpy({target}, {source}, sizeof {target});"


def _assign(targets: Sequence[Value], sources: Sequence[Value]) -> Code:
    """All at once, since a loop may swap its values."""
    pairs = [pair for pair in zip(targets, sources, strict=True) if pair[0] != pair[1]]
    yield "{"
    for target, source in pairs:
        if source in targets:
            yield f"static decltype({target.name}) next{target.name};"
            yield _copy(f"next{target.name}", source.name)
    for target, source in pairs:
        name = f"next{target.name}" if source in targets else source.name
        yield _copy(target.name, name)
    yield "}"


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _index(shape: Sequence[int], strides: Sequence[int]) -> str:
    """Where element `i` of an array of `shape` lies under other strides."""
    axes = zip(_strides(shape), shape, strides, strict=True)
    return " + ".join(f"i / {own} % {size} * {other}" for own, size, other in axes)


def _rearrange(op: Operation) -> Code:
    source, result = op.operands[0], op.results[0]
    strides, extra = _strides(source.shape), "0"
    if op.name == "tt.broadcast":
        strides = [s * (n > 1) for s, n in zip(strides, source.shape, strict=True)]
    elif op.name == "tt.trans":
        strides = [strides[int(axis)] for axis in op.text("order").split(",")]
    else:
        axis = op.number("axis")
        extra, strides[axis] = f"{element(op.operands[1])} * {strides[axis]}", 0
    index = f"{_index(result.shape, strides)} + {extra}"
    yield _each(result, f"{element(result)} = {element(source, index)}")


def _body(block: Block, targets: Sequence[Value]) -> Code:
    """A region of one block. What it yields goes to `targets`."""
    yield from _operations(block.operations[:-1])
    yield from _assign(targets, block.operations[-1].operands)


def _fold(op: Operation) -> Code:
    """A reduction or a scan. The first half of the block's arguments accumulates."""
    ((block,),), shape, axis = op.regions, op.operands[0].shape, op.number("axis")
    count, size, stride = len(op.operands), shape[axis], _strides(shape)[axis]
    totals, news = block.arguments[:count], block.arguments[count:]
    step = f"({size - 1} - step)" if op.text("reverse") == "true" else "step"
    yield f"for (int line = 0; line < {math.prod(shape) // size}; ++line)"
    yield f"for (int step = 0; step < {size}; ++step) {{"
    yield f"const int at = (line / {stride} * {size} + {step}) * {stride}"
    yield f"  + line % {stride};"
    for new, operand in zip(news, op.operands, strict=True):
        yield f"{element(new)} = {element(operand, 'at')};"
    yield "if (step) {"
    yield from _body(block, totals)
    yield "} else"
    yield from _assign(totals, news)
    for result, total in zip(op.results, totals, strict=True):
        place = "at" if op.name == "tt.scan" else "line"
        yield f"{element(result, place)} = {element(total)};"
    yield "}"


def _dot(op: Operation) -> Code:
    (a, b, total), (result,) = op.operands, op.results
    (m, k), n = a.shape[-2:], b.shape[-1]
    is_integer = result.element[0] == "i"
    wide = "i32" if is_integer else "f64" if result.element == "f64" else "f32"
    yield "{"
    for name, value in (("a", a), ("b", b), ("sums", total)):
        yield f"static {wide} {name}[{value.size}];"
        yield _each(value, f"{name}[i] = {'sx' * is_integer}({element(value)})")
    yield f"for (int i = 0; i < {result.size // (m * n)}; ++i)"
    yield f"dot(a + i * {m * k}, b + i * {k * n}, sums + i * {m * n}, {m}, {k}, {n});"
    yield _each(result, f"{element(result)} = sums[i]")
    yield "}"


def _write(op: Operation) -> Code:
    """A store, or an atomic one."""
    pointer, value, *mask = op.operands
    type = type_of(value)
    place = f"*reinterpret_cast<{type}*>({element(pointer)})"
    statement = f"{place} = {element(value)}"
    if op.name == "tt.atomic_rmw":
        statement = (
            f"const {type} old = {element(op.results[0])} = {place}, "
            f"x = {element(value)}; {place} = {_ATOMICS[op.number('atomic_rmw_op')]}"
        )
    condition = element(mask[0]) if mask else "true"
    yield _each(pointer, f"if ({condition}) {{ {statement}; }}")


def _for(op: Operation) -> Code:
    ((block,),), (first, stop, step) = op.regions, map(element, op.operands[:3])
    counter, carried = element(block.arguments[0]), block.arguments[1:]
    yield from _assign(carried, op.operands[3:])
    condition = f"sx({counter}) < sx({stop})"
    yield f"for ({counter} = {first}; {condition}; {counter} += {step}) {{"
    yield from _body(block, carried)
    yield "}"
    yield from _assign(op.results, carried)


def _while(op: Operation) -> Code:
    (test,), (block,) = op.regions
    condition, *passed = test.operations[-1].operands
    yield from _assign(test.arguments, op.operands)
    yield "while (true) {"
    yield from _operations(test.operations[:-1])
    yield f"if (!{element(condition)}) break;"
    yield from _assign(block.arguments, passed)
    yield from _body(block, test.arguments)
    yield "}"
    yield from _assign(op.results, passed)


def _if(op: Operation) -> Code:
    heads = f"if ({element(op.operands[0])})", "else"
    for head, region in zip(heads, op.regions, strict=True):
        if region:
            yield head + " {"
            yield from _body(region[0], op.results)
            yield "}"


def _branch(op: Operation, blocks: dict[str, Block]) -> Code:
    operands = iter(op.operands)
    heads = [f"if ({element(next(operands))})", ""] if op.name == "cf.cond_br" else [""]
    for head, label in zip(heads, re.findall(r"\^(\w+)", op.attributes), strict=True):
        arguments = blocks[label].arguments
        yield head + " {"
        yield from _assign(arguments, [next(operands) for _ in arguments])
        yield f"goto {label}; }}"


def _operation(op: Operation) -> Code:
    match op.name, op.operands, op.results:
        case ["scf.for", *_]:
            yield from _for(op)
        case ["scf.while", *_]:
            yield from _while(op)
        case ["scf.if", *_]:
            yield from _if(op)
        case ["tt.reduce" | "tt.scan", *_]:
            yield from _fold(op)
        case ["tt.broadcast" | "tt.trans" | "tt.gather", *_]:
            yield from _rearrange(op)
        case ["tt.store" | "tt.atomic_rmw", *_]:
            yield from _write(op)
        case ["tt.dot", *_]:
            yield from _dot(op)
        case "tt.join", [a, b], [both]:
            even, odd = element(both, "2 * i"), element(both, "2 * i + 1")
            yield _each(a, f"{even} = {element(a)}; {odd} = {element(b)}")
        case "tt.split", [both], [a, b]:
            even, odd = element(both, "2 * i"), element(both, "2 * i + 1")
            yield _each(a, f"{element(a)} = {even}; {element(b)} = {odd}")
        case "tt.histogram", [x, *mask], [bins]:
            counted = " && ".join([f"{element(x)} < {bins.size}", *map(element, mask)])
            yield _each(bins, f"{element(bins)} = 0")
            yield _each(x, f"if ({counted}) ++{element(bins, element(x))}")
        case "tt.assert", [holds], _:
            yield _each(holds, f'if (!{element(holds)}) return "{op.text("message")}"')
        case [name, *_] if name not in _NO_EFFECT:
            value = expression(op)
            yield _each(op.results[0], f"{element(op.results[0])} = {value}")


def _operations(operations: Sequence[Operation]) -> Code:
    for op in operations:
        yield from _operation(op)


def _program(module: Module) -> Code:
    """One program of the grid. It returns the message of a failed assertion."""
    for value in module.values.values():
        storage = "static " if value.shape else ""
        yield f"{storage}{type_of(value)} {value.name}[{value.size}];"
    for index, parameter in enumerate(module.blocks[0].arguments):
        yield _copy(parameter.name, f"arguments + {index}")
    blocks = {block.label: block for block in module.blocks}
    for label, block in blocks.items():
        *operations, last = block.operations
        yield f"{label or 'entry'}:;"
        yield from _operations(operations)
        yield from ["return 0;"] if last.name == "tt.return" else _branch(last, blocks)


def translate(ir: str) -> str:
    """Defines `launch(grid, arguments)`. Each argument starts a slot of eight bytes."""
    return "\n".join(
        [
            Path(__file__).with_name("prelude.h").read_text(),
            "static const char* run(const int* program, const int* grid,",
            "                       const i64* arguments) {",
            *_program(Module(ir)),
            "}",
            'extern "C" const char* launch(const int* grid, const i64* arguments) {',
            "  for (int z = 0; z < grid[2]; ++z) for (int y = 0; y < grid[1]; ++y)",
            "    for (int x = 0; x < grid[0]; ++x) {",
            "      const int program[] = {x, y, z};",
            "      if (auto failure = run(program, grid, arguments)) return failure;",
            "    }",
            "  return 0;",
            "}",
        ]
    )
