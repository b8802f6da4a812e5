"""What hosts compare of their weights."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.numpy

from hybridserve.models.checkpoint.files import read_model_config
from hybridserve.options import EngineOptions
from hybridserve.setup.hosts.agreement import sample_hashes
from hybridserve.setup.model import plan_model
from tests.recorded import MODELS

SOURCE = Path(MODELS["qwen3_5_moe"])


def samples(folder, quantization=None):
    options = EngineOptions(speculative_config={"method": "mtp"}, quantization=quantization)
    return sample_hashes(*plan_model(read_model_config(folder), options, folder))


def write_in_two_files(folder, negated=None):
    tensors = {}
    for path in SOURCE.glob("*.safetensors"):
        tensors |= safetensors.numpy.load_file(path)
    files = {name: f"{at % 2}.safetensors" for at, name in enumerate(tensors)}
    tensors = {name: -x if negated and negated in name else x for name, x in tensors.items()}
    for file in set(files.values()):
        safetensors.numpy.save_file({n: x for n, x in tensors.items() if files[n] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    shutil.copy(SOURCE / "config.json", folder)


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_the_same_weights_in_other_files_agree(tmp_path, quantization):
    write_in_two_files(tmp_path)
    assert samples(tmp_path, quantization) == samples(SOURCE, quantization) != []


@pytest.mark.parametrize("part", ["q_proj", ".experts.", "mtp.fc", "visual.merger"])
def test_a_fine_tune_of_one_kind_of_tensor_shows(tmp_path, part):
    write_in_two_files(tmp_path, negated=part)
    differing = set(samples(tmp_path)) - set(samples(SOURCE))
    assert differing
    assert all(part in name for name, _ in differing)
