"""The table of compiled programs. Compiling, warming up, running, many hosts and `plan` all read it.

To add a program, write its function, give it an entry here, and launch it with a `ProgramCall`.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from hybridserve.cache.transfers import CHUNK
from hybridserve.runner import images, portable, programs
from hybridserve.runner.batch import SamplerKind
from hybridserve.runner.packing import COMMITS_AT_ONCE, PLACEMENTS_AT_ONCE, new_request_size
from hybridserve.runner.portable import KINDS
from hybridserve.runner.state import Shapes

type Variant = tuple[int, ...]
"""Tells apart the compilations of one function. It is all integers, so that other hosts can be sent it."""

type ProgramKey = tuple[str, Variant]
"""One compilation: a name in `PROGRAMS`, and a variant."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Program:
    """A function to compile, called as `function(*takes, upload, optional, arrays, **static)`.

    It returns the arrays that it `donates`, in their order, and then its results for the host.
    `upload`, `optional`, `arrays` and `static` are functions of the `Shapes` and of a variant's integers.
    """

    function: Callable[..., tuple[Any, ...]]
    takes: tuple[str, ...]
    """Attributes of `DeviceState`. A module comes first."""
    donates: tuple[str, ...] = ()
    """Those of `takes` that it updates in place, in the same order."""
    upload: Callable[..., tuple[int, ...]] | None = None
    """The shape of the int32 array that the host sends each rank with a call."""
    optional: Callable[..., tuple[int, ...]] | None = None
    """The same for an array that few calls need. The others get one of -1 that stays on the devices."""
    arrays: Callable[..., tuple[Any, ...]] | None = None
    """The shapes of further arrays from the host, which every device gets whole."""
    static: Callable[..., dict[str, Any]] = lambda *_: {}
    variants: Callable[[Shapes], Sequence[Variant]] = lambda _: [()]
    """All that an engine may call, with the largest last. There are none if it has no use for the program."""
    last_covers_all: bool = False
    """Whether the last variant can stand in for any other. If so, serving starts without the others."""
    results_by_rank: bool = True
    """If not, its results are the same on every device, or are never read, so they are not gathered."""
    xla_options: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict)
    """By how the device's kind begins."""
    launch_bound: Callable[..., bool] = lambda *_: False
    """Whether a variant's kernels are so short that launching them limits its speed."""
    for_tiers: bool = False
    """Whether only an engine with tiers warms it up."""
    in_plan: Callable[[Shapes], bool] = lambda _: True
    """Whether it may need the most scratch memory in a step of text, so that `plan --compile` compiles it."""


def _never(_: Shapes) -> bool:
    return False


def _transfer_variants(shapes: Shapes) -> list[Variant]:
    return [(index,) for index, kind in enumerate(KINDS) if shapes.fields[kind]]


def _transfer_static(shapes: Shapes, kind: int) -> dict[str, Any]:
    return {"fields": shapes.fields[KINDS[kind]], "layout": shapes.layout}


