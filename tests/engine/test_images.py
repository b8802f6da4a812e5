"""Prompts with images, held to transformers' answers."""

import json
import re
import shutil

import pytest
from PIL import ImageOps
from safetensors.flax import load_file, save_file

from hybridserve import LLM
from hybridserve.cache.allocation import SnapshotHints
from hybridserve.cache.transfers import CHUNK
from scripts.fixtures.record_patches import pattern
from tests.engines import (
    BLOCK,
    SMALL,
    close_all,
    engine,
    for_models,
    on_worker_of,
    random_tokens,
    used_engine,
)
from tests.recorded import FIXTURES, answer_of, assert_answers, greedy, ids
from tests.recorded_images import image_cases, prompt_of, replay, with_images
from tests.tiers.conversations import evict, on_storage

DENSE, MESH = "qwen3_5", "qwen3_5_moe+mtp1@4x2ep"
PLACEHOLDER = 252
A = pattern("RGB", 40, 48)
B = ImageOps.mirror(A)
A_TOKENS = 30


def encoded(llm):
    return llm._engine.executor.images_encoded


@for_models(DENSE, "qwen3_5+mtp2", slow=[MESH], exhaustive=["qwen3_5_moe", "qwen3_5+ngram3", "qwen3_5@1x4"])
def test_answers_are_transformers_cold_and_warm(name):
    """The last mesh has more devices than the tower has heads."""
    llm, cases = engine(name), image_cases(name)
    before = encoded(llm)
    replay(llm, cases)
    assert encoded(llm) - before == sum(len(case["sizes"]) for case in cases)  # however many chunks each took
    warm = replay(llm, cases)[1:]  # the first is too short to draw its request to a rank
    assert [output.num_cached_tokens for output in warm] == [case["length"] - 1 for case in cases[1:]]
    assert bool(llm.stats().draft_tokens) == ("+" in name)


@on_worker_of(DENSE)
def test_chunks_may_end_anywhere_in_an_image():
    replay(engine(DENSE, step_tokens=7), image_cases(DENSE)[:4])


@on_worker_of(DENSE)
@pytest.mark.parametrize("caching", [True, False])
def test_a_preempted_request_resumes_with_its_images(caching):
    cases = image_cases(DENSE)[2:4]
    llm = engine("qwen3_5+mtp2", enable_prefix_caching=caching)
    scheduler = llm._engine.schedulers[0]
    schedule, steps = scheduler.schedule, iter(range(1000))

    def preempting():
        if next(steps) in (1, 4, 8):  # inside an image, and then in the replies
            scheduler.force_preemption()
        return schedule()

    scheduler.schedule = preempting
    replay(llm, cases)
    assert llm.stats().preemptions == 3


@on_worker_of(DENSE)
def test_an_outputs_prompt_can_be_sent_again_and_continued():
    llm, case = used_engine(DENSE), image_cases(DENSE)[3]
    (first,) = llm.generate(prompt_of(case), greedy(3))
    longer = prompt_of(case) | ids(first.prompt_token_ids + first.outputs[0].token_ids)
    (second,) = llm.generate(longer, greedy(5))
    assert second.num_cached_tokens == case["length"] + 2
    assert_answers(second, {key: case[key][3:] for key in ("token_ids", "logprobs")})


@on_worker_of(DENSE)
def test_prompt_logprobs_and_penalties_see_the_placeholders_id():
    llm, case = used_engine(DENSE), image_cases(DENSE)[0]
    prompt = prompt_of(case) | ids(case["prompt_token_ids"] + case["token_ids"])
    (output,) = llm.generate(prompt, greedy(1, prompt_logprobs=0, repetition_penalty=1.5))
    pairs = zip(output.prompt_logprobs[1:], output.prompt_token_ids[1:], strict=True)
    assert [entry[token].logprob for entry, token in pairs][-8:] == pytest.approx(case["logprobs"], abs=1e-3)


