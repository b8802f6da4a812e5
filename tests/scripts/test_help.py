"""Few scripts run in the tests, so a rename in the package could break the others unnoticed."""

import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# The fixtures' recorders and two of the peers need torch or gguf.
SCRIPTS = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for pattern in ("*.py", "device/*.py", "peers/compare.py", "peers/time_xla_matmuls.py")
    for path in sorted((ROOT / "scripts").glob(pattern))
    if '__name__ == "__main__"' in path.read_text()
]


@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_imports_and_prints_its_help(script, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [script, "--help"])
    with pytest.raises(SystemExit) as ended:
        runpy.run_module(script, run_name="__main__")
    assert ended.value.code == 0 and capsys.readouterr().out.startswith("usage:")
