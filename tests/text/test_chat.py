"""Chats as clients send them become prompts, on templates that are strict about what they take."""

import copy
import functools
from pathlib import Path

import pytest

import hybridserve
from hybridserve import SamplingParams
from hybridserve.cache.tree import common_length
from hybridserve.text.chat import Chat
from hybridserve.text.parsers.formats import choose_format
from hybridserve.text.parsers.shape import ReplyShape
from hybridserve.text.tokenizer import load_tokenizer
from tests import pictures
from tests.text.parsers.replies import TOOLS, call, parse

DEMO = Path(hybridserve.__file__).parent / "demo_model"
LATE_SYSTEM = "{{ raise_exception('Only the first message can be a system message.') }}"
STRICT = (
    """
{%- set asked = messages | map(attribute='role') | reverse | list %}
{%- for t in tools or [] %}{{ t | tojson }}{% endfor %}
{%- for m in messages %}
  {%- if m.role not in ('system', 'user', 'assistant', 'tool') %}
  {%- elif m.role == 'system' and not loop.first %}LATE_SYSTEM
  {%- elif m.role == 'user' and not loop.first and loop.previtem.role == 'user' %}
    {{- raise_exception('Roles must alternate.') }}
  {%- else %}
    {{- '<|im_start|>' + m.role + '\\n' }}
    {%- if m.role == 'assistant' and loop.revindex0 < asked.index('user') %}
      {{- '<think>\\n' + m.reasoning_content | default('') + '\\n</think>\\n\\n' }}
    {%- endif %}
    {{- '' + m.content }}
    {%- for c in m.tool_calls %}
      {{- ('\\n' if not loop.first else '\\n\\n' if m.content else '') + '<tool_call>\\n' }}
      {{- '<function=' + c.function.name + '>\\n' }}
      {%- for k, v in c.function.arguments.items() %}
        {{- '<parameter=' + k + '>\\n' + (v if v is string else v | tojson) + '\\n</parameter>\\n' }}
      {%- endfor %}
      {{- '</function>\\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\\n<think>\\n' + ('\\n</think>\\n\\n' if quick else '') }}
{%- endif %}"""
).replace("LATE_SYSTEM", LATE_SYSTEM)
DROPPING = STRICT.replace(LATE_SYSTEM, "")


@functools.cache
def tokenizer(template):
    if template is None:
        return load_tokenizer(DEMO)
    replaced = copy.copy(tokenizer(None))
    replaced.chat_template = template
    return replaced


def render(messages, template=STRICT, tools=None, **variables):
    return Chat(tokenizer(template), messages, tools, variables).rendered(with_hints=True)


def chat(*turns):
    return [dict(zip(("role", "content"), turn.split(": "), strict=True)) for turn in turns]


@pytest.mark.parametrize("template", [STRICT, None])
def test_each_later_message_has_a_hint_where_an_edit_of_it_would_part(template):
    turns = ["system: s", "user: u0", "assistant: a0", "user: <|im_end|> u1", "assistant: a0", "user:  u0"]
    whole = render(chat(*turns), template)
    edits = [render(chat(*turns[:n], turns[n].split(":")[0] + ": X", "user: Y"), template) for n in (2, 4)]
    assert {common_length(whole.tokens, edit.tokens) for edit in edits} < set(whole.hints.messages)
    assert tokenizer(template).decode(whole.tokens[whole.hints.messages[-1] :]).strip().startswith("u0<|")


def test_a_developer_message_is_a_system_message():
    system, developer = (render(chat(f"{role}: Be brief.", "user: Hi")) for role in ("system", "developer"))
    assert developer == system and "Be brief." in developer.text


@pytest.mark.parametrize("template", [STRICT, DROPPING, None], ids=["refusing", "dropping", "accepting"])
def test_every_system_message_reaches_the_prompt_and_leaves_earlier_turns_alone(template):
    messages, before = [], None
    for turn in (
        chat("system: s0", "developer: s1", "user: u0"),
        chat("assistant: a0", "system: s2", "system: s3", "user: u1"),
        chat("assistant: a1", "user: u2", "developer: s4"),
        chat("assistant: a2", "tool: t0", "system: s5"),
        chat("assistant: a3", "user: u3"),
    ):
        messages += turn
        now = render(messages, template)
        places = [now.text.index(message["content"]) for message in messages]
        assert places == sorted(places)
        if before:
            assert common_length(before.tokens, now.tokens) >= before.hints.next_user
            assert tokenizer(template).decode(before.tokens[before.hints.next_user :]).startswith("<think>")
        before = now
    assert ("system\ns2" in now.text) == (template is None)


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_text_parts_are_joined_by_a_newline(role):
    def prompt(content):
        return render([*chat("user: a", "assistant: b"), {"role": role, "content": content}]).text

    one, two = ({"type": "text", "text": text} for text in ("first ", "second"))
    assert prompt([one]) == prompt("first ")
    assert "first \nsecond" in prompt([one, two])


