"""How every TPU kernel is launched, and what they all need of a device."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.shapes import AttentionShape

type Scalar = Array | int

LANES = 128
SUBLANES = 8
PACKED_SUBLANES = 16
"""The rows of a register that holds bfloat16."""

IN_HBM = pl.BlockSpec(memory_space=pl.ANY)
PINNED_IN_HBM = pl.BlockSpec(memory_space=pl.ANY)
"""For a pool, which XLA would otherwise copy to VMEM on every call if it is small."""

_VMEM_LIMIT_BYTES = 56 << 20
_SMEM_BYTES = 1 << 20
_KINDS_WITH_LITTLE_VMEM = ("TPU v2", "TPU v3", "TPU v4")


def unsupported(device: jax.Device, *dtypes: str) -> str | None:
    if device.platform != "tpu":
        return f"TPU kernels do not compile for a {device.platform} device"
    if device.device_kind.startswith(_KINDS_WITH_LITTLE_VMEM):
        return f"the kernels need the on-chip memory of a TPU v5 or later, not a {device.device_kind}"
    for dtype in dtypes:
        if dtype not in ("bfloat16", "float32"):
            return f"TPU kernels take bfloat16 or float32, not {dtype}"
    return None


def unsupported_pages(shape: AttentionShape, device: jax.Device) -> str | None:
    if shape.kv_dtype == "float16":
        return 'TPU kernels cannot hold float16 keys; set kv_cache_dtype="bfloat16"'
    return unfilled_lanes("a key with its value", 2 * shape.head_dim) or unsupported(device)


def unfilled_lanes(what: str, *widths: int) -> str | None:
    """Kernels slice pools at whole registers, and padding a pool to allow that would copy it."""
    for width in widths:
        if width % LANES:
            return f"{what} has {width} channels, which is not a multiple of a TPU's {LANES} lanes"
    return None


@dataclasses.dataclass(frozen=True)
class _Column:
    """One of the integer arrays that lie end to end in scalar memory."""

    scalars: Ref
    offset: int

    def __getitem__(self, index: Scalar) -> Array:
        return self.scalars[self.offset + index]


def launch(
    kernel: Callable[..., None],
    *,
    name: str,
    plan: Any,
    grid: tuple[Scalar, ...] = (),
    pool: Array | None = None,
    inputs: Sequence[tuple[Array, pl.BlockSpec]],
    outputs: Sequence[tuple[jax.ShapeDtypeStruct, pl.BlockSpec]] = (),
    scratch: Sequence[Any],
    check_bounds: bool = True,
    interpret: bool,
) -> Sequence[Array]:
    """Runs `kernel(plan, *inputs, pool, *outputs, *scratch)`, and returns `(pool, *outputs)`.

    `plan` is a tree of integer arrays, which reach scalar memory in one copy. The kernel, and each
    index map as its last argument, gets the same tree and reads it an element at a time.
    `pool`, if there is one, stays in HBM and is updated in place.
    """
    columns, tree = jax.tree.flatten(plan)
    if (nbytes := 4 * sum(column.size for column in columns)) > _SMEM_BYTES and not interpret:
        raise ValueError(
            f"{name} needs {nbytes >> 10:,} KiB of a TPU's {_SMEM_BYTES >> 10:,} KiB of scalar memory. "
            "Lower max_num_seqs or max_num_batched_tokens, or raise block_size."
        )
    offsets = [sum(column.size for column in columns[:index]) for index in range(len(columns))]
    pools = [] if pool is None else [(pool, PINNED_IN_HBM)]
    results: list[tuple[Any, pl.BlockSpec]] = [*pools, *outputs]

    def unpack(scalars: Ref) -> Any:
        return jax.tree.unflatten(tree, [_Column(scalars, offset) for offset in offsets])

    def with_plan(spec: pl.BlockSpec) -> pl.BlockSpec:
        if (index_map := spec.index_map) is None:
            return spec
        return pl.BlockSpec(spec.block_shape, lambda *args: index_map(*args[:-1], unpack(args[-1])))

    def body(scalars: Ref, *refs: Ref) -> None:
        kernel(unpack(scalars), *refs[len(pools) :])  # the pool is read through its output

    return pl.pallas_call(
        body,
        name=name,
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x, _ in results],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=grid,
            in_specs=[with_plan(spec) for _, spec in (*pools, *inputs)],
            out_specs=[with_plan(spec) for _, spec in results],
            scratch_shapes=scratch,
        ),
        input_output_aliases={1: 0} if pools else {},
        compiler_params=pltpu.CompilerParams(
            vmem_limit_bytes=_VMEM_LIMIT_BYTES, disable_bounds_checks=not check_bounds
        ),
        interpret=pltpu.InterpretParams(detect_races=True, dma_execution_mode="eager")
        if interpret
        else False,
    )(
        jnp.concatenate([column.reshape(-1) for column in columns], dtype=jnp.int32),
        *(
            pltpu.with_memory_space_constraint(x, pltpu.HBM) if spec is PINNED_IN_HBM and not interpret else x
            for x, spec in (*pools, *inputs)
        ),
    )


def repeat(start: Scalar, stop: Scalar, step: Callable[[Array], None]) -> None:
    jax.lax.fori_loop(start, stop, lambda index, _: step(index), None)


def matmul(subscripts: str, left: Array, right: Array, dtype: Any) -> Array:
    """A product on the MXU with operands rounded to `dtype`, accumulated in float32."""
    precision = jax.lax.Precision.HIGHEST if dtype == jnp.float32 else jax.lax.Precision.DEFAULT
    operands = left.astype(dtype), right.astype(dtype)
    return jnp.einsum(subscripts, *operands, precision=precision, preferred_element_type=jnp.float32)


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return jax.lax.broadcasted_iota(jnp.int32, shape, axis)


def quotient(dividend: Scalar, divisor: Scalar) -> Array:
    """For dividends from 0 up. `//` and `%` spend a dozen operations on negative ones."""
    return jax.lax.div(jnp.int32(dividend), jnp.int32(divisor))


def remainder(dividend: Scalar, divisor: Scalar) -> Array:
    return jax.lax.rem(jnp.int32(dividend), jnp.int32(divisor))


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_axis(x: Array, axis: int, multiple: int) -> Array:
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, padding)


def largest_divisor(size: int, limit: int) -> int:
    return max(divisor for divisor in range(1, max(limit, 1) + 1) if size % divisor == 0)


def token_tile(num_tokens: int, limit: int) -> int:
    """The largest power of two within `limit` that the tokens need, and at least a whole register."""
    return max(PACKED_SUBLANES, min(1 << (max(limit, 1).bit_length() - 1), pl.next_power_of_2(num_tokens)))
