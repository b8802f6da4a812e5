"""A mixture of experts: each token goes through its best few, and through one that all share."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from hybridserve.models.config import Formats
from hybridserve.models.interface import ForwardBatch, Layer
from hybridserve.models.layers.basic import SublayerInput, added
from hybridserve.models.layers.linear import Linear
from hybridserve.models.layers.matrices import Matrices
from hybridserve.models.layers.mlp import Mlp, input_rows
from hybridserve.models.parts import ExpertsConfig, MlpConfig
from hybridserve.models.sharding import Axis, Extent
from hybridserve.models.weights import Spelling, WeightSource, weight
from hybridserve.pallas_kernels import grouped_mlp, select_experts
from hybridserve.pallas_kernels.common.dispatch import Kernels, Use
from hybridserve.pallas_kernels.common.rows import Rows, locate_tokens
from hybridserve.pallas_kernels.common.shapes import MlpShape, RouterShape
from hybridserve.pallas_kernels.grouped_matmul.operands import Nonlinearity
from hybridserve.pallas_kernels.grouped_mlp.operands import Mlps
from hybridserve.pallas_kernels.grouped_mlp.tiled_rows import TiledRows
from hybridserve.pallas_kernels.select_experts.routing import Routing


class Router(nnx.Module):
    """Chooses the experts that each token goes through, and how much each counts."""

    def __init__(self, name: str, config: ExpertsConfig, hidden: int, dtype: str) -> None:
        router, prefix = config.router, f"{name}.{config.router.name}"
        rows = {f"{prefix}.weight": (config.count, hidden)}
        rows |= {f"{name}.shared_expert_gate.weight": (1, hidden)} if config.shared_gate else {}
        has_bias = router.scoring == "sigmoid"
        dtype = "float32" if has_bias else dtype
        self.kernel = weight(rows, dtype)
        self.bias = (
            weight({f"{prefix}.e_score_correction_bias": (config.count,)}, "float32") if has_bias else None
        )
        self.shape = RouterShape(
            experts=config.count,
            chosen=config.chosen,
            hidden=hidden,
            weight_dtype=dtype,
            sigmoid=has_bias,
            renormalise=router.renormalise,
            gain=router.gain,
            groups=router.groups,
            chosen_groups=router.chosen_groups,
            shared_gate=config.shared_gate,
        )

    def __call__(self, x: Float[Array, "T hidden"], batch: ForwardBatch) -> Routing:
        """Padding goes to no expert, so none is read for its sake."""
        kernel, bias = self.kernel[...], None if self.bias is None else self.bias[...]
        live = _live(batch.rows, len(x))
        routing: Routing = batch.kernels(select_experts.OP, self.shape)(kernel, bias, x, live, self.shape)
        return routing


def _live(rows: Rows, tokens: int) -> Int[Array, "T"]:
    """0 for padding. Where each row is one token, the rows' lengths say that with no launch."""
    if rows.decode_only and rows.window == 1 and len(rows.lengths) == tokens:
        return rows.lengths
    return locate_tokens(rows, tokens).live.astype(jnp.int32)


