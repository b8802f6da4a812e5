"""A converted checkpoint holds its source's numbers for any mesh, and loads only when it is whole."""

import hashlib
import json
import math
import resource
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
from typer.testing import CliRunner

from hybridserve import LLM
from hybridserve.cli import app
from hybridserve.evals import settings
from hybridserve.models.checkpoint import converted_writer, files
from hybridserve.models.checkpoint.converted import MANIFEST, CheckpointStore
from hybridserve.models.sharding import Axis, Layout, whole_size
from hybridserve.tools.convert import convert
from scripts import bench_loading
from tests import engines
from tests.models.editing import assert_same_weights, edit_config, edit_tensors, loaded
from tests.recorded import FIXTURES, MODELS, cases, replay

MOE, LLAMA, MTP = MODELS["qwen3_5_moe"], MODELS["llama"], {"method": "mtp"}
NORM, CHUNKS = "model.norm.weight", "model.embed_tokens.weight/c/0/0"
INTERRUPTED = "was interrupted or is still running"
SAMPLE = json.loads((FIXTURES / "converted" / "format-1.json").read_text())


def whole(tensors):
    return {name: tensors.read(name, tuple(map(range, shape))) for name, shape in tensors.shapes.items()}


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """With files and chunks so small that each tensor has several, as a large model's have."""
    folder = tmp_path_factory.mktemp("moe")
    with pytest.MonkeyPatch.context() as patch:
        for name, size in {"_SMALLEST_CHUNK": 1024, "_LARGEST_CHUNK": 2048, "_FILE": 6000}.items():
            patch.setattr(converted_writer, name, size)
        convert(MOE, str(folder))
    return folder


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    source, out = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("small")
    shutil.copytree(LLAMA, source, dirs_exist_ok=True)
    (source / "chat_template.jinja").write_text("{{ messages }}")
    assert (
        CliRunner().invoke(app, ["convert", str(source), str(out), "--quantization", "int8"]).exit_code == 0
    )
    return out


@pytest.fixture
def copy(small, tmp_path):
    return shutil.copytree(small, tmp_path / "copy")


@pytest.fixture
def sample(tmp_path):
    shutil.unpack_archive(FIXTURES / "converted" / "format-1.zip", tmp_path)
    return tmp_path


@engines.for_models("qwen3_5_moe+mtp1@4x2ep")
def test_a_converted_checkpoint_gives_the_recorded_answers_on_a_mesh(name, moe):
    replay(engines.engine(name, model=moe), cases(name)[:3])


@pytest.mark.parametrize("devices", [1, 8])
def test_the_weights_are_the_sources_bit_for_bit(moe, devices):
    options = {"tensor_parallel_size": devices, "speculative_config": MTP}
    assert_same_weights(loaded(moe, **options), loaded(MOE, **options))


def test_stored_bytes_are_those_of_quantising_while_loading_and_need_no_option(small):
    model = loaded(small, tensor_parallel_size=2)
    assert any(weight.dtype == np.int8 for weight in jax.tree.leaves(model))
    assert_same_weights(model, loaded(LLAMA, tensor_parallel_size=2, quantization="int8"))
    with pytest.raises(ValueError, match="in int8 already"):
        LLM(small, quantization="fp8")


@pytest.mark.slow
@pytest.mark.parametrize("stored", [True, False], ids=["block_fp8_source", "quantised_from_a_conversion"])
def test_fp8_experts_and_their_scales_load_on_a_mesh(moe, tmp_path, stored):
    source = engines.fp8_copy()[0] if stored else moe
    convert(str(source), str(tmp_path), "fp8")
    options = {"tensor_parallel_size": 4, "speculative_config": MTP}
    assert_same_weights(loaded(tmp_path, **options), loaded(source, quantization="fp8", **options))


def test_it_serves_as_a_draft_model(small):
    drafter = loaded(LLAMA, speculative_config={"method": "draft_model", "model": str(small)}).drafter
    assert_same_weights(drafter, loaded(small))


def test_orbax_restores_every_tensor_with_the_head_and_the_vision_tower(moe):
    restored, source = (
        ocp.StandardCheckpointer().restore(moe),
        whole(files.open_tensors(FIXTURES / "qwen3_5_moe")),
    )
    assert {"mtp", "model.visual"} <= {name[:n] for name in source for n in (3, 12)}
    assert {name: (t.dtype, t.shape, t.tobytes()) for name, t in restored.items()} == {
        name.replace("*", "all"): (t.dtype, t.shape, t.tobytes()) for name, t in source.items()
    }


def test_the_first_format_still_opens_whole(sample):
    tensors = whole(files.open_tensors(sample))
    digest = hashlib.sha256(b"".join(tensors[name].tobytes() for name in sorted(tensors)))
    assert digest.hexdigest() == SAMPLE["tensors_sha256"]
    assert loaded(sample, speculative_config=MTP, tensor_parallel_size=2).drafter


@pytest.mark.slow
def test_the_first_format_still_gives_its_answer(sample):
    replay(LLM(sample, dtype="float32", kv_cache_memory_bytes=1 << 20, max_model_len=256), [SAMPLE])


