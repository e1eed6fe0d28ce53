# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The C++ expression for one element of each of Triton's elementwise operations."""

from tools.check.rehearsal.host_triton.ir import Operation, Value

# a, b and c are the operands' elements. T is the result's type, and P a pointer's.
_EXPRESSIONS = {
    "arith.addf arith.addi": "{a} + {b}",
    "arith.subf arith.subi": "{a} - {b}",
    "arith.mulf": "{a} * {b}",
    "arith.muli": "i64({a}) * {b}",
    "arith.divf tt.precise_divf": "{a} / {b}",
    "arith.remf": "__builtin_fmod({a}, {b})",
    "arith.negf": "-{a}",
    "arith.divsi": "divide(sx({a}), sx({b}))",
    "arith.divui": "divide({a}, {b})",
    "arith.remsi": "modulo(sx({a}), sx({b}))",
    "arith.remui": "modulo({a}, {b})",
    "arith.andi": "{a} & {b}",
    "arith.ori": "{a} | {b}",
    "arith.xori": "{a} ^ {b}",
    "arith.shli": "{b} < 64 ? i64({a}) << {b} : 0",
    "arith.shrui": "{b} < 64 ? i64({a}) >> {b} : 0",
    "arith.shrsi": "sx({a}) >> smaller<i64>({b}, 63)",
    "arith.maxsi": "larger(sx({a}), sx({b}))",
    "arith.minsi": "smaller(sx({a}), sx({b}))",
    "arith.maxui arith.maximumf": "larger({a}, {b})",
    "arith.minui arith.minimumf": "smaller({a}, {b})",
    "arith.maxnumf": "{a} != {a} || {a} < {b} ? {b} : {a}",
    "arith.minnumf": "{a} != {a} || {a} > {b} ? {b} : {a}",
    "arith.select": "{a} ? {b} : {c}",
    "arith.extsi arith.sitofp": "sx({a})",
    "arith.extui arith.uitofp tt.ptr_to_int tt.int_to_ptr": "{a}",
    "arith.trunci": "{a} & ~0ul >> (64 - {bits})",
    "arith.extf arith.truncf tt.fp_to_fp": "+{a}",
    "arith.fptosi": "to_integer({a}, {bits})",
    "arith.fptoui": "{a} > 0 ? i64({a}) : 0",
    "arith.bitcast tt.bitcast": "__builtin_bit_cast({T}, {a})",
    "math.absi": "sx({a}) < 0 ? -sx({a}) : sx({a})",
    "math.absf": "__builtin_fabs({a})",
    "math.rsqrt": "1 / __builtin_sqrt({a})",
    "math.sqrt tt.precise_sqrt": "__builtin_sqrt({a})",
    "math.fma": "__builtin_fma({a}, {b}, {c})",
    "tt.clampf": "smaller(larger({a}, {b}), {c})",
    "tt.mulhiui": "static_cast<unsigned __int128>({a}) * {b} >> {bits}",
    "tt.addptr": "{a} + sx({b}) * sizeof({P})",
    "tt.splat tt.unsplat tt.reshape tt.expand_dims": "{a}",
    "ub.poison": "0",
}
_BY_NAME = {
    name: text for names, text in _EXPRESSIONS.items() for name in names.split()
}
_BY_NAME |= {
    f"math.{name}": f"__builtin_{name}({{a}})"
    for name in ("exp", "exp2", "log", "log2", "sin", "cos", "erf", "floor", "ceil")
}
_IN_PRELUDE = ("rsqrtf", "fast_dividef", "isnanf", "isinff", "finitef")

# By MLIR's number of the predicate.
_ORDERS = ("<", "<=", ">", ">=")
_INTEGER_TESTS = (
    "{a} == {b}",
    "{a} != {b}",
    *(f"sx({{a}}) {order} sx({{b}})" for order in _ORDERS),
    *(f"{{a}} {order} {{b}}" for order in _ORDERS),
)
_ORDERED = (
    *(f"{{a}} {test} {{b}}" for test in ("==", ">", ">=", "<", "<=")),
    "{a} < {b} || {a} > {b}",
)
_HAS_NAN = "({a} != {a} || {b} != {b})"
_FLOAT_TESTS = (
    "false",
    *_ORDERED,
    f"!{_HAS_NAN}",
    *(f"{_HAS_NAN} || {test}" for test in _ORDERED),
    _HAS_NAN,
    "true",
)


def type_of(value: Value) -> str:
    return "i64" if value.is_pointer else value.element


def element(value: Value, index: str = "i") -> str:
    return f"{value.name}[{index if value.shape else 0}]"


def _constant(op: Operation) -> str:
    text, type = op.text("value"), op.results[0].element
    if type[0] == "i":
        return text if text in ("true", "false") else f"{int(text) % 2**64}ul"
    if text.startswith("0x"):  # the bits of a value without digits, such as infinity
        return f"__builtin_bit_cast({type}, i{4 * len(text[2:])}({text}))"
    return text


def _load(op: Operation) -> str:
    read = "*reinterpret_cast<{T}*>({a})"
    other = "{c}" if len(op.operands) == 3 else "{T}(0)"
    return f"{{b}} ? {read} : {other}" if len(op.operands) > 1 else read


def _library_call(op: Operation) -> str:
    name = op.text("symbol").removeprefix("__nv_")
    name = f"nv_{name}" if name in _IN_PRELUDE else f"__builtin_{name}"
    arguments = ", ".join(map(element, op.operands))
    return f"{name.replace('builtin_fast_', 'builtin_')}({arguments})"


def _template(op: Operation) -> str:
    match op.name:
        case "arith.constant":
            return _constant(op)
        case "arith.cmpi":
            return _INTEGER_TESTS[op.number("predicate")]
        case "arith.cmpf":
            return _FLOAT_TESTS[op.number("predicate")]
        case "tt.load":
            return _load(op)
        case "tt.make_range":
            return f"{op.number('start')} + i"
        case "tt.get_program_id":
            return f"program[{op.number('axis')}]"
        case "tt.get_num_programs":
            return f"grid[{op.number('axis')}]"
        case "tt.extern_elementwise":
            return _library_call(op)
        case "tt.elementwise_inline_asm" if "griddepcontrol" in op.attributes:
            return "0"  # launches run in turn, so there is nothing to wait for
        case name if name in _BY_NAME:
            return _BY_NAME[name]
    raise NotImplementedError(f"The host cannot run {op.name} {op.attributes}")


def expression(op: Operation) -> str:
    """Element `i` of the result."""
    (result,) = op.results
    names = dict(zip("abc", map(element, op.operands), strict=False))
    type = type_of(result)
    text = _template(op).format(**names, T=type, P=result.element, bits=type[1:])
    return f"{type}({text})"