@on_worker_of(DENSE)
def test_an_image_that_another_salt_just_sent_is_encoded_again():
    """Skipping the tower would show, in the time taken, that someone else had sent it."""
    llm = engine(DENSE)
    before = encoded(llm)
    for salt in "alice", "bob":
        llm.generate(with_images([5, PLACEHOLDER, 7], A) | {"cache_salt": salt}, greedy(1))
    assert encoded(llm) == before + 2


@on_worker_of(DENSE)
def test_another_question_about_an_image_skips_the_tower():
    llm, start = engine(DENSE), [5, 6, PLACEHOLDER]
    llm.generate([with_images([*start, 7, 8, 9], A), with_images([9, PLACEHOLDER, 9], B)], greedy(1))
    question, before = with_images([*start, 10, 11], A), encoded(llm)
    (warm,) = llm.generate(question, greedy(4))
    assert (warm.num_cached_tokens, encoded(llm)) == (2 + A_TOKENS, before)
    llm.reset_prefix_cache()
    assert_answers(warm, answer_of(llm.generate(question, greedy(4))[0]))
    assert encoded(llm) == before + 1


@on_worker_of(DENSE)
@pytest.mark.parametrize("tier", ["device", "host", "storage"])
@pytest.mark.parametrize("start", [BLOCK + 3, CHUNK - 9], ids=["in the tail", "across a chunk's end"])
def test_the_same_text_with_another_image_never_hits_past_its_start(tier, start, tmp_path):
    tokens = [*random_tokens(start, seed=1), PLACEHOLDER, 7, 8, 9]
    llm, outputs = engine(DENSE, enable_hierarchical_cache=tier == "host"), []
    for image in A, B, A:
        if tier == "storage":
            close_all()
            llm = on_storage(DENSE, tmp_path)
        elif tier == "host":
            evict(llm)
        before = encoded(llm)
        outputs += llm.generate(with_images(tokens, image), greedy(3))
    first, other, again = outputs
    assert other.num_cached_tokens <= start
    assert other.cache.group_hits["attention"] <= start
    assert answer_of(other)["logprobs"] != pytest.approx(answer_of(first)["logprobs"], abs=1e-3)
    assert (again.num_cached_tokens, again.cache.tier, encoded(llm)) == (start + A_TOKENS + 2, tier, before)
    assert_answers(again, answer_of(first))


@pytest.mark.slow
def test_a_request_goes_to_the_rank_that_holds_its_image():
    llm, prompts = engine(MESH), [with_images([PLACEHOLDER, 7, 8], image) for image in (A, B)]
    llm.generate(prompts, greedy(1))
    assert [llm.generate(prompt, greedy(1))[0].num_cached_tokens for prompt in prompts] == [A_TOKENS + 1] * 2
    assert sorted(rank.stats.cached_tokens for rank in llm._engine.schedulers) == [0, 0, *[A_TOKENS + 1] * 2]


@on_worker_of(DENSE)
def test_hints_past_an_image_move_with_it():
    expanded = used_engine(DENSE)._input_processor.expand(
        [5, PLACEHOLDER, 6, PLACEHOLDER], [A, B], SnapshotHints(1, 2, 4)
    )
    assert expanded.hints == SnapshotHints(1, 1 + A_TOKENS, 2 + 2 * A_TOKENS)


@on_worker_of(DENSE)
def test_max_image_tokens_scales_an_image_down():
    (output,) = engine(DENSE, max_image_tokens=8).generate(with_images([PLACEHOLDER], A), greedy(1))
    assert len(output.prompt_token_ids) == 3 * 2


