"""Compiles the step's programs from shapes alone, so it also serves a device that is not there.

A program takes its module as a list of weights, since flattening one takes longer than a GPU's step.
Every array but the weights holds the ranks' own arrays end to end, along its first dimension.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Compiled

from hybridserve.cache.transfers import CHUNK
from hybridserve.models.interface import Cache, Pools
from hybridserve.models.model import Model
from hybridserve.models.weights import weights_of
from hybridserve.pallas_kernels.common.dispatch import Kernels
from hybridserve.runner import images, portable, programs, request_state, sampling
from hybridserve.runner.packing import COMMITS_AT_ONCE, Bucket, Buckets
from hybridserve.runner.sampling import SamplerKind
from hybridserve.utils import console

_KEEP_TILES = {"xla_tpu_control_large_2nd_minor_layout_for_x16": "false"}
"""A tpu7x would copy each weight that a drafter's loop reads into taller tiles, on every step."""

_GPU_OPTIONS = {
    "xla_disable_hlo_passes": "rematerialization,dynamic-slice-annotator",
    "xla_gpu_enable_dynamic_slice_fusion": False,
}
"""The pools fill the device on purpose. To make room, XLA would repeat matmuls and reread their weights.

And it would fuse slices with kernels or turn them into copies, which need CUDA 12.9 to join a command buffer.
"""


