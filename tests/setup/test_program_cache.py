"""The folder of compiled programs stays within its size, unless it is the user's own."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from hybridserve.setup import program_cache

OLD, READ_LATELY, NEW = (f"jit_step-{digit * 64}-cache" for digit in "abc")
TUNING = "xla_gpu_per_fusion_autotune_cache_dir/old.textproto"
FOREIGN = {"model.safetensors", "pip-cache", f"other/{OLD}", "other/old.textproto"}
USES = {OLD: (1, 1), TUNING: (2, 2), READ_LATELY: (9, 0), NEW: (5, 5)} | dict.fromkeys(FOREIGN, (0, 0))
"""When each file was last read, and written."""


@pytest.fixture
def left_after_start(tmp_path, monkeypatch):
    """Fills a folder past its limit, and starts with these settings of JAX's."""
    for name, times in USES.items():
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.touch()
        os.truncate(path, program_cache.MOST_BYTES // 2)  # sparse
        os.utime(path, times)

    def start(folder=None, limit=-1):
        config = SimpleNamespace(jax_compilation_cache_dir=folder, jax_compilation_cache_max_size=limit)
        config.update = lambda name, value: setattr(config, name, value)
        monkeypatch.setattr(program_cache, "jax", SimpleNamespace(config=config))
        program_cache.use_program_cache(tmp_path)
        assert config.jax_compilation_cache_dir == str(tmp_path)
        return {name for name in USES if (tmp_path / name).exists()}

    return start


def test_the_programs_that_were_used_least_lately_go_and_other_files_stay(left_after_start):
    assert left_after_start() == {READ_LATELY, NEW, *FOREIGN}


def test_a_folder_or_a_limit_that_the_user_gave_jax_is_left_to_it(left_after_start, tmp_path):
    assert left_after_start(folder=str(tmp_path)) == left_after_start(limit=1 << 40) == {*USES}


def test_files_that_another_process_deletes_meanwhile_are_no_error(left_after_start, monkeypatch):
    unlink = os.unlink
    with monkeypatch.context() as patched:
        patched.setattr(os, "unlink", lambda path: (unlink(path), unlink(path)))
        assert left_after_start() == {READ_LATELY, NEW, *FOREIGN}


def test_the_names_that_jax_gives_its_programs_are_recognised(tmp_path):
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    program = "import jax; jax.jit(abs)(1)"
    subprocess.run([sys.executable, "-c", program], env=os.environ | settings, check=True)
    assert any(tmp_path.iterdir())
    program_cache.trim(tmp_path, 0)
    assert not any(tmp_path.iterdir())
