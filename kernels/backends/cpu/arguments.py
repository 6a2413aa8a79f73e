"""The arguments of a kernel, packed into the one pointer that torch's thread pool passes on."""

import struct
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba.extending import intrinsic


class KernelArguments(NamedTuple):
    """Every item takes 8 bytes, so the packed bytes have the layout of Numba's tuple."""

    numel: int
    channel_count: int
    inner_size: int
    gap_bytes: int
    row_width: int
    chunk_count: int
    partial_sums_address: int
    #: The addresses of the output, x, the residual and `grad`. An absent operand's is 0.
    addresses: tuple[int, ...]
    broadcast_addresses: tuple[int, ...]
    broadcast_strides: tuple[int, ...]
    scalar_params: tuple[float, ...]


def _create_template(broadcast_count: int, scalar_count: int) -> KernelArguments:
    zeros = (0,) * broadcast_count
    return KernelArguments(0, 0, 0, 0, 0, 0, 0, (0,) * 4, zeros, zeros, (0.0,) * scalar_count)


def create_packer(broadcast_count: int, scalar_count: int) -> Any:
    """Return a function that packs the flattened items of `KernelArguments` into bytes."""
    template = _create_template(broadcast_count, scalar_count)
    fields = [field if isinstance(field, tuple) else (field,) for field in template]
    codes = ["d" if isinstance(item, float) else "q" for field in fields for item in field]
    return struct.Struct("".join(codes)).pack


@intrinsic(prefer_literal=True)
def unpack_arguments(_: Any, packed: Any, broadcast_count: Any, scalar_count: Any) -> Any:
    """Return the `KernelArguments` at the pointer `packed`."""
    template = _create_template(broadcast_count.literal_value, scalar_count.literal_value)
    tuple_type = numba.typeof(template)

    def emit_ir(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        layout = context.get_value_type(tuple_type)
        return builder.load(builder.bitcast(values[0], layout.as_pointer()), typ=layout, align=1)

    return tuple_type(packed, broadcast_count, scalar_count), emit_ir