@dataclasses.dataclass(frozen=True)
class Sizes:
    """Everything besides the model that decides the shapes of one rank's arrays."""

    num_pages: int
    page_size: int
    num_slots: int
    max_length: int
    buckets: Buckets

    @property
    def max_pages(self) -> int:
        """The page table's width. A TPU would copy a wide table on every step to fill its last 128 lanes."""
        pages = -(-self.max_length // self.page_size)
        return pages + -pages % 128 if pages > 128 else pages


class DeviceState(NamedTuple):
    pools: Pools
    table: Any
    request_slots: request_state.RequestSlots
    seen: Any
    hidden: programs.Hidden


class Compiler:
    def __init__(self, model: Model, sizes: Sizes, kernels: Kernels, mesh: Mesh) -> None:
        self.sizes, self.kernels, self.mesh, self._layout = sizes, kernels, mesh, model.layout
        self.by_rank = NamedSharding(mesh, PartitionSpec(self._layout.mesh_axes("requests") or None))
        self._model = self._abstract(model)
        self.everywhere = NamedSharding(mesh, PartitionSpec())
        self.fields = {kind: portable.fields_of(model, kind) for kind in portable.KINDS}
        self._compiled: dict[Any, Compiled] = {}
        self.xla_options: dict[str, Any] = (
            dict(_GPU_OPTIONS) if mesh.devices.flat[0].platform == "gpu" else {}
        )
        self.paged = [
            (layer, name)
            for layer, caches in enumerate(model.caches())
            for name, cache in caches.items()
            if cache.kind == "paged"
        ]
        self.state = self._state_shapes(model)

    @property
    def compilations(self) -> int:
        """Programs made ready so far, whether compiled or read back from disk."""
        return len(self._compiled)

    @property
    def weights(self) -> list[Any]:
        """Those on the devices."""
        return [x for x in jax.tree.leaves(self._model) if x.sharding.memory_kind != "pinned_host"]

    def forward(self, bucket: Bucket) -> Compiled:
        state = self.state
        args = (
            self._model,
            state.pools,
            state.table,
            state.request_slots,
            state.hidden,
            self._array(bucket.packed_size),
        )
        static = {"bucket": bucket, "kernels": self.kernels}
        return self._program(bucket, programs.forward, args, (1, 2, 3, 4), static, by_rank=False)

    def sample(self, rows: int, sampler_kind: SamplerKind) -> Compiled:
        state = self.state
        args = self._model, state.request_slots, state.seen, state.hidden, self.masks(rows)
        return self._program(
            (rows, sampler_kind), programs.sample, args, (1, 2), {"rows": rows, "sampler_kind": sampler_kind}
        )

    def mask_shape(self, rows: int) -> tuple[int, int, int]:
        """A bit for each token, at each place in each row's window."""
        return self.sizes.buckets.window, rows, -(-self.state.seen.shape[1] // 32)

    def masks(self, rows: int) -> Any:
        return self._array(*self.mask_shape(rows))

    def propose(self, rows: int, sampler_kind: SamplerKind) -> Compiled:
        pools, table, request_slots, seen, hidden = self.state
        args = self._model, pools, request_slots, table, seen, hidden
        static = {"rows": rows, "sampler_kind": sampler_kind, "kernels": self.kernels}
        options = _KEEP_TILES if self.mesh.devices.flat[0].device_kind.startswith("TPU7") else {}
        return self._program(
            ("propose", rows, sampler_kind), programs.propose, args, (1, 2), static, xla_options=options
        )

    def commit(self) -> Compiled:
        args = self._model, self.state.pools, self._array(3, COMMITS_AT_ONCE)
        return self._program("commit", programs.commit, args, (1,), {"kernels": self.kernels})

    def score_prompt(self) -> Compiled:
        args = self._model, self.state.hidden, self._array(2, programs.SCORED_AT_ONCE)
        return self._program("score_prompt", programs.score_prompt, args, (), {})

    def add_request(self) -> Compiled:
        pages = [self.state.pools[layer][name] for layer, name in self.paged]
        groups = tuple(self._model.paged_group(layer) for layer, _ in self.paged)
        packed = self._array(request_state.new_request_size(1 + self._model.sidecar, self.sizes.max_pages))
        args = pages, self.state.table, self.state.request_slots, packed
        return self._program("add_request", request_state.add_request, args, (0, 1, 2), {"groups": groups})

    def set_seen(self) -> Compiled:
        args = self.state.seen, self._array(1 + self.state.seen.shape[1])
        return self._program("set_seen", request_state.set_seen, args, (0,), {})

    def encode_image(self, tokens: int) -> Compiled:
        packed = self._array(*images.upload_shape(self._tower.config, tokens))
        args, static = (self._tower, self.held_image, packed), {"kernels": self.kernels}
        return self._program(("encode_image", tokens), images.encode, args, (1,), static)

    def place_image(self) -> Compiled:
        args = self.state.hidden.vectors, self.held_image, self._array(3)
        return self._program("place_image", images.place, args, (0,), {})

    @functools.cached_property
    def held_image(self) -> Any:
        vectors = self.state.hidden.vectors
        return self._array(self.sizes.buckets.max_image_tokens, vectors.shape[1], dtype=vectors.dtype)

    def read(self, kind: portable.PoolKind) -> Compiled:
        """Of a chunk's pages, or of one state."""
        args, static = (self.state.pools, self._array(*self.units_shape(kind))), self._portable(kind)
        return self._program(("read", kind), portable.read, args, (), static, by_rank=False)

    def write(self, kind: portable.PoolKind) -> Compiled:
        arrays = tuple(
            jax.ShapeDtypeStruct(field.shape(CHUNK), field.cache.dtype, sharding=self.everywhere)
            for field in self.fields[kind]
        )
        args = self.state.pools, self._array(*self.units_shape(kind)), arrays
        return self._program(("write", kind), portable.write, args, (0,), self._portable(kind))

    def units_shape(self, kind: portable.PoolKind) -> tuple[int, int]:
        """For each group: a rank, and then pages or a slot."""
        return (1 + self._model.sidecar, 1 + CHUNK // self.sizes.page_size) if kind == "paged" else (1, 2)

    def transfers(self) -> list[Callable[[], Compiled]]:
        kinds = [kind for kind, fields in self.fields.items() if fields]
        return [functools.partial(program, kind) for program in (self.read, self.write) for kind in kinds]

    def everything(self) -> list[Callable[[], Compiled]]:
        buckets = self.sizes.buckets
        forwards = [functools.partial(self.forward, bucket) for bucket in buckets.all()]
        speculates = self._model.drafts > 0
        samplers = [
            functools.partial(program, rows, sampler_kind)
            for program in ([self.sample, self.propose] if speculates else [self.sample])
            for rows in buckets.row_counts()
            for sampler_kind in SamplerKind
        ]
        commits = [self.commit] if speculates and self.sizes.num_slots else []
        towers = [functools.partial(self.encode_image, tokens) for tokens in buckets.image_sizes()]
        for_images: list[Callable[[], Compiled]] = [*towers, self.place_image] if towers else []
        return [
            *forwards,
            *for_images,
            *samplers,
            *commits,
            self.score_prompt,
            self.add_request,
            self.set_seen,
        ]

    @functools.cached_property
    def _tower(self) -> Any:
        return self._abstract(self._model.tower())

    def _abstract(self, module: nnx.Module) -> Any:
        return jax.tree.unflatten(jax.tree.structure(module), map(self._weight, weights_of(module)))

    def _portable(self, kind: portable.PoolKind) -> dict[str, Any]:
        return {"fields": self.fields[kind], "layout": self._layout}

    def _program(
        self,
        key: Any,
        function: Callable[..., Any],
        args: Any,
        donated: tuple[int, ...],
        static: dict[str, Any],
        *,
        by_rank: bool = True,
        xla_options: dict[str, str] | None = None,
    ) -> Compiled:
        """Unless its results are `by_rank`, they are the same on every device, or are never read."""
        if key not in self._compiled:
            program: Callable[..., Any] = functools.partial(function, **static)
            if isinstance(args[0], nnx.Module):
                weights, structure = jax.tree.flatten(args[0])
                program, args = functools.partial(_with_module, program, structure), (weights, *args[1:])
            program.__name__ = function.__name__  # for profiles
            kept = tuple(args[index] for index in donated)
            everywhere = (
                self._on_every_device(program, args, kept, by_rank) if self.mesh.size > 1 else program
            )
            lowered = jax.jit(everywhere, donate_argnums=donated).lower(*args)
            self._compiled[key] = lowered.compile(self.xla_options | (xla_options or {}) or None)
        return self._compiled[key]

    def _on_every_device(
        self, program: Callable[..., Any], args: Any, kept: Any, by_rank: bool
    ) -> Callable[..., Any]:
        """Results past the `kept` state are for the host, so every device gets all ranks'."""

        def on_one(*own: Any) -> Any:
            results = program(*own)
            state, rest = results[: len(kept)], results[len(kept) :]
            return state, jax.tree.map(
                lambda x: self._layout.joined(x, "requests"), rest
            ) if by_rank else rest

        @functools.wraps(program)
        def on_all(*whole: Any) -> Any:
            in_specs, out_specs = jax.tree.map(lambda x: x.sharding.spec, (args, kept))
            state, results = jax.shard_map(
                on_one,
                mesh=self.mesh,
                in_specs=in_specs,
                out_specs=(out_specs, PartitionSpec()),
                check_vma=False,
            )(*whole)
            return *state, *results

        return on_all

    def _weight(self, weight: nnx.Param) -> Any:
        sharding = weight.source.sharding(self.mesh)
        return jax.ShapeDtypeStruct(weight.source.global_shape, weight.get_value().dtype, sharding=sharding)

    def _pool(self, units: int, cache: Cache) -> Any:
        shape, spec = (
            [units * self._layout.data, *cache.shape],
            [*self.by_rank.spec, *[None] * len(cache.shape)],
        )
        if cache.divided:
            dimension, axis = cache.divided
            shape[1 + dimension] *= self._layout.shares(axis)
            spec[1 + dimension] = self._layout.mesh_axes(axis) or None
        return jax.ShapeDtypeStruct(
            shape, cache.dtype, sharding=NamedSharding(self.mesh, PartitionSpec(*spec))
        )

    def _array(self, length: int, *rest: int, dtype: Any = np.int32) -> Any:
        return jax.ShapeDtypeStruct((length * self._layout.data, *rest), dtype, sharding=self.by_rank)

    def _state_shapes(self, model: Model) -> DeviceState:
        sizes, array = self.sizes, self._array
        rows, embedding = sizes.buckets.max_rows, model.target.embedding
        vocab_size, hidden_size = embedding.vocab_size, embedding.hidden_size
        units = {"paged": sizes.num_pages, "state": sizes.num_slots, "request_slot": rows}
        return DeviceState(
            pools=[
                {name: self._pool(units[cache.kind], cache) for name, cache in caches.items()}
                for caches in model.caches()
            ],
            table=array((1 + model.sidecar) * rows, sizes.max_pages),
            request_slots=request_state.RequestSlots(
                computed=array(rows),
                window=array(rows, sizes.buckets.window),
                num_drafts=array(rows),
                accepted=array(rows),
                slot=array(rows),
                shift=array(rows),
                ended=array(rows, dtype=bool),
                settings=array(rows, sampling.WIDTH),
            ),
            seen=array(rows, vocab_size),
            hidden=programs.Hidden(
                array(sizes.buckets.max_tokens, hidden_size, dtype=embedding.dtype), array(rows), array(rows)
            ),
        )


def _with_module(program: Callable[..., Any], structure: Any, weights: list[Any], *args: Any) -> Any:
    return program(jax.tree.unflatten(structure, weights), *args)


_THREADS = 8


@contextlib.contextmanager
def compiling_meanwhile(compiler: Compiler, *, transfers: bool) -> Iterator[None]:
    """Compiling needs no weights, so the block can load them. Leaving it waits for the programs."""
    pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="hybridserve-compile")
    try:
        programs = list(map(pool.submit, compiler.everything() + compiler.transfers() * transfers))
        yield
        with console.progress("Compiling", len(programs)) as bar:
            for compiled in as_completed(programs):
                compiled.result()
                bar.update()
    finally:
        pool.shutdown(cancel_futures=True)  # after Ctrl-C or an error, the rest are not wanted