EXPERTS, CHANNELS = Axis("experts", 512), Axis("expert channels", 1024)
KEYS, VALUES = Axis("recurrent key heads", 16, 128), Axis("recurrent value heads", 64, 128)


@pytest.mark.parametrize("layout", [Layout(8), Layout(16), Layout(2, 4, expert_parallel=True)])
def test_at_the_largest_shapes_every_share_is_whole_chunks(layout):
    for extents in (
        (EXPERTS, 4096, CHANNELS),
        (EXPERTS, (CHANNELS, CHANNELS), 4096),
        ((KEYS, KEYS, VALUES), 4096),
        (4096, VALUES),
        (Axis("vocabulary", 248320), 4096),
    ):
        chunk, shape = converted_writer.chunk_shape(extents, 2), tuple(map(whole_size, extents))
        assert 1 << 18 <= 2 * math.prod(chunk) <= 4 << 20
        assert 2 * converted_writer.rows_per_file(shape, chunk, 2) * math.prod(shape[1:]) <= 128 << 20
        for extent, size in zip(extents, chunk, strict=True):
            spans = [span for device in range(layout.devices) for span in layout.spans(extent, device)]
            assert all(span.start % size == span.stop % size == 0 for span in spans)


def test_a_share_of_columns_is_read_without_the_rest(tmp_path):
    def bytes_read():
        return ts.experimental_collect_matching_metrics("/tensorstore/kvstore/file/bytes_read")[0]["values"][
            0
        ]["value"]

    values = np.random.default_rng(0).integers(-99, 99, (4, 512, 1024), np.int8)
    source = SimpleNamespace(shapes={"w": values.shape}, dtypes={"w": "int8"}, read=lambda *_: values)
    kept = {"w": converted_writer.SourceTensor(source, (Axis("experts", 4), 512, CHANNELS))}
    converted_writer.write(CheckpointStore(str(tmp_path)), kept, {}, None)
    tensors, before = files.open_tensors(tmp_path), bytes_read()
    share = tensors.read("w", (range(4), range(512), range(128, 256)))
    assert np.array_equal(share, values[..., 128:256])
    assert share.nbytes <= bytes_read() - before < 1.02 * share.nbytes


def test_a_head_that_only_the_config_names_is_no_obstacle(tmp_path):
    source = shutil.copytree(files.DEMO_FOLDER, tmp_path / "source")
    edit_tensors(source, lambda tensors: {k: v for k, v in tensors.items() if not k.startswith("mtp.")})
    convert(str(source), str(tmp_path / "out"))
    for file in (
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
    ):
        assert (tmp_path / "out" / file).read_bytes() == (source / file).read_bytes()


@pytest.mark.parametrize(
    ("edit", "change", "cause"),
    [
        (edit_tensors, lambda t: {k: v for k, v in t.items() if k != NORM}, f"lacks the tensor {NORM}"),
        (edit_tensors, lambda t: t | {NORM: t[NORM][:5]}, f"{NORM} has shape"),
        (edit_config, lambda c: c | {"quantization_config": {"quant_method": "awq"}}, "awq"),
    ],
)
def test_a_wrong_source_is_refused_before_anything_is_written(tmp_path, edit, change, cause):
    edit(shutil.copytree(LLAMA, tmp_path / "source"), change)
    with pytest.raises(ValueError, match=cause):
        convert(str(tmp_path / "source"), str(tmp_path / "out"))
    assert not (tmp_path / "out").exists()


def test_nothing_is_overwritten(copy, tmp_path):
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for out, cause in (
        (copy, "holds a converted checkpoint"),
        (tmp_path, "is not empty"),
        (copy / "config.json", "is a file"),
        ("", "OUT is empty"),
        ("ftp://127.0.0.1/model", "neither a folder nor"),
    ):
        with pytest.raises(ValueError, match=cause):
            convert(LLAMA, str(out))
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def before_writing(monkeypatch, number, event):
    """Counts the files that are not tensors: the manifest, the config, Orbax's three, the manifest again."""
    write, numbers = CheckpointStore.write, iter(range(100))
    monkeypatch.setattr(
        CheckpointStore, "write", lambda *args: (next(numbers) == number and event(), write(*args))
    )


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("number", [1, 5], ids=["after_the_tensors", "before_the_last_write"])
def test_an_interrupted_conversion_does_not_load_and_is_replaced(tmp_path, monkeypatch, caplog, number):
    before_writing(monkeypatch, number, interrupt)
    with pytest.raises(KeyboardInterrupt):
        convert(LLAMA, str(tmp_path), "int8")
    for options in {}, {"load_format": "dummy"}:
        with pytest.raises(ValueError, match=INTERRUPTED):
            LLM(tmp_path, **options)
    (tmp_path / "notes").write_text("mine")
    convert(LLAMA, str(tmp_path))
    assert "Replacing the unfinished conversion" in caplog.text
    assert (tmp_path / "notes").exists() and not list(tmp_path.glob("*_scale_inv"))
    assert_same_weights(loaded(tmp_path), loaded(LLAMA))


