"""The table of tile sizes, its tuning, and every size that it may hold."""

import dataclasses
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from hybridserve.pallas_kernels import causal_conv, grouped_matmul
from hybridserve.pallas_kernels.common import shapes, tiles
from hybridserve.pallas_kernels.common.dispatch import KernelChoice, choose_kernels
from hybridserve.pallas_kernels.common.examples import DECODES, MIXED
from hybridserve.pallas_kernels.common.op import Backend
from hybridserve.pallas_kernels.common.shapes import ConvShape, MatmulShape
from scripts import tune_tiles
from scripts.device.machine import Machine
from tests.pallas_kernels.cases import FAMILY, delta_inputs, shapes_for
from tests.pallas_kernels.checks import assert_matches_reference
from tests.pallas_kernels.test_dispatch import gpu

CONV = ConvShape(delta_inputs(16, 32), 4, "bfloat16")


@pytest.fixture
def table(tmp_path, monkeypatch):
    (copy := tmp_path / "tiles.json").write_bytes(tiles.TABLE.read_bytes())
    monkeypatch.setattr(tiles, "TABLE", copy)


def served(shape, kind="NVIDIA"):
    checked, device = [], gpu("9.0")
    device.device_kind = kind
    (choice,) = choose_kernels(
        [(causal_conv.OP, shape)], "auto", device, lambda *c: checked.append(c[1])
    ).choices
    assert checked == [choice.backend]
    return choice.backend.tiles


def test_an_entry_serves_its_own_device_and_shape_alone(table):
    tiles.record(tiles.TABLE, "NVIDIA", "causal_conv", CONV, (("tile_tokens", 16),))
    assert served(CONV) == (("tile_tokens", 16),)
    assert served(CONV, "another") == served(dataclasses.replace(CONV, inputs=delta_inputs(2, 4))) == ()


def test_every_entry_of_our_table_still_names_a_shape():
    """A shape that gains a field no longer finds its entries, and nothing else would say so."""
    ours = json.loads(tiles.TABLE.read_text())
    ops = [op for part in ("devices", "xla") for ops in ours.get(part, {}).values() for op in ops.values()]
    keys = [key for op in ops for key in op]
    assert [repr(eval(key, dict(vars(shapes)))) for key in keys] == keys


def test_a_size_that_the_kernel_does_not_offer_is_refused(table):
    tiles.record(tiles.TABLE, "NVIDIA", "causal_conv", CONV, (("tile_tokens", 5),))
    with pytest.raises(ValueError, match=r"tiles\.json gives causal_conv a tile_tokens of 5"):
        served(CONV)


@pytest.mark.parametrize(
    ("ratios", "wrong", "kept"),
    [({4: 0.6, 16: 0.5}, 16, 4), ({4: 0.9, 16: 0.5}, None, 16), ({4: 0.99}, None, None)],
    ids=["fastest but wrong", "fastest", "noise, and one that does not compile"],
)
def test_tuning_keeps_the_fastest_size_that_is_right(ratios, wrong, kept, monkeypatch, tmp_path):
    class Timer:
        def __init__(self, *_):
            self.compile = lambda tiled: ratios[tiled.tiles[0][1]]

        def seconds(self, backends):
            return [1, *map(self.compile, backends[1:])]

    monkeypatch.setattr(tune_tiles, "problem_with", lambda _, tiled, __: "no" * (tiled.tiles[0][1] == wrong))
    monkeypatch.setattr(tune_tiles, "OpTimer", Timer)
    machine, ours = Machine(gpu("9.0"), tmp_path), tiles.TABLE.read_bytes()
    tune_tiles.tune(machine, KernelChoice(causal_conv.OP, CONV, Backend("gpu")), machine.table)
    assert tiles.TABLE.read_bytes() == ours
    monkeypatch.setattr(tiles, "TABLE", machine.table)
    assert dict(served(CONV, machine.device.device_kind)).get("tile_tokens") == kept


def test_an_xla_form_that_was_faster_serves_and_says_why_unless_the_kernel_is_named(table):
    def choice(wanted):
        return choose_kernels([(causal_conv.OP, CONV)], wanted, device, lambda *_: None).choices[0]

    device = gpu("9.0")
    entry = tiles.TABLE, device.device_kind, "causal_conv", CONV
    tiles.record_size(*entry, "tile_tokens", 16)
    tiles.record_xla(*entry, "it was faster")
    assert choice("auto") == KernelChoice(causal_conv.OP, CONV, Backend("xla"), "it was faster")
    assert choice("gpu").backend == Backend("gpu", tiles=(("tile_tokens", 16),))
    assert (
        Machine(device, tiles.TABLE.parent).kernels([(causal_conv.OP, CONV)]).choices[0].backend.name == "gpu"
    )
    tiles.record_xla(*entry, None)
    assert choice("auto") == choice("gpu")


def test_processes_that_tune_at_once_lose_no_entry(tmp_path):
    def record(size):
        tiles.record_size(tmp_path / "tiles.json", "NVIDIA", "causal_conv", CONV, f"size{size}", size)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(record, range(40)))
    written = json.loads((tmp_path / "tiles.json").read_text())
    assert len(written["devices"]["NVIDIA"]["causal_conv"][repr(CONV)]) == 40


def other_sizes():
    by_op = {op: shapes_for(op) for op in FAMILY}
    by_op[grouped_matmul.OP] = {"wide": MatmulShape(4, 256, 128, "bfloat16", "bfloat16", None)}
    for (op, by_name), backend in itertools.product(by_op.items(), ("gpu", "tpu")):
        for name, (_, *sizes) in op.tile_candidates(backend).items():
            shape = next(shape for label, shape in by_name.items() if label.startswith("wide"))
            if name == "unpacked_rows":
                shape = dataclasses.replace(shape, weight_dtype="uint4", block=(1, 32))
            for size in sizes:
                tiled = Backend(backend, True, ((name, size),))
                yield pytest.param(op, tiled, shape, id=f"{op.name}-{backend}-{name}-{size}")


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(("op", "backend", "shape"), list(other_sizes()))
def test_every_size_matches_the_reference(op, backend, shape, capfd):
    assert_matches_reference(op, backend, shape, MIXED if "prefill" in op.serves else DECODES, capfd)
