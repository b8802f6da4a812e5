import gc
import os
import sys
import time
from pathlib import Path

import pytest

# Without these, libtpu asks a cloud metadata server what machine it is on.
if os.environ.setdefault("JAX_PLATFORMS", "cpu") == "cpu":
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost", TPU_ACCELERATOR_TYPE="v6e-8")
    os.environ["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"  # several test processes compile, and none holds a chip

# Compiling is nearly all of the tests' time. Unoptimised code halves it, and a store on disk lets
# test processes share it.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 " + os.environ.get("XLA_FLAGS", "")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parent.parent / ".cache" / "programs"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")

# The matrices are tiny, and BLAS's idle threads spin on the core that the other test process needs.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

gc.set_threshold(50_000, 20, 50)  # tracing makes many objects, and few of them are garbage

MAPS = Path("/proc/self/maps")
MOST_MAPS = 35_000
"""Each compiled CPU kernel takes a few memory maps, and Linux allows a process 65,530."""
COUNT_MAPS_EVERY = 2
"""Seconds of CPU time. Counting them takes longer than most tests do."""
_maps_counted_at = 0.0


def pytest_addoption(parser):
    parser.addoption(
        "--without-tpu-compiler",
        action="store_true",
        help="Skip, rather than fail, the cases that need libtpu.",
    )


def pytest_collection_finish():
    gc.freeze()  # so that no later collection walks the imported modules


@pytest.fixture(autouse=True, scope="session")
def _no_secrets_of_the_user(tmp_path_factory):
    """Tests make a host key of their own, and send no server the keys that are set in this shell."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        for name in "HYBRIDSERVE_REDIS_PASSWORD", "VLLM_API_KEY":
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(autouse=True)
def _skip_tpu_compiles(request, monkeypatch):
    if request.config.option.without_tpu_compiler and request.node.get_closest_marker("compile"):
        from hybridserve.tools.plan import deviceless

        require = deviceless.require_compiler
        monkeypatch.setattr(
            deviceless,
            "require_compiler",
            lambda chip: pytest.skip("libtpu is not installed") if chip.platform == "tpu" else require(chip),
        )


def _too_many_maps():
    global _maps_counted_at
    if time.process_time() < _maps_counted_at + COUNT_MAPS_EVERY or not MAPS.exists():
        return False
    _maps_counted_at = time.process_time()
    return MAPS.read_bytes().count(b"\n") > MOST_MAPS


@pytest.fixture(autouse=True)
def _close_engines():
    yield
    if engines := sys.modules.get("tests.engines"):  # imported only by the tests that need jax
        engines.close_all()
    if (jax := sys.modules.get("jax")) and _too_many_maps():
        if engines:
            engines.drop_programs()
        jax.clear_caches()
        gc.collect()