class MixtureOfExperts(Layer):
    def __init__(self, layer: str, config: ExpertsConfig, hidden: int, formats: Formats) -> None:
        self.config, self.layout, self.hidden = config, formats.layout, hidden
        name, form, width = f"{layer}.{config.name}", config.form, config.latent_size or hidden
        inner = Axis("expert channels", config.size)
        experts = self.experts = Axis("experts", config.count)
        # The shared expert's gate is a row of the router, unless an adapter may change it.
        is_apart, plain = config.shared_gate and formats.lora, dataclasses.replace(formats, quantisation=None)
        self.shared_gate = Linear(hidden, {f"{name}.shared_expert_gate": 1}, plain) if is_apart else None
        routed = dataclasses.replace(config, shared_gate=False) if is_apart else config
        self.router = Router(name, routed, hidden, formats.dtype)
        self.shared = Mlp(layer, config.shared, hidden, formats) if config.shared else None
        if config.latent_size:
            self.narrow = Linear(hidden, {f"{name}.fc1_latent_proj": width}, formats)
            self.widen = Linear(width, {f"{name}.fc2_latent_proj": hidden}, formats)

        def matrices(
            stacked: str, apart: tuple[str, ...], whole: Extent, each: Extent, inputs: Extent
        ) -> Matrices:
            spellings: tuple[Spelling, ...] = (
                ((f"{name}.{stacked}", (experts, whole, inputs)),),
                tuple((f"{name}.experts.*.{part}.weight", (experts, each, inputs)) for part in apart),
            )
            fused = f"{name}.{stacked.removesuffix('.weight')}"
            scheme, *others = {formats.scheme(f"{name}.experts.0.{part}", fused) for part in apart}
            if others:
                where = name.format(body=formats.bodies[0], layer=formats.layer)
                raise ValueError(
                    f"In {where}.experts, {' and '.join(apart)} are quantised differently, which is not "
                    "supported for experts."
                )
            return Matrices(WeightSource(spellings, formats.layout, joined=1), formats.dtype, scheme)

        self.gate_up = matrices(config.stacked[0], form.inputs, input_rows(form, inner, 1), inner, width)
        self.down = matrices(config.stacked[1], (form.output,), width, width, inner)
        gate_up, down = (dataclasses.replace(each.shape, groups=1) for each in (self.gate_up, self.down))
        is_alike = self.shared is not None and self.shared.shape == MlpShape(gate_up, down, form.limit)
        joins = is_alike and not config.latent_size and not self.layout.mesh_axes(experts.name)
        self.shape = MlpShape(self.gate_up.shape, self.down.shape, form.limit, config.chosen, shared=joins)
        """A shared expert that is just like the others, and takes the same tokens, joins their op."""
        if self.shared and joins:
            self.shared.gate_up.is_called = self.shared.down.is_called = False

    def ops(self) -> list[Use]:
        apart = self.shared.ops() if self.shared and not self.shape.shared else []
        return [(select_experts.OP, self.router.shape), (grouped_mlp.OP, self.shape), *apart]

    def scratch(self, tokens: int, platform: str) -> int:
        """Every choice has a row, whichever device holds its expert.

        A GPU pads each expert's rows to whole tiles, and a TPU gathers the rows before it sums them.
        """
        ranks, down = self.layout.data if self.layout.expert_parallel else 1, self.down.shape
        row = (1 + (platform == "tpu")) * self.hidden + self.gate_up.shape.outputs + down.inputs
        routed = tokens * ranks * self.config.chosen * row
        if platform == "gpu":
            rows = TiledRows(tokens * ranks, self.config.chosen, down.groups, self.shape.shared).count
            inner = (1 + down.is_four_bit) * down.inputs  # Hopper copies them into the nibbles' order
            routed = max(routed, rows * (down.outputs + inner))
        routed += 2 * tokens * (ranks - 1) * self.hidden
        return max(routed, self.shared.scratch(tokens, platform) if self.shared else 0)

    def __call__(self, given: SublayerInput, batch: ForwardBatch) -> Float[Array, "T hidden"]:
        x, kernels = given.normed, batch.kernels
        routing = self.router(x, batch)
        if self.shared_gate:
            routing = routing._replace(
                shared_weights=jax.nn.sigmoid(self.shared_gate.partial(x, kernels)[:, 0])
            )
        if self.shared and self.shape.shared:
            if self.layout.tensor == 1:
                return self._experts(kernels, x, routing, self.shared.operand(), given.residual)
            out = self._experts(kernels, x, routing, self.shared.operand())
        else:
            out = self._routed(x, routing, kernels)
            if self.shared:
                out += routing.gated(self.shared.partial(x, kernels))
        return added(given.residual, self.layout.total(out.astype(x.dtype)))

    def _routed(self, x: Float[Array, "T hidden"], routing: Routing, kernels: Kernels) -> Array:
        """What this device's routed experts add."""
        tokens = self.narrow(x, kernels) if self.config.latent_size else x
        tokens, chosen, weights = map(self.layout.for_experts, (tokens, routing.chosen, routing.weights))
        held = Routing(chosen - self.layout.first(self.experts), weights)
        out = self.layout.from_experts(self._experts(kernels, tokens, held))
        return self.widen.partial(out, kernels) if self.config.latent_size else out

    def _experts(
        self,
        kernels: Kernels,
        x: Array,
        routing: Routing,
        shared: Mlps | None = None,
        residual: Array | None = None,
    ) -> Array:
        form = self.config.form
        mlps = Mlps(self.gate_up.operand(), self.down.operand(), Nonlinearity(form.gated, form.limit))
        out: Array = kernels(grouped_mlp.OP, self.shape)(mlps, x, routing, shared, residual)
        return out


def feed_forward(
    layer: str, config: MlpConfig | ExpertsConfig, hidden: int, formats: Formats
) -> Mlp | MixtureOfExperts:
    if isinstance(config, MlpConfig):
        return Mlp(layer, config, hidden, formats)
    return MixtureOfExperts(layer, config, hidden, formats)
