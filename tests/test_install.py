"""What an install takes: versions within tested bounds, and the CUDA build that the driver can use."""

import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
NEEDS = [
    *PROJECT["dependencies"],
    *(need for extra in PROJECT["optional-dependencies"].values() for need in extra),
]
PINS = [Requirement(line) for line in (ROOT / "constraints.txt").read_text().splitlines()]

NVIDIA_SMI = """#!/bin/sh
case $1 in
  -L) echo "GPU 0: NVIDIA" ;;
  *driver_version) echo {driver}; echo {driver} ;;
  *compute_cap) echo 12.0; echo {capability} ;;
esac
"""
PYTHON = """#!/bin/sh
echo "$*" >>{log}
if [ "$2" = venv ]; then rm -rf "$4"; mkdir -p "$4/bin"; cp "$0" "$4/bin/python"; fi
"""


def test_each_dependency_is_bounded_on_both_sides_around_its_pin():
    for need in map(Requirement, NEEDS):
        assert {bound.operator for bound in need.specifier} == {">=", "<"}, need
        pins = [pin for pin in PINS if pin.name == canonicalize_name(need.name)]
        assert pins and all(exact.version in need.specifier for pin in pins for exact in pin.specifier), need


@pytest.fixture
def install(tmp_path):
    """Runs the real script on a machine whose nvidia-smi and Python only pretend."""
    (tmp_path / "scripts").mkdir()
    for name in "scripts/environment.sh", "pyproject.toml", "constraints.txt":
        shutil.copy(ROOT / name, tmp_path / name)

    def run(driver, capability="9.0", **variables):
        (log := tmp_path / "log").write_text("")
        for name, script in ("nvidia-smi", NVIDIA_SMI), ("python3.12", PYTHON):
            (tmp_path / name).write_text(script.format(driver=driver, capability=capability, log=log))
            (tmp_path / name).chmod(0o755)
        command = ["bash", "-euo", "pipefail", "-c", "source scripts/environment.sh; ensure_venv"]
        variables["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        return done, log.read_text()

    return run


@pytest.mark.parametrize(
    ("driver", "capability", "extra"),
    [
        ("580.65.06", "7.5", "cuda"),
        ("1000.1", "10.0", "cuda"),
        ("575.57.08", "9.0", "cuda12"),
        ("525.60.13", "8.0", "cuda12"),
        ("580.65.06", "7.0", "cuda12"),
    ],
)
def test_the_build_is_one_that_the_driver_and_every_gpu_can_use(install, driver, capability, extra):
    done, commands = install(driver, capability)
    assert done.returncode == 0 and f"--editable .[{extra}]\n" in commands
    assert extra in PROJECT["optional-dependencies"]


def test_a_driver_too_old_for_any_build_is_named(install):
    done, commands = install("470.256.02")
    assert done.returncode == 1 and "525 or later" in done.stderr and "470.256.02" in done.stderr
    assert "install" not in commands
    assert "--editable .\n" in install("470.256.02", JAX_PLATFORMS="cpu")[1]


def test_a_new_driver_replaces_the_other_build(install):
    install("550.54.15")
    assert install("570.86.15")[1] == ""
    commands = install("580.65.06")[1]
    assert "venv --clear" in commands and "--editable .[cuda]\n" in commands
