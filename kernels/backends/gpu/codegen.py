"""Generates a Triton function from a `Program`, since Triton compiles only from source."""

import hashlib
import linecache
import math
from functools import cache
from typing import Any

import triton
import triton.language as tl

from elukit._compiler.program import Program

#: The source of each operation, given its operands {0}, {1} and {2}, and its data {data}.
_TEMPLATES = {
    "z": "z",
    "array": "channel_values[1 + {data}]",
    "coefficient": "channel_values[1 + {data}]",
    "number": "scalar_params[{data}]",
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    # Triton compiles -x as 0 - x, which is one more instruction.
    "negative": "{0} * -1.0",
    "absolute": "tl.abs({0})",
    "sqrt": "tl.sqrt({0})",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "both": "{0} & {1}",
    "either": "{0} | {1}",
    "negated": "~{0}",
    "where": "tl.where({0}, {1}, {2})",
    "at_least": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "at_most": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "to_bits": "{0}.to(tl.int{bit_width}, bitcast=True)",
    "from_bits": "{0}.to(tl.float{bit_width}, bitcast=True)",
    "to_real": "{0}.to(tl.float{bit_width})",
    "add_integer": "{0} + {data}",
    "shift_left": "{0} << {data}",
    "shift_right": "{0} >> {data}",
    "keep_bits": "{0} & {data}",
}
#: The correctly rounded variants. In float32, Triton's defaults have an error of up to 2 ulp.
_EXACT_TEMPLATES = {"divide": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}


@cache
def generate_triton_function(program: Program, bit_width: int, is_exact: bool) -> Any:
    """Return a jit function from (z, channel_values, scalar_params) to the program's results.

    `channel_values` is the bias, then the tensor parameters or the coefficients. Without
    `is_exact`, division and sqrt are approximate, which is accurate enough for half precision.
    """
    steps, results = program
    templates = _TEMPLATES | _EXACT_TEMPLATES if is_exact and bit_width == 32 else _TEMPLATES
    lines = []
    for index, (op, operands, data) in enumerate(steps):
        names = [f"v{operand}" for operand in operands]
        text = _format_constant(data, bit_width) if op == "constant" else templates[op]
        lines.append(f"    v{index} = {text.format(*names, data=data, bit_width=bit_width)}\n")
    # A program with no results returns z, since Triton mishandles an empty tuple.
    returned = "".join(f"v{index}, " for index in results) or "z, "
    lines.append(f"    return ({returned})\n")

    name = f"program_{hashlib.sha256(''.join(lines).encode()).hexdigest()[:16]}"
    lines.insert(0, f"def {name}(z, channel_values, scalar_params):\n")
    # Triton reads a function's source with `inspect`, which looks in this cache.
    filename, scope = f"<elukit {name}>", {"tl": tl, "__name__": __name__}
    linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)
    exec(compile("".join(lines), filename, "exec"), scope)
    return triton.jit(scope[name])


def _format_constant(value: float | bool, bit_width: int) -> str:
    """Return a typed constant's source, since Triton would round an untyped float to float32."""
    if isinstance(value, bool):
        return f"tl.full((), {int(value)}, tl.int1)"
    if bit_width == 32 and abs(value) > 3.4028235677973362e38:
        value *= math.inf
    text = repr(value) if math.isfinite(value) else f"float('{value}')"
    return f"tl.full((), {text}, tl.float{bit_width})"
