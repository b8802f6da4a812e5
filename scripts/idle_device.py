"""A whole engine at a real model's sizes, whose device does nothing and answers at once."""

import contextlib
import dataclasses
import gc
import itertools
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast
from unittest import mock

import jax
import numpy as np
from tokenizers import Tokenizer

from hybridserve import SamplingParams
from hybridserve.engine.core import Engine
from hybridserve.engine.request import Request
from hybridserve.models.checkpoint.files import DEMO_FOLDER
from hybridserve.models.families import read_config
from hybridserve.options import EngineOptions
from hybridserve.runner.executor import Executor
from hybridserve.runner.model_runner import ModelRunner, ProgramCall
from hybridserve.runner.program_table import ProgramKey
from hybridserve.runner.programs import NOTHING
from hybridserve.setup import startup
from hybridserve.setup.devices import mesh_of
from hybridserve.text.input_processor import InputProcessor
from hybridserve.tools.plan.chips import CHIPS
from hybridserve.tools.plan.fit import MemoryPlan, make_plan
from hybridserve.tools.presets import PRESETS

PRESET = "qwen3.5-4b"
_TOKENIZER = Tokenizer.from_file(str(DEMO_FOLDER / "tokenizer.json"))
WORDS = [token for token in range(_TOKENIZER.get_vocab_size()) if _TOKENIZER.decode([token]).isascii()]


class _Ready(np.ndarray):
    def copy_to_host_async(self) -> None:
        pass


class _IdleRunner:
    def __init__(self, plan: MemoryPlan) -> None:
        self.model, self.sizes, self.kernels, self.compiler = plan.model, plan.sizes, None, None
        self.mesh = mesh_of(jax.devices("cpu"), plan.model.layout)
        sampled = np.full((64, 2, plan.sizes.buckets.max_rows, 1), NOTHING, np.int32)
        sampled[:, 0] = np.random.default_rng(0).choice(WORDS, sampled[:, 0].shape)
        self._samples = itertools.cycle(sampled.view(_Ready))

    def is_ready(self, program: ProgramKey) -> bool:
        return True

    def run(self, call: ProgramCall) -> Any:
        if call.program == "sample":
            return next(self._samples)[:, : call.variant[0]], None
        return (np.zeros(1).view(_Ready),) if call.program == "forward" else ()


def h100_plan(memory: int = CHIPS["h100"].memory, **options: Any) -> MemoryPlan:
    chip = dataclasses.replace(CHIPS["h100"], memory=memory)
    return make_plan(read_config(PRESETS[PRESET]), EngineOptions(**options), chip)


@contextlib.contextmanager
def idle_engine(**options: Any) -> Iterator[tuple[Engine, InputProcessor]]:
    executor = Executor(cast(ModelRunner, _IdleRunner(plan := h100_plan(**options))))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(PRESETS[PRESET]))
        for path in DEMO_FOLDER.glob("tokenizer*"):
            shutil.copy(path, folder)
        with mock.patch.object(startup, "build_executor", return_value=executor):
            started = startup.start(folder, plan.options)
    gc.collect()
    gc.freeze()  # as `serve` does
    try:
        yield started
    finally:
        gc.unfreeze()


def request_for(input_processor: InputProcessor, name: str, tokens: list[int], reply: int) -> Request:
    params = SamplingParams(temperature=0, max_tokens=reply, ignore_eos=True)
    return input_processor.from_prompt(name, {"prompt_token_ids": tokens}, params)


def drain(engine: Engine) -> None:
    while engine.has_work:
        engine.step()