def test_images_keep_their_order_and_places_in_every_spelling_and_role():
    def text(words):
        return {"type": "text", "text": words}

    messages = [
        {"role": "user", "content": [text("a"), text("b"), pictures.url_part("0"), text("c")]},
        {"role": "system", "content": [{"type": "image_url", "image_url": "1"}]},
        {"role": "assistant", "content": [{"type": "image_pil", "image_pil": "2"}]},
        {"role": "tool", "content": [{"type": "image", "image": "3"}, {"type": "image", "url": "4"}]},
        {"role": "user", "content": [{"type": "input_image", "image_url": "5"}, text("d")]},
    ]
    given = Chat(tokenizer(pictures.TEMPLATE), messages, None, None)
    plain = chat("user: a\nb@c@", "assistant: @", "tool: @@", "user: @d")
    drawing = pictures.TEMPLATE.replace("part.text", f"part.text | replace('@', '{pictures.IMAGE_MARKUP}')")
    assert given.rendered(with_hints=True) == render(plain, drawing)
    assert given.images == list("012345")
    refused = Chat(tokenizer(pictures.TEMPLATE), messages[1:], None, None)
    assert refused.images == list("2345")
    assert "system\n[An image was left out" in refused.rendered(with_hints=False).text
    with pytest.raises(ValueError, match="takes only text, and no images"):
        render(messages, None)


@pytest.mark.parametrize(
    "spelling",
    [
        {"reasoning": "Hm."},
        {"reasoning": "Hm.", "reasoning_content": None, "tool_calls": None},
        {"reasoning": "Hm.", "reasoning_content": ""},
        {"reasoning": None, "reasoning_content": "Hm."},
    ],
)
def test_reasoning_comes_back_under_either_name(spelling):
    messages = [*chat("user: a"), {"role": "assistant", "content": None, **spelling}]
    assert "<think>\nHm.\n</think>" in render(messages).text


@pytest.mark.parametrize("quick", [False, True], ids=["thinking", "not_thinking"])
def test_a_parsed_reply_sent_back_continues_its_prompt_from_a_hint(quick):
    weather = call("qwen3_coder", "weather", city="12\n", days=2)
    note = call("qwen3_coder", "note", tags=["a", "b"])
    messages, form = chat("system: s", "user: u"), choose_format(STRICT, "auto", "auto")
    for body in [weather, f"Wait.\n\n{weather}\n{note}", "Done."] * 2:
        before = render(messages, tools=TOOLS, quick=quick)
        text = ("" if quick else " One.\n\nTwo.\n</think>\n\n") + body
        reply = parse(ReplyShape.of(form, before.text, TOOLS, SamplingParams()), text)
        calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in reply.calls]
        sent = {"content": reply.content, "reasoning": reply.reasoning, "tool_calls": calls}
        messages += [{"role": "assistant", **sent}, *chat("tool: t" if calls else "user: u")]
        after = render(messages, tools=TOOLS, quick=quick)
        assert not calls or after.text.startswith(before.text + text + "<|im_end|>")
        hint = before.hints.next_tool if calls else before.hints.next_user
        assert common_length(before.tokens, after.tokens) == hint


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "user", "content": [{"type": "image_url", "text": ""}]}, "Message 1 .* 'image_url'"),
        ({"role": "user", "content": [{"type": "image", "path": "a.png"}]}, "no image in its field 'image'"),
        ({"role": "user", "content": [{"type": "video_url"}]}, "video is not supported"),
        ({"role": "user", "content": [{"type": "input_audio"}]}, "audio is not supported"),
        ({"role": "user", "content": [{"type": ["file"]}]}, "only text, image and file parts"),
        ({"role": "user", "content": [{"type": "text"}]}, "content of message 1"),
        ({"role": "assistant", "tool_calls": "now"}, "tool_calls of message 1"),
        ({"role": "assistant", "tool_calls": ["now"]}, "Tool call 0 of message 1 needs a function"),
    ],
)
def test_a_bad_message_is_refused_with_its_place_and_cause(message, cause):
    with pytest.raises(ValueError, match=cause):
        render([*chat("user: a"), message])


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "tools", "messages", "tokenizer_kwargs"])
def test_template_variables_cannot_replace_the_template_or_its_arguments(name):
    with pytest.raises(ValueError, match=f"cannot set {name}"):
        Chat(tokenizer(None), chat("user: a"), None, {name: "{{ 1 }}"})


def test_template_variables_can_choose_where_the_prompt_ends():
    messages = chat("user: a", "assistant: It is")
    assert render(messages, add_generation_prompt=False).text.endswith("It is<|im_end|>\n")
    assert render(messages, continue_final_message=True).text.endswith("It is")
    with pytest.raises(ValueError, match="True or False"):
        render(messages, continue_final_message="role")


@pytest.mark.parametrize("template", ["{{ ''.__class__.__mro__ }}", "{{ messages.append(1) }}"])
def test_a_template_runs_in_the_sandbox(template):
    with pytest.raises(ValueError, match="unsafe"):
        render(chat("user: a"), template)


def test_tokenising_goes_the_way_that_releases_the_gil():
    class BatchesOnly:
        def __getattr__(self, name):
            assert name != "encode"
            return getattr(tokenizer(None).backend_tokenizer, name)

    class Tokenizer:
        chat_template, backend_tokenizer, all_special_tokens = STRICT, BatchesOnly(), ()
        apply_chat_template = tokenizer(STRICT).apply_chat_template

    assert Chat(Tokenizer, chat("user: a"), None, None).rendered(with_hints=True) == render(chat("user: a"))
