"""`hybridserve plan`, without the compilers."""

import dataclasses
import json
import os
import re
import shlex
import sys
from types import SimpleNamespace

import jax
import pytest

from hybridserve.cli import main
from hybridserve.models.families import read_config
from hybridserve.options import EngineOptions
from hybridserve.pallas_kernels.common.dispatch import Kernels
from hybridserve.runner.state import Shapes
from hybridserve.setup.devices import mesh_of
from hybridserve.setup.memory import plan_sizes, unit_bytes
from hybridserve.tools.plan import deviceless, roofline
from hybridserve.tools.plan.chips import CHIPS
from hybridserve.tools.plan.fit import make_plan, smallest_slice
from hybridserve.tools.presets import PRESETS

SMALL, LARGE = "qwen3.5-4b", "qwen3.5-397b-a17b-fp8"
MTP = {"method": "mtp", "num_speculative_tokens": 2}
GIB = 1 << 30


def shallow(preset, **changes):
    return PRESETS[preset] | {"num_hidden_layers": 4, "layer_types": None} | changes


def planned(raw, chip, **options):
    return make_plan(read_config(raw), EngineOptions(**options), CHIPS[chip])


@pytest.fixture
def plan(monkeypatch, capsys):
    """Returns the exit code, and all that was printed."""

    def run(line):
        monkeypatch.setattr(sys, "argv", ["hybridserve", "plan", *shlex.split(line)])
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, "".join(capsys.readouterr())

    return run


def test_the_4b_with_mtp_and_10000_tokens_fits_a_16_gb_card(plan):
    code, out = plan(f"{SMALL} --device l4 --device-memory 16 --speculative-algo NEXTN --max-model-len 10k")
    assert code == 0
    assert re.search(r"weights +8\.1 GiB", out)
    assert re.search(r"It fits\. Requests of 10,000 tokens at once: [1-9]", out)
    assert out.endswith("1 x l4\n")


@pytest.mark.parametrize(
    ("chip", "options", "tokens", "rows"),
    [
        ("h100", {}, 8192, 256),
        ("rtx4090", {"gpu_memory_utilization": 0.85}, 4096, 128),
        ("l4", {"gpu_memory_utilization": 0.82}, 2048, 64),
        ("l4", {"gpu_memory_utilization": 0.82, "max_num_batched_tokens": 3000}, 3000, 64),
        ("l4", {"gpu_memory_utilization": 0.82, "max_num_seqs": 900, "speculative_config": MTP}, 2700, 900),
    ],
)
def test_only_a_default_step_shrinks_where_the_weights_nearly_fill_the_device(chip, options, tokens, rows):
    buckets = planned(PRESETS["qwen3.5-9b"], chip, **options).sizes.buckets
    assert (buckets.max_tokens, buckets.max_rows) == (tokens, rows)


@pytest.mark.parametrize("card", ["rtx3090", "rtx4090", "l4 --gpu-memory-utilization 0.93"])
def test_the_27b_in_nvfp4_with_32000_tokens_fits_a_24_gb_card(plan, card):
    code, out = plan(f"qwen3.6-27b-nvfp4 --device {card} --kv-cache-dtype fp8 --max-model-len 32000")
    assert code == 0 and "It fits. Requests of 32,000 tokens at once: 1," in out


def test_a_request_too_long_is_told_the_longest_that_fits_and_only_flags_that_are_not_set(plan):
    line = "qwen3.5-0.8b --device 'RTX 3090' --device-memory 3 --max-num-seqs 1"
    code, out = plan(f"{line} --max-model-len 200000")
    assert code == 1 and "on 1 x rtx3090" in out and "and 1 request a step" in out
    assert "--kv-cache-dtype fp8" in out and "--gpu-memory-utilization" in out
    assert "It has no vision tower" in out and "leaves out the vision tower" not in out
    longest = int(re.search(r"--max-model-len (\d+)", out)[1])
    assert plan(f"{line} --max-model-len {longest}")[0] == 0
    assert plan(f"{line} --max-model-len 200000 --request-len {longest + 1}")[0] == 1
    code, out = plan(f"{line} --max-model-len 200000 --kv-cache-dtype fp8")
    assert code == 1 and "--kv-cache-dtype" not in out


def test_a_model_too_large_is_told_the_slice_that_holds_it_and_nothing_is_allocated(plan):
    before = {id(array) for array in jax.live_arrays()}
    code, out = plan(f"{LARGE} --device tpu7x --tp-size 2")
    assert code == 1
    assert "It does not fit. The weights (" in out
    assert out.endswith("tpu7x:2x2x1, with --tp-size 8\n")
    assert {id(array) for array in jax.live_arrays()} <= before


def test_a_config_file_and_its_folder_plan_alike(plan, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(shallow("qwen3.5-35b-a3b")))
    flags = "--device v6e --tp-size 2 --dp-size 4 --enable-expert-parallel -q int8 --request-len 100"
    (code, by_file), (_, by_folder) = (
        plan(f"{path} {flags}") for path in (tmp_path / "config.json", tmp_path)
    )
    assert code == 0
    assert by_file.replace("/config.json", "") == by_folder
    assert "v6e:2x4" in by_file and "at once: 1,024, limited by max_num_seqs" in by_file


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "plan needs a MODEL"),
        ("demo --device h1000", "h100"),
        ("demo --device-memory 0", "--device-memory"),
        ("demo --device-memory nan", "--device-memory"),
        ("demo --request-len 0", "--request-len"),
        ("demo --max-model-len 64 --request-len 65", "--request-len"),
        ("demo --tp-size 3", "cannot share"),
        ("demo --device v5e --dp-size 512", "no slice"),
        ("./nowhere/config.json", "Cannot read"),
    ],
)
def test_a_mistake_gets_one_sentence(plan, line, cause):
    code, out = plan(line)
    assert code == 2 and cause in out and out.count("\n") == 1