@on_worker_of(DENSE)
@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (with_images([5], A), {}, "0 image placeholders .* for 1 image,"),
        (with_images([PLACEHOLDER] * 2, A), {}, "2 image placeholders"),
        (with_images([PLACEHOLDER, 5] * A_TOKENS, A), {}, "30 image placeholders"),
        (with_images([PLACEHOLDER] * 2, A, b"junk"), {}, "In image 2 of 2"),
        (with_images([PLACEHOLDER] * 40, *[A] * 40), {}, "take at least 1,050 tokens"),
        (
            with_images([PLACEHOLDER], pattern("RGB", 800, 4)),
            {"max_image_tokens": 4},
            "max_image_tokens is 4",
        ),
        (ids([5], multi_modal_data={"video": []}), {}, "has video, which is not supported"),
        (ids([5], multi_modal_data=[A]), {}, "must be a dict"),
        (with_images([PLACEHOLDER], A), {"language_model_only": True}, "language_model_only"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(prompt, options, message):
    with pytest.raises(ValueError, match=message):
        used_engine(DENSE, **options).generate(prompt, greedy(1))


def test_a_tower_is_read_only_when_wanted_and_a_missing_one_stops_no_text(tmp_path, caplog):
    for name in "config.json", "preprocessor_config.json":
        shutil.copy(FIXTURES / DENSE / name, tmp_path)
    tensors, options = load_file(FIXTURES / DENSE / "model.safetensors"), SMALL | {"max_model_len": 64}

    def without(prefix, **more):
        save_file(
            {n: t for n, t in tensors.items() if not n.startswith(prefix)}, tmp_path / "model.safetensors"
        )
        return LLM(tmp_path, **options, **more, kv_cache_memory_bytes=1 << 20)

    with without("mtp.") as llm:
        assert llm._input_processor.require_images()
        (tmp_path / "model.safetensors").unlink()
        with pytest.raises(ValueError, match="files have changed since the engine started"):
            llm.generate(with_images([PLACEHOLDER], A), greedy(1))
        assert llm._thread.failure is None
    with (
        without("model.visual.") as llm,
        pytest.raises(ValueError, match="lacks weights for its vision tower"),
    ):
        llm.generate(with_images([PLACEHOLDER], A), greedy(1))
    with without("model.visual.merger.norm") as llm, pytest.raises(ValueError, match="lacks weights for its"):
        llm.generate(with_images([PLACEHOLDER], A), greedy(1))
    assert re.search(r"tower cannot be loaded.* lacks .*merger\.norm\.bias", caplog.text)

    (tmp_path / "preprocessor_config.json").write_text('{"patch_size": 3}')
    with without("mtp.") as llm, pytest.raises(ValueError, match="image processor cannot be used"):
        llm.generate(with_images([PLACEHOLDER], A), greedy(1))
    assert "patch_size" in caplog.text

    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"vision_config": None}))
    with without("model.visual.") as llm, pytest.raises(ValueError, match="no vision tower for this qwen3_5"):
        llm.generate(with_images([PLACEHOLDER], A), greedy(1))


@pytest.mark.slow
def test_the_checkpoints_own_narrow_type_takes_images_too():
    case, options = image_cases(DENSE)[0], SMALL | {"dtype": "auto", "kv_cache_memory_bytes": 4 << 20}
    with LLM(FIXTURES / DENSE, **options) as llm:
        answer = answer_of(llm.generate(prompt_of(case), greedy(1))[0])
    assert answer["token_ids"] == case["token_ids"][:1]
    assert answer["logprobs"] == pytest.approx(case["logprobs"][:1], abs=0.1)


@on_worker_of(DENSE)
def test_truncation_counts_an_images_tokens_and_never_cuts_it():
    llm, case = used_engine(DENSE), image_cases(DENSE)[0]
    tokens, images = case["prompt_token_ids"], prompt_of(case)["multi_modal_data"]["image"]
    for side, padded in ("left", [9] * 5 + tokens), ("right", tokens + [9] * 5):
        params = greedy(len(case["token_ids"]), truncate_prompt_tokens=case["length"], truncation_side=side)
        assert_answers(llm.generate(with_images(padded, *images), params)[0], case)
        params.truncate_prompt_tokens = A_TOKENS
        with pytest.raises(ValueError, match="would cut or drop an image"):
            llm.generate(with_images([9, PLACEHOLDER, 9], A), params)
