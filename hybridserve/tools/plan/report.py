"""Formats a plan for the terminal."""

import bisect
from collections.abc import Iterator

from hybridserve.setup.memory import describe_room, image_bytes, reserve_bytes
from hybridserve.tools.plan import roofline
from hybridserve.tools.plan.compiled import CompiledStep, collectives, kernel_calls
from hybridserve.tools.plan.fit import Footprint, MemoryPlan
from hybridserve.tools.presets import describe_preset, is_preset
from hybridserve.utils.console import size


def estimate(name: str, plan: MemoryPlan, length: int, smallest: MemoryPlan | None) -> Iterator[str]:
    chip, sizes, footprint = plan.chip, plan.sizes, plan.footprint
    yield f"{name} on {_slice(plan)}"
    if is_preset(name):
        yield describe_preset(name)
    yield f"\nMemory of each device, estimated; {size(plan.allowed)} of its {size(chip.memory)} may be used"
    for_each_rank = ", for each rank" * (plan.model.layout.data > 1)
    tokens, rows = sizes.buckets.max_tokens, sizes.buckets.max_rows
    notes = {
        "cache": describe_room(sizes) + for_each_rank,
        "scratch": f"for {tokens:,} token{'s' * (tokens > 1)} and {rows:,} request{'s' * (rows > 1)} a step",
        "total": f"and {size(reserve_bytes(plan.options))} is left free",
    }
    for part, nbytes in _parts(footprint).items():
        yield f"  {part:<9}{size(nbytes):>11}   {notes.get(part, '') if nbytes else ''}".rstrip()
    if for_images := image_bytes(plan.model, sizes, chip.platform):
        yield f"  {'images':<9}{size(for_images):>11}   besides; see max_image_tokens and language_model_only"

    yield ""
    if requests := plan.requests(length):
        limits = plan.limits(length)
        limit = min(limits, key=limits.__getitem__)
        yield f"It fits. Requests of {length:,} tokens at once: {requests:,}, limited by {limit}."
        yield from _rates(plan, requests, length)
    else:
        # The engine's refusal ends with options to look at, which the flags below replace.
        reason = (plan.refusal or f"Its cache holds no request of {length:,} tokens").partition("; ")[0]
        yield f"It does not fit. {reason}."
        if remedies := dict(_remedies(plan, length)):
            yield "These may help:"
            yield from (f"  {flag:<28}{effect}" for flag, effect in remedies.items())
    yield f"\nSmallest slice for one such request: {_slice(smallest) if smallest else 'none'}"


def comparison(plan: MemoryPlan, step: CompiledStep) -> Iterator[str]:
    width = max(map(len, ["Compiled", *step.programs]))
    yield f"\n{'Compiled':<{width + 2}}{'scratch':>11}{'code':>11}{'seconds':>9}{'kernels':>9}   collectives"
    for name, program in step.programs.items():
        found = ", ".join(f"{count} {op}" for op, count in collectives(program.compiled).items()) or "none"
        yield (
            f"  {name:<{width}}{size(program.scratch):>11}{size(program.code) if program.code else '-':>11}"
            f"{program.seconds:>9.0f}{kernel_calls(program.compiled):>9}   {found}"
        )
    for reason in dict.fromkeys(f"{c.op.name}: {c.reason}" for c in step.kernels.choices if c.reason):
        yield f"  XLA serves {reason}."

    yield f"\n{'Each device':<24}{'estimated':>11}{'compiled':>11}{'estimate':>10}"
    estimated = _parts(plan.footprint) | {"total without pools": plan.footprint.without_pools}
    compiled = _parts(step.footprint) | {"total without pools": step.footprint.without_pools}
    for part, nbytes in compiled.items():
        error = f"{estimated[part] / nbytes - 1:+.1%}" if nbytes else "-"
        yield f"  {part:<22}{size(estimated[part]):>11}{size(nbytes):>11}{error:>10}"
    total = step.footprint.total
    verdict = "fits" if total <= plan.allowed else "does NOT fit"
    yield f"\nAs compiled it {verdict}: {total:,} bytes, {total / plan.chip.memory:.3f} of the device."


def _remedies(plan: MemoryPlan, length: int) -> Iterator[tuple[str, str]]:
    """Yields the flags that make room on these devices, each with what it does."""
    model, options = plan.model, plan.options
    if plan.footprint.weights >= plan.chip.memory:
        return
    if longest := bisect.bisect_left(range(1, length), True, key=lambda n: not plan.requests(n)):
        yield f"--max-model-len {longest}", "the longest request that fits as it is"
    if options.kv_cache_memory_bytes:
        yield "--kv-cache-memory-bytes", f"it fixes the cache at {size(options.kv_cache_memory_bytes)}"
    if (share := options.gpu_memory_utilization) < 1:
        yield "--gpu-memory-utilization", f"above {share:g}, it lets the engine use more of the device"
    if model.vision:
        yield "--language-model-only", "leaves out the vision tower"
    if model.has_cache("paged") and not options.kv_cache_dtype.startswith("fp8"):
        yield "--kv-cache-dtype fp8", "stores keys and values in one byte each"


def _rates(plan: MemoryPlan, requests: int, length: int) -> Iterator[str]:
    rates = {f"decode, batch {n:,}": roofline.decode_rate(plan, n, length) for n in (1, requests)}
    rates["prefill"] = roofline.prefill_rate(plan, length, plan.sizes.buckets.max_tokens)
    yield f"\nTokens a second at the roofline, estimated{', without drafts' * bool(plan.model.drafts)}"
    for kind, rate in rates.items():
        yield f"  {kind:<22}{rate:>11,.0f}"


def _parts(footprint: Footprint) -> dict[str, int]:
    return footprint._asdict() | {"total": footprint.total}


def _slice(plan: MemoryPlan) -> str:
    layout = plan.model.layout
    flags = (
        f" --tp-size {layout.tensor}" * (layout.tensor > 1)
        + f" --dp-size {layout.data}" * (layout.data > 1)
        + " --enable-expert-parallel" * layout.expert_parallel
    )
    return plan.chip.slice_for(layout.devices) + (f", with{flags}" if flags else "")