def test_compiling_without_the_compiler_names_its_package(plan, monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    code, out = plan("demo --device v6e --compile")
    assert code == 2 and "pip install libtpu" in out


def test_libtpu_is_told_to_ask_no_metadata_server_before_it_loads(monkeypatch):
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY", raising=False)
    monkeypatch.setattr(deviceless, "require_compiler", lambda chip: None)
    monkeypatch.setattr(deviceless, "_tpus", lambda topology: [(topology, os.getenv("TPU_SKIP_MDS_QUERY"))])
    assert deviceless.devices(CHIPS["v6e"], 1) == [("v6e:2x2", "1")]


@pytest.mark.parametrize(("chip", "claimed"), [("h20", 0.8), ("tpu7x", 1.0)])
def test_the_engine_makes_the_arrays_that_were_planned(monkeypatch, chip, claimed):
    layout = {"tensor_parallel_size": 2, "data_parallel_size": 4, "enable_expert_parallel": True}
    plan = planned(shallow(LARGE), chip, gpu_memory_utilization=0.8, speculative_config=MTP, **layout)
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.8")
    stats = {"bytes_limit": int(claimed * plan.chip.memory), "bytes_in_use": 0}
    device = SimpleNamespace(platform=plan.chip.platform, memory_stats=lambda: stats)
    sizes = plan_sizes(plan.model, read_config(shallow(LARGE)), plan.options, [device])
    assert sizes == plan.sizes

    shapes = Shapes(plan.model, sizes, Kernels(()), mesh_of(jax.devices(), plan.model.layout))
    masks = [shapes.array(*shapes.mask_shape(rows)) for rows in sizes.buckets.row_counts()]
    arrays = jax.tree.leaves((shapes.weights, shapes.state.pools, shapes.state.buffers, masks))
    held = sum(
        x.update(shape=x.sharding.shard_shape(x.shape), sharding=None).size * x.dtype.itemsize for x in arrays
    )
    assert held == pytest.approx(plan.footprint.total - plan.footprint.scratch, abs=1 << 20)
    assert plan.allowed - GIB < plan.footprint.total < plan.allowed


def test_a_tpus_pools_fill_whole_tiles():
    model = planned(shallow(SMALL, head_dim=32, linear_key_head_dim=64), "v6e").model
    plain, tiled = unit_bytes(model, "gpu"), unit_bytes(model, "tpu")
    assert tiled.page == 2 * plain.page
    assert tiled.state - plain.state == 3 * 32 * 128 * 64 * 4


def test_scratch_grows_with_the_ranks_whose_tokens_the_experts_serve():
    alone, together = (
        planned(shallow(LARGE), "h20", data_parallel_size=8, enable_expert_parallel=flag).footprint.scratch
        for flag in (False, True)
    )
    assert together > 8 * 8192 * 10 * 4096 * 2 > alone


def test_the_smallest_slice_deals_out_experts_that_it_cannot_slice():
    config, chip = read_config(shallow(LARGE)), dataclasses.replace(CHIPS["v5e"], memory=3 * GIB)
    options = EngineOptions(max_num_batched_tokens=256, max_num_seqs=4)
    layout = smallest_slice(config, options, chip, 1000).model.layout
    assert (layout.devices, layout.expert_parallel) == (16, True)
    assert smallest_slice(config, options, dataclasses.replace(chip, memory=GIB // 8), 1000) is None


def test_the_roofline_reads_only_the_chosen_experts():
    """The models' names say how many parameters a token uses, the embeddings among them."""
    plan = planned(PRESETS[LARGE], "h20", tensor_parallel_size=8)
    model, chip = plan.model, plan.chip
    one, many = (roofline.step_work(model, n, n, n, 0, 0) for n in (1, 10_000))
    assert 8 * sum(work.flops for work in one) / 2 == pytest.approx(17e9, rel=0.1)
    assert 8 * sum(work.bytes for work in many[:2]) == pytest.approx(397e9, rel=0.01)
    assert one[1].bytes / many[1].bytes == pytest.approx(10 / 512)
    read = sum(work.bytes for work in one)
    assert roofline.decode_rate(plan, 1, 1) == pytest.approx(chip.bytes_per_second / read, rel=0.01)
    assert roofline.decode_rate(plan, 64, 100_000) < roofline.decode_rate(plan, 64, 100) / 2


def test_the_roofline_counts_fp8_only_where_the_kernels_multiply_in_it():
    plans = (planned(shallow("qwen3.5-35b-a3b-fp8"), "h100", kernels=kernels) for kernels in ("auto", "xla"))
    in_fp8, widened = (roofline.prefill_rate(plan, 1024, 8192) for plan in plans)
    assert 1.2 * widened < in_fp8 < 2 * widened


@pytest.mark.parametrize(
    ("preset", "chip", "length", "requests"),
    [("qwen3.5-9b", "h100", 32_000, 46), ("qwen3.5-9b", "h100", 1000, 256), (SMALL, "l4", 262_144, 1)],
)
def test_one_budget_serves_long_requests_or_many_short_ones(preset, chip, length, requests):
    assert planned(PRESETS[preset], chip).requests(length) >= requests


def test_each_running_request_pays_for_its_state():
    plan = planned(PRESETS[SMALL], "l4", max_num_seqs=1024)
    state, token = 51_511_296, 32_768
    assert plan.requests(16) == pytest.approx(plan.footprint.cache / (state + 16 * token), rel=0.02)
