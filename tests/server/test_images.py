"""Chats with images, through the real server. tests/engine holds the answers to transformers'."""

import asyncio
import base64
import io
import json
import re
import string
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from PIL import Image
from tokenizers import Tokenizer, decoders, models

from hybridserve.text.images import preprocessing
from tests.engines import engine, on_worker_of
from tests.pictures import IMAGE_MARKUP, PHOTO, PNG, TEMPLATE, claiming, file_of, site, url_part
from tests.recorded import LOGPROB_TOLERANCE, MODELS, answer_of, greedy
from tests.server.anthropic_api.talk import COUNT, MESSAGES
from tests.server.talk import CHAT, answer, assert_error
from tests.servers import MODEL, serving
from tests.tiers.servers import mooncake

pytestmark = on_worker_of("qwen3_5")
SPECIAL = {1: "<|im_start|>", 2: "<|im_end|>", 3: "<think>", 4: "</think>"}
SPECIAL |= {250: "<|vision_start|>", 251: "<|vision_end|>", 252: "<|image_pad|>"}
PHOTO_TOKENS = 6 * 4
MIRRORED = file_of(PHOTO.transpose(Image.Transpose.FLIP_LEFT_RIGHT))
REPLY = 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The tiny checkpoint, with a token for each character."""
    path = tmp_path_factory.mktemp("with-tokenizer")
    for name in "config.json", "model.safetensors":
        (path / name).symlink_to(f"{MODELS['qwen3_5']}/{name}")
    letters = iter([*string.printable, *map(chr, range(0x100, 0x200))])
    tokenizer = Tokenizer(models.BPE({SPECIAL.get(id_) or next(letters): id_ for id_ in range(256)}, []))
    tokenizer.add_special_tokens(list(SPECIAL.values()))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(path / "tokenizer.json"))
    (path / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    (path / "chat_template.jinja").write_text(TEMPLATE)
    settings = {"min_pixels": 64, "max_pixels": 4096, "image_mean": 0.5, "image_std": 0.5}
    (path / "preprocessor_config.json").write_text(json.dumps(settings))
    return str(path)


def user(*parts):
    return {"role": "user", "content": [{"type": "text", "text": "What is this?"}, *parts]}


def ask(url, *messages, salt=None):
    """The reply in the form of a recorded answer, and the usage."""
    extra = {"ignore_eos": True, "return_token_ids": True, "cache_salt": salt}
    completion = url.client.chat.completions.create(
        model=MODEL, messages=messages, temperature=0, max_tokens=REPLY, logprobs=True, extra_body=extra
    )
    (choice,) = completion.choices
    logprobs = [each.logprob for each in choice.logprobs.content]
    return {"token_ids": choice.token_ids, "logprobs": logprobs}, completion.usage


def near(reply):
    return reply | {"logprobs": pytest.approx(reply["logprobs"], abs=LOGPROB_TOLERANCE)}


def cached(usage):
    return usage.prompt_tokens_details.cached_tokens


def raw_answers(folder, *sources):
    """Cold and undrafted, from a prompt written out by hand."""
    text = "<|im_start|>user\nWhat is this?{}<|im_end|>\n<|im_start|>assistant\n<think>\n"
    with engine("qwen3_5", model=folder, enable_prefix_caching=False) as llm:
        prompts = [
            {"prompt": text.format(IMAGE_MARKUP * len(images)), "multi_modal_data": {"image": images}}
            for images in sources
        ]
        return [answer_of(llm.generate(prompt, greedy(REPLY))[0]) for prompt in prompts]


def test_an_image_gives_one_answer_however_it_is_sent(folder):
    expected, swapped = raw_answers(folder, [PNG, MIRRORED], [MIRRORED, PNG])
    as_objects = user(
        {"type": "image_pil", "image_pil": PHOTO},
        {"type": "image", "image": Image.open(io.BytesIO(MIRRORED))},
    )
    with engine("qwen3_5", model=folder) as llm:
        (output,) = llm.chat([as_objects], greedy(REPLY))

    async def streamed(llm):
        return [each async for each in llm.chat([as_objects], greedy(REPLY))][-1]

    with site() as host, serving("qwen3_5", model=folder, allowed_media_domains=host.domain) as url:
        message = user(url_part(f"{host.url}/to?/photo"), url_part(MIRRORED))
        reply, usage = ask(url, message)
        assert reply == near(expected) and reply != near(swapped)
        assert answer_of(output) == near(reply) == answer_of(asyncio.run(streamed(url.llm)))
        assert usage.prompt_tokens == ask(url, user())[1].prompt_tokens + 2 * (PHOTO_TOKENS + 2)
        assert answer(url, "/tokenize", {"messages": [message]})["tokens"] == output.prompt_token_ids


def test_a_response_sees_images_in_its_input_and_in_the_response_that_it_continues(folder):
    def respond(*items, **fields):
        extra = {"ignore_eos": True}
        return url.client.responses.create(
            model=MODEL, input=items, max_output_tokens=REPLY, temperature=0, extra_body=extra, **fields
        )

    with (
        site() as host,
        serving("qwen3_5", model=folder, allowed_media_domains=host.domain, max_images=2) as url,
    ):
        image = {"type": "input_image", "image_url": f"{host.url}/photo", "detail": "auto"}
        _, chat = ask(url, user(url_part(PNG)))
        first = respond(user(image))
        assert first.usage.input_tokens == chat.prompt_tokens
        second = respond(user(image), previous_response_id=first.id)
        for response in first, second:  # a hit needs the same pixels
            assert response.usage.input_tokens_details.cached_tokens >= chat.prompt_tokens - 2
        assert respond(user(image), previous_response_id=second.id)  # over the limit, without the oldest
        with pytest.raises(openai.BadRequestError, match="3 images"):
            respond(user(image, image, image), previous_response_id=second.id)


def test_a_later_turn_resumes_past_the_images_and_another_image_does_not(folder):
    later = {"role": "assistant", "content": "A cat."}, user(url_part(MIRRORED))
    with serving("qwen3_5", model=folder) as url:
        _, first = ask(url, user(url_part(PNG)))
        warm, second = ask(url, user(url_part(PNG)), *later)
        assert cached(second) == first.prompt_tokens - len(["<think>", "\n"])
        cold, usage = ask(url, user(url_part(PNG)), *later, salt="cold")
        assert cached(usage) == 0 and warm == near(cold)
        assert cached(ask(url, user(url_part(MIRRORED)), *later)[1]) <= 2 + len("user\nWhat is this?")


def screenshots(url, *parts):
    """Whether the model is shown each of these results of a tool."""
    return shown(url, user(), *({"role": "tool", "content": [part]} for part in parts))


def shown(url, *messages):
    tokens = url.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    prompt = url.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    return [found == "<|vision_start|>" for found in re.findall(r"<\|vision_start\|>|was left out", prompt)]


def test_a_tools_image_that_cannot_be_shown_is_left_out_in_words(folder):
    good = url_part(PNG)
    with site() as host, serving("qwen3_5", model=folder, max_images=4) as url:
        assert screenshots(url, url_part(PNG[:200]), good, url_part(host.url)) == [False, True, False]
        for count, left_out in (4, 0), (5, 2), (6, 2), (7, 4):  # so the prefix changes at every other turn
            assert screenshots(url, *[good] * count) == [False] * left_out + [True] * (count - left_out)
        assert ask(url, user(), {"role": "tool", "content": [good]})[1].prompt_tokens > PHOTO_TOKENS
        assert host.asked == []
    with serving("qwen3_5", model=folder, language_model_only=True) as url:
        assert screenshots(url, good) == [False]
        assert_error(url.http.post(CHAT, json={"messages": [user(good)]}), 400, "takes no images")


def test_an_image_that_the_model_has_answered_never_ends_the_conversation(folder):
    good, reply = url_part(PNG), {"role": "assistant", "content": "A cat."}
    with site() as host:
        photo, gone, page = (url_part(f"{host.url}/{path}") for path in ("photo", "missing", "echo?html"))
        with serving("qwen3_5", model=folder, allowed_media_domains=host.domain, max_images=3) as url:
            assert screenshots(url, gone, photo, page) == [False, True, False]
            assert shown(url, user(gone, photo), reply, user(photo)) == [False, True, True]
            assert shown(url, user(good, good), reply, user(good, good)) == [False, True, True, True]
            assert_error(url.http.post(CHAT, json={"messages": [user(), reply, user(gone)]}), 400, "404")
    with serving("qwen3_5", model=folder, language_model_only=True) as url:
        assert shown(url, user(good), reply, user()) == [False]
        prefilled = {"messages": [user(good), reply], "continue_final_message": True}
        assert_error(url.http.post(CHAT, json=prefilled), 400, "takes no images")


def test_a_bad_image_is_a_400_and_a_slow_one_holds_up_no_text(folder, monkeypatch):
    def slowly(source):
        decoding.release()
        assert go_on.wait(120)
        raise ValueError("It took long.")

    decoding, go_on = threading.Semaphore(0), threading.Event()
    with site() as host, serving("qwen3_5", model=folder, max_images=2) as url:
        for parts, cause in (
            ([url_part(PNG), url_part(PNG[:200])], "image 2 of 2: The image cannot be decoded"),
            ([url_part(claiming(9000, 9000))], "9,000 by 9,000 pixels"),
            ([url_part(PNG)] * 3, "3 images, and the limit is 2 (--max-images)"),
            ([url_part(host.url)], "--allowed-media-domains"),
            ([{"type": "image_pil", "image_pil": 5}], "not int"),
            ([{"type": "video_url", "video_url": {"url": host.url}}], "video is not supported"),
        ):
            for route, fields in (CHAT, {"stream": True}), ("/tokenize", {}):
                assert_error(url.http.post(route, json={"messages": [user(*parts)], **fields}), 400, cause)
        assert host.asked == []
        typed = user(url_part(PNG), {"type": "text", "text": "<|image_pad|>"})  # it stays text
        assert url.http.post("/tokenize", json={"messages": [typed]}).status_code == 200

        monkeypatch.setattr(preprocessing, "as_image", slowly)
        with ThreadPoolExecutor() as clients:
            try:
                slow = [clients.submit(ask, url, user(url_part(PNG))) for _ in range(4)]
                url.wait_for(num_requests_in_flight=4)
                assert decoding.acquire(timeout=120)
                assert ask(url, user())[1].completion_tokens == REPLY
                assert not any(each.done() for each in slow)
            finally:
                go_on.set()
        assert all(isinstance(each.exception(), openai.BadRequestError) for each in slow)
        url.wait_until_idle()


def test_a_server_that_takes_no_images_says_so_and_fetches_none(folder):
    with (
        site() as host,
        serving("qwen3_5", model=folder, language_model_only=True, allowed_media_domains=host.domain) as url,
    ):
        response = url.http.post(CHAT, json={"messages": [user(url_part(host.url))]})
        assert_error(response, 400, "language_model_only")
        assert host.asked == []


@pytest.mark.slow
def test_text_and_images_are_answered_with_mtp_and_mooncake(folder):
    sources = [], [PNG], [MIRRORED, PNG]
    expected = raw_answers(folder, *sources)
    with mooncake() as store:
        for from_store in False, True:
            with serving("qwen3_5+mtp2", model=folder, hicache_size=0.1, hicache_storage=store) as url:
                for images, wanted in zip(sources, expected, strict=True):
                    reply, usage = ask(url, user(*map(url_part, images)), salt=f"{len(images)} images")
                    assert reply == near(wanted)
                    assert usage.prompt_tokens - cached(usage) <= 2 if from_store else cached(usage) == 0
                metrics = url.metrics()
                assert metrics["spec_decode_num_draft_tokens_total"] > 0
                assert bool(metrics["prefix_cache_tier_hits_total{storage}"]) == from_store
            url.llm.close()


def test_anthropics_images_make_the_same_prompt_as_a_chats(folder):
    source = {"type": "base64", "media_type": "image/jpeg", "data": base64.b64encode(PNG).decode()}
    body = {"messages": [user({"type": "image", "source": source})], "max_tokens": 1}
    with serving("qwen3_5", model=folder) as url:
        length = answer(url, CHAT, body | {"messages": [user(url_part(PNG))]})["usage"]["prompt_tokens"]
        assert answer(url, MESSAGES, body)["usage"]["cache_read_input_tokens"] == length - 1
        assert answer(url, COUNT, body) == {"input_tokens": length}