KILLED_AMONG_THE_TENSORS = """
import itertools, os, signal, sys
from jax._src import xla_bridge
from hybridserve.cli import main
from hybridserve.models.checkpoint.files import TensorFiles
read, reads = TensorFiles.read, itertools.count()
def dying(*args):
    assert not xla_bridge.backends_are_initialized(), "converting must claim no device"
    return os.kill(os.getpid(), signal.SIGKILL) if next(reads) == 12 else read(*args)
TensorFiles.read = dying
main()
"""


@pytest.mark.slow
def test_a_killed_conversion_does_not_load_and_is_replaced(tmp_path):
    done = subprocess.run([sys.executable, "-c", KILLED_AMONG_THE_TENSORS, "convert", LLAMA, tmp_path])
    assert done.returncode == -signal.SIGKILL and list(tmp_path.glob("*/c"))
    with pytest.raises(ValueError, match=INTERRUPTED):
        LLM(tmp_path)
    with pytest.raises(FileNotFoundError):
        ocp.StandardCheckpointer().restore(tmp_path)
    convert(LLAMA, str(tmp_path))
    assert_same_weights(loaded(tmp_path), loaded(LLAMA))


def test_of_two_conversions_into_one_place_the_earlier_stops(tmp_path, monkeypatch):
    write_tensors = converted_writer._write_tensors

    def overtaken(*args):
        monkeypatch.undo()
        convert(LLAMA, str(tmp_path))
        write_tensors(*args)

    monkeypatch.setattr(converted_writer, "_write_tensors", overtaken)
    with pytest.raises(ValueError, match="taken over by another conversion"):
        convert(LLAMA, str(tmp_path), "int8")
    assert_same_weights(loaded(tmp_path), loaded(LLAMA))


def test_a_disk_without_room_is_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1 << 30, free=1 << 17))
    with pytest.raises(ValueError, match=r"takes 0\.3 MiB, and the disk of .* has only 0\.1 MiB free"):
        convert(LLAMA, str(tmp_path / "out"))
    assert not (tmp_path / "out").exists()


def test_a_write_that_fails_names_its_file_and_leaves_nothing_that_loads(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(ValueError, match=r"Cannot write .*weight/c/0/0 .*File too large"):
            convert(LLAMA, str(tmp_path))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(ValueError, match=INTERRUPTED):
        LLM(tmp_path)


@pytest.mark.parametrize("file", [CHUNKS, f"{NORM}/zarr.json", MANIFEST, "chat_template.jinja"])
def test_a_missing_file_is_named(copy, file):
    (copy / file).unlink()
    with pytest.raises(ValueError, match=file):
        LLM(copy)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        (CHUNKS, lambda data: data[:-1]),
        (CHUNKS, lambda data: b""),
        (CHUNKS, lambda data: bytes([data[0] ^ 1]) + data[1:]),
        (f"{NORM}/zarr.json", lambda data: data[:-9]),
        (MANIFEST, lambda data: data[:-9]),
        (MANIFEST, lambda data: data.replace(NORM.encode(), b"../elsewhere")),
    ],
    ids=["truncated", "emptied", "one_bit", "array_metadata", "manifest", "name_outside"],
)
def test_a_damaged_file_is_named(copy, file, damage):
    (copy / file).write_bytes(damage((copy / file).read_bytes()))
    with pytest.raises(ValueError, match=f"{file}.* is damaged"):
        loaded(copy)


def test_a_file_that_vanishes_while_loading_is_not_read_as_zeros(copy):
    tensors = files.open_tensors(copy)
    (copy / CHUNKS).unlink()
    with pytest.raises(ValueError, match=CHUNKS):
        whole(tensors)


def test_an_edited_template_is_used_with_a_warning(copy, caplog):
    (copy / "chat_template.jinja").write_text("{{ messages[0] }}")
    files.find_checkpoint(str(copy), weights=True)
    assert "chat_template.jinja has been edited or damaged" in caplog.text


def test_a_newer_format_is_refused(copy):
    (copy / MANIFEST).write_text('{"format": 3}')
    with pytest.raises(ValueError, match="is in format 3, and this release reads formats up to 2"):
        LLM(copy)


def test_eval_tells_two_conversions_apart(small):
    assert small / MANIFEST in settings._files_of(small)


@pytest.mark.slow
def test_loading_takes_less_than_the_weights_and_one_file(tmp_path):
    config = bench_loading.CONFIG | {"num_hidden_layers": 2}
    bench_loading.generate(tmp_path / "source", config, "fused", 128 << 20)
    convert(str(tmp_path / "source"), str(tmp_path / "out"))
    for source, devices in ("source", 8), ("out", 1):
        result = bench_loading.in_a_process(source=tmp_path / source, tensor_parallel_size=devices)
        assert result["weights"] > 300 << 20 and result["peak"] < result["weights"] + (128 << 20)
    shutil.rmtree(tmp_path)  # pytest would keep it
