"""The folder of compiled programs stays within its size, unless it is the user's own."""

import os
from types import SimpleNamespace

import pytest

from hybridserve.setup import program_cache

USES = {"old-cache": (1, 1), "autotuned/old": (2, 2), "read-lately-cache": (9, 0), "new-cache": (5, 5)}
"""When each file was last read, and written."""


@pytest.fixture
def left_after_start(tmp_path, monkeypatch):
    """Fills a folder with twice its limit, and starts with these settings of JAX's."""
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


def test_the_programs_that_were_used_least_lately_go(left_after_start):
    assert left_after_start() == {"read-lately-cache", "new-cache"}


def test_a_folder_or_a_limit_that_the_user_gave_jax_is_left_to_it(left_after_start, tmp_path):
    assert left_after_start(folder=str(tmp_path)) == left_after_start(limit=1 << 40) == {*USES}


def test_files_that_another_process_deletes_meanwhile_are_no_error(left_after_start, monkeypatch):
    unlink = os.unlink
    with monkeypatch.context() as patched:
        patched.setattr(os, "unlink", lambda path: (unlink(path), unlink(path)))
        assert len(left_after_start()) == 2
