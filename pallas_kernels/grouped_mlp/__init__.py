"""Takes each token through the MLPs that it is routed to, and sums them: experts, or one dense MLP.

    run(mlps, x, routing=None, shared=None, residual=None) -> out

    mlps      `Mlps`, whose matrices are as `grouped_matmul` takes them
    x         [T, hidden]
    routing   `Routing`. Without it there is one group, which every token goes through.
    shared    the shared expert: `Mlps` with one group, and otherwise shaped as `mlps`
    residual  [T, hidden], which is added to the sum
    out       [T, hidden], in x's type

Only groups that have tokens are read. The sum has a fixed order, so a result is the same from run to run.
Where `down` quantises its rows, it takes them in float32.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any

import numpy as np

from hybridserve.pallas_kernels import grouped_matmul
from hybridserve.pallas_kernels.common.examples import Scenario, padded
from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.op import Backend, Op, Work
from hybridserve.pallas_kernels.common.shapes import MlpShape
from hybridserve.pallas_kernels.grouped_matmul.gpu_paths import path_of, steps_for
from hybridserve.pallas_kernels.grouped_matmul.gpu_tiling import FEWEST_ROWS, MOST_OUTPUTS, tallest_tile
from hybridserve.pallas_kernels.grouped_matmul.operands import Nonlinearity, abstract_matrix, activations_of
from hybridserve.pallas_kernels.grouped_matmul.visits import row_tile
from hybridserve.pallas_kernels.grouped_mlp.operands import Mlps
from hybridserve.pallas_kernels.grouped_mlp.tiled_rows import TiledRows
from hybridserve.pallas_kernels.select_experts.routing import Routing

_ROWS = "decode", "window", "prefill"
_LONG_SORT = 1024
"""From this many tokens on, a block of the GPU's sort takes several."""


def _as_served(shape: MlpShape, backend: Backend) -> MlpShape:
    gate_up, down = (grouped_matmul.as_served(matmul, backend) for matmul in (shape.gate_up, shape.down))
    return dataclasses.replace(shape, gate_up=gate_up, down=down)


def _choices(shape: MlpShape, scenario: Scenario) -> tuple[np.ndarray, np.ndarray]:
    """Returns the tokens' groups, and which have any. The first is idle, and some choices are no group's."""
    groups = grouped_matmul.example_groups(shape.gate_up)
    if not shape.chosen:
        return np.zeros((scenario.padded_tokens, 0), np.int32), np.ones(1, bool)
    offered = np.array([-1, *range(1, max(groups + 1, shape.chosen))], np.int32)
    order = np.random.default_rng(1).random((scenario.padded_tokens, len(offered))).argsort(axis=1)
    chosen = np.where(scenario.mask(*_ROWS)[:, None], offered[order[:, : shape.chosen]], groups)
    return chosen.astype(np.int32), np.isin(np.arange(groups), chosen)


def _example(shape: MlpShape, scenario: Scenario) -> tuple[Any, ...]:
    rng, (chosen, used) = np.random.default_rng(0), _choices(shape, scenario)

    def mlps(used: np.ndarray) -> Mlps:
        gate_up, down = (
            grouped_matmul.example_matrix(rng, each, used) for each in (shape.gate_up, shape.down)
        )
        return Mlps(gate_up, down, Nonlinearity(shape.gated, shape.limit))

    x = scenario.activations(grouped_matmul.example_rows(rng, shape.gate_up, len(chosen)), shape.dtype)
    residual = rng.normal(0, 0.1, x.shape).astype(shape.dtype)
    if not shape.chosen:
        return mlps(used), x, None, None, residual
    weights: Any = rng.uniform(0.5, 1, (len(x), shape.chosen + 1)).astype(np.float32)
    routing = Routing(chosen, weights[:, 1:], weights[:, 0] if shape.shared else None)  # type: ignore[arg-type]
    return mlps(used), x, routing, mlps(np.ones(1, bool)) if shape.shared else None, residual


def _work(shape: MlpShape, scenario: Scenario) -> Work:
    (chosen, used), tokens = _choices(shape, scenario), int(scenario.mask(*_ROWS).sum())
    rows = int(((chosen >= 0) & (chosen < len(used))).sum()) + tokens * (shape.shared or not shape.chosen)
    matmuls = shape.gate_up, shape.down
    stored = sum(each.matrix_bytes for each in matmuls)
    moved = 2 * tokens * shape.down.outputs * np.dtype(shape.dtype).itemsize
    flops = 2 * rows * sum(each.outputs * each.inputs for each in matmuls)
    return Work(flops, (int(used.sum()) + shape.shared) * stored + moved)


def _gpu_checks(shape: MlpShape, gpu: Gpu) -> list[tuple[MlpShape, Scenario]]:
    """An example holds only a few groups of real size, so a step over all of them has narrow ones."""
    gate_up, down, groups = shape.gate_up, shape.down, grouped_matmul.example_groups(shape.gate_up)
    tallest = min(
        tallest_tile(abstract_matrix(gate_up), gpu, 1 + shape.gated), tallest_tile(abstract_matrix(down), gpu)
    )

    def paths(tokens: int) -> set[Hashable]:
        rows, tile, sort = tokens, row_tile(tokens, 1, FEWEST_ROWS, tallest), None
        if shape.chosen:
            tiled = TiledRows(tokens, shape.chosen, groups, shape.shared, tallest)
            rows, tile, sort = tiled.count, tiled.tile, tokens >= _LONG_SORT
        first = path_of(gate_up, rows, tile, gpu, Nonlinearity(shape.gated), activations_of(down))
        return {("gate_up", first), ("down", path_of(down, rows, tile, gpu)), sort}

    checks = [(shape, step) for step in steps_for(paths)]
    if not shape.chosen:
        return checks
    narrow = dataclasses.replace(
        shape,
        gate_up=dataclasses.replace(gate_up, outputs=(1 + shape.gated) * 128, inputs=MOST_OUTPUTS),
        down=dataclasses.replace(down, outputs=MOST_OUTPUTS, inputs=128),
    )
    # Tiles of 64 rows are then many enough to take the widest form, which a few groups' never are.
    return [*checks, (narrow, padded(32 * max(down.groups // shape.chosen, 1)))]


OP: Op[MlpShape] = Op(
    "grouped_mlp",
    _example,
    _work,
    serves=_ROWS,  # type: ignore[arg-type]
    as_served=_as_served,
    gpu_checks=_gpu_checks,
)
