"""Transformers' recorded answers to prompts with images."""

import json

from scripts.fixtures.record_patches import pattern
from tests.recorded import FIXTURES, assert_answers, greedy, ids, model_in


def image_cases(name):
    return json.loads((FIXTURES / model_in(name) / "images.json").read_text())


def with_images(tokens, *images):
    return ids(tokens, multi_modal_data={"image": list(images)})


def prompt_of(case):
    return with_images(case["prompt_token_ids"], *(pattern("RGB", *size) for size in case["sizes"]))


def replay(llm, cases):
    """Runs the cases as one batch, checks each answer, and returns the outputs."""
    params = [greedy(len(case["token_ids"])) for case in cases]
    outputs = llm.generate(list(map(prompt_of, cases)), params, use_tqdm=False)
    for output, case in zip(outputs, cases, strict=True):
        assert len(output.prompt_token_ids) == case["length"]
        assert_answers(output, case)
    return outputs
