"""Which parsers a template or a name stands for."""

import pytest

from hybridserve.options import EngineOptions
from hybridserve.text.parsers import tool_calls
from hybridserve.text.parsers.formats import ReasoningSyntax, ReplyFormat, choose_format
from tests.text.test_template import FORMS

XML = "{{ '<tool_call>\\n<function=' ~ f.name }}"
GAPS = {"qwen3": "\n\n", "nemotron_v3": "\n", "glm45": ""}


def named(reasoning, calls):
    thinking = reasoning and ReasoningSyntax(GAPS[reasoning])
    return ReplyFormat(thinking, calls and getattr(tool_calls, calls.upper()))


@pytest.mark.parametrize(
    ("template", "reasoning", "calls"),
    [
        ("{{ '\\n</think>\\n\\n' }} {{ '</think>\\n' in text }}" + XML, "qwen3", "qwen3_coder"),
        (
            "{{ '\\n</think>\\n' ~ text if thought else '<think></think>' }}" + XML,
            "nemotron_v3",
            "qwen3_coder",
        ),
        (
            "{{ '<think></think>' }}{{ '<TOOLCALL>[{\"name\": 1, \"arguments\": 2}]' }}",
            "qwen3",
            "nemotron_json",
        ),
        ("{{ '</think>' }}\n<tool_call>{{ f.name }}<arg_key>", "glm45", "glm47"),
        ("<|tool_calls_section_begin|>{{ f['arguments'] }}", None, "kimi_k2"),
        ('<tool_call>{\\"name\\": 1, \\"arguments\\": 2}', None, "hermes"),
        ("<tool_call>\\n{'arguments': 2, 'name': 1}", None, "hermes"),
        ("<tool_call>{{ f['arguments'] }}<invoke>", None, None),
        (None, None, None),
    ],
)
def test_parsers_are_chosen_by_the_template(template, reasoning, calls):
    assert choose_format(template, "auto", "auto") == named(reasoning, calls)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("none", "none"), (None, None)),
        (("qwen3", "qwen3_xml"), ("qwen3", "qwen3_coder")),
        (("qwen3-thinking", "qwen25"), ("qwen3", "hermes")),
        (("deepseek_r1", "granite4"), ("qwen3", "hermes")),
        (("nemotron_3", "nemotron_json"), ("nemotron_v3", "nemotron_json")),
        (("glm47", "glm45"), ("glm45", "glm47")),
        (("none", "kimi_k2"), (None, "kimi_k2")),
    ],
)
def test_other_engines_names_overrule_the_template(flags, expected):
    assert choose_format("</think>" + XML, *flags) == named(*expected)


@pytest.mark.parametrize("name", ["auto", *GAPS])
@pytest.mark.parametrize(
    ("form", "gaps"), [("tight_reasoning", ("", "\n")), ("query_first", ("\n\n", "\n\n"))]
)
def test_the_gaps_after_the_reasoning_are_the_templates_whatever_the_name(name, form, gaps):
    syntax = choose_format(FORMS[form], name, "auto").reasoning
    assert (syntax.gap, syntax.call_gap) == gaps


def test_an_unknown_name_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=r"tool_call_parser must be one of .*kimi_k2.*not 'mistral'"):
        EngineOptions(tool_call_parser="mistral")