PROGRAMS: dict[str, Program] = {
    "forward": Program(
        function=programs.forward,
        takes=("model", "pools", "table", "request_slots", "hidden", "adapters"),
        donates=("pools", "table", "request_slots", "hidden"),
        upload=lambda s, *variant: (s.buckets.named(*variant).packed_size,),
        static=lambda s, *variant: {"bucket": s.buckets.named(*variant), "kernels": s.kernels},
        variants=lambda s: [bucket.variant for bucket in s.buckets.all()],
        launch_bound=lambda s, *variant: s.buckets.named(*variant).decode_only,
        last_covers_all=True,
        results_by_rank=False,
    ),
    "encode_image": Program(
        function=images.encode,
        takes=("tower", "held_image"),
        donates=("held_image",),
        upload=lambda s, tokens: images.upload_shape(s.model.vision, tokens),
        static=lambda s, _: {"kernels": s.kernels},
        variants=lambda s: [(tokens,) for tokens in s.buckets.image_sizes()],
        last_covers_all=True,
        in_plan=_never,
    ),
    "place_image": Program(
        function=images.place,
        takes=("vectors", "held_image"),
        donates=("vectors",),
        upload=lambda _: (3,),
        variants=lambda s: [()] if s.buckets.max_image_tokens else [],
        in_plan=_never,
    ),
    "sample": Program(
        function=programs.sample,
        takes=("model", "request_slots", "seen", "hidden"),
        donates=("request_slots", "seen"),
        optional=lambda s, rows, _: s.mask_shape(rows),  # -1 allows every token
        static=lambda s, rows, kind: {
            "rows": rows,
            "sampler_kind": SamplerKind(kind),
            "kernels": s.kernels,
            "processed_logprobs": s.logprobs_mode == "processed_logprobs",
        },
        variants=lambda s: s.buckets.samplers(),
        last_covers_all=True,
    ),
    "score_prompt": Program(
        function=programs.score_prompt,
        takes=("model", "hidden"),
        upload=lambda _: (2, programs.SCORED_AT_ONCE),
        static=lambda s: {"kernels": s.kernels},
        in_plan=lambda s: s.buckets.max_rows < programs.SCORED_AT_ONCE,  # otherwise the sampler needs more
    ),
    "propose": Program(
        function=programs.propose,
        takes=("model", "pools", "request_slots", "table", "seen", "hidden"),
        donates=("pools", "request_slots"),
        static=lambda s, rows, kind: {"rows": rows, "sampler_kind": SamplerKind(kind), "kernels": s.kernels},
        variants=lambda s: s.buckets.samplers() if s.model.drafts else [],
        last_covers_all=True,
        # A tpu7x would copy each weight that a drafter's loop reads into taller tiles, on every step.
        xla_options={"TPU7": {"xla_tpu_control_large_2nd_minor_layout_for_x16": "false"}},
    ),
    "commit": Program(
        function=programs.commit,
        takes=("model", "pools"),
        donates=("pools",),
        upload=lambda _: (3, COMMITS_AT_ONCE),
        static=lambda s: {"kernels": s.kernels},
        variants=lambda s: [()] if s.model.drafts and s.sizes.num_slots else [],
    ),
    "add_request": Program(
        function=programs.add_request,
        takes=("pages", "table", "request_slots", "seen"),
        donates=("pages", "table", "request_slots", "seen"),
        upload=lambda s: (new_request_size(len(s.model.paged_groups), s.sizes.max_pages),),
        optional=lambda s: (s.vocab_size,),
        static=lambda s: {"groups": s.paged_groups},
        in_plan=_never,
    ),
    "load_adapter": Program(
        function=programs.load_adapter,
        takes=("adapters",),
        donates=("adapters",),
        upload=lambda _: (1,),
        arrays=lambda s: (jax.ShapeDtypeStruct((s.lora.packed_size,), s.lora.dtype, sharding=s.everywhere),),
        static=lambda s: {"layout": s.lora},
        variants=lambda s: [()] if s.lora else [],
        in_plan=_never,
    ),
    "assign_adapter": Program(
        function=programs.assign_adapter,
        takes=("request_adapters",),
        donates=("request_adapters",),
        upload=lambda _: (2,),
        variants=lambda s: [()] if s.lora else [],
        in_plan=_never,
    ),
    "place_states": Program(
        function=programs.place_states,
        takes=("slot_pages",),
        donates=("slot_pages",),
        upload=lambda s: (PLACEMENTS_AT_ONCE, 1 + s.sizes.state_pages),
        variants=lambda s: [()] if s.sizes.state_pages else [],
        in_plan=_never,
    ),
    "read": Program(
        function=portable.read,
        takes=("pools",),
        upload=lambda s, kind: s.units_shape(KINDS[kind]),
        static=_transfer_static,
        variants=_transfer_variants,
        results_by_rank=False,
        for_tiers=True,
        in_plan=_never,
    ),
    "write": Program(
        function=portable.write,
        takes=("pools",),
        donates=("pools",),
        upload=lambda s, kind: s.units_shape(KINDS[kind]),
        arrays=lambda s, kind: tuple(
            jax.ShapeDtypeStruct(field.shape(CHUNK), field.cache.dtype, sharding=s.everywhere)
            for field in s.fields[KINDS[kind]]
        ),
        static=_transfer_static,
        variants=_transfer_variants,
        for_tiers=True,
        in_plan=_never,
    ),
}
