"""What is decided about a GPU's pinned memory. The GPU is a stand-in; the caps are from XLA's source."""

import os
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
from flax import nnx

from hybridserve.models.sharding import Layout
from hybridserve.models.weights import WeightSource, weight_from
from hybridserve.options import EngineOptions
from hybridserve.runner.transfers import DeviceMover
from hybridserve.setup import devices as device
from hybridserve.setup import memory
from hybridserve.tiers.tiers import Tiers

CAP, PREALLOCATE = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE"
GIB = 1 << 30
ENTRY = np.arange(4)


@pytest.fixture(autouse=True)
def _clean_environment():
    kept = {name: value for name, value in os.environ.items() if name not in (CAP, PREALLOCATE)}
    with mock.patch.dict(os.environ, kept, clear=True):
        yield


@pytest.fixture
def pin(monkeypatch):
    monkeypatch.setattr(jax.sharding, "make_single_device_sharding", mock.Mock())
    with mock.patch.object(jax, "device_put") as device_put:
        yield device_put


class WithTable(nnx.Module):
    drafter = None

    def __init__(self, gib):
        self.table = weight_from(WeightSource(((("table", (gib, GIB)),),), Layout(), on_host=True), "int8")


def mover_of_tier(gib, table=0, platform="gpu"):
    mesh = SimpleNamespace(local_devices=[SimpleNamespace(platform=platform)])
    mover = DeviceMover(SimpleNamespace(mesh=mesh, model=WithTable(table), shapes=mock.Mock()))
    Tiers(
        mover, [b""], None, host_bytes=gib * GIB, page_size=16, stateless=False, tokens_per_step=1, timeout=1
    )
    return mover


@pytest.mark.parametrize(
    ("ram", "started", "variables", "cap"),
    [
        (1024, False, {}, "768"),
        (32, False, {}, "64"),
        (1024, False, {PREALLOCATE: "false"}, "768"),
        (1024, False, {CAP: "10"}, "10"),
        (1024, False, {PREALLOCATE: "True"}, None),  # XLA would take all of it at once, for each GPU
        (1024, True, {}, None),
    ],
)
def test_the_cap_is_raised_to_suit_the_machine_before_jax_starts(ram, started, variables, cap, monkeypatch):
    os.environ.update(variables)
    seen, devices = [], jax.local_devices()
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": GIB, "SC_PHYS_PAGES": ram}.get)
    monkeypatch.setattr("hybridserve.utils.host_memory._cgroup_limits", list)
    monkeypatch.setattr(device.xla_bridge, "backends_are_initialized", lambda: started)
    monkeypatch.setattr(jax, "local_devices", lambda: seen.append(os.environ.get(CAP)) or devices)
    device.claim_device(0.9)
    assert seen == [cap]


@pytest.mark.parametrize(
    ("tier", "table", "variables", "advice"),
    [
        (40, 0, {}, None),
        (100, 0, {}, 129),
        (100, 0, {CAP: "129"}, None),
        (100, 0, {CAP: "200.5"}, 129),
        (40, 30, {}, 84),
        (40, 0, {CAP: "32"}, 54),
        (40, 0, {PREALLOCATE: "1"}, 54),
    ],
)
def test_a_tier_is_pinned_only_if_it_fits_under_the_cap(tier, table, variables, advice, pin, caplog):
    os.environ.update(variables)
    kept = mover_of_tier(tier, table).keep(ENTRY)
    assert pin.called == (advice is None)
    if advice:
        np.testing.assert_array_equal(kept, ENTRY)
        assert f"set {CAP}={advice} before JAX starts" in caplog.text
    else:
        assert not caplog.text


def test_the_cap_does_not_bind_a_tpu(pin):
    mover_of_tier(100, platform="tpu").keep(ENTRY)
    pin.assert_called_once()


def test_running_out_of_pinned_memory_costs_no_entry(pin, caplog):
    mover = mover_of_tier(40)
    pin.side_effect = jax.errors.JaxRuntimeError("INTERNAL: something else")
    with pytest.raises(jax.errors.JaxRuntimeError):
        mover.keep(ENTRY)
    pin.side_effect = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of host memory")
    np.testing.assert_array_equal([mover.keep(ENTRY), mover.keep(ENTRY)], [ENTRY, ENTRY])
    assert (pin.call_count, caplog.text.count(CAP)) == (2, 1)


def test_an_ngram_table_over_the_cap_is_refused_at_start_up():
    gpu, options = SimpleNamespace(platform="gpu", memory_stats=dict), EngineOptions(kv_cache_memory_bytes=1)
    assert memory._device_budget(WithTable(50), None, options, gpu) == 1
    with pytest.raises(ValueError, match=rf"n-gram table needs 100.0 GiB .* set {CAP}=104"):
        memory._device_budget(WithTable(100), None, options, gpu)
