"""A tokenizer that comes as tiktoken ranks and code, and replies in its control tokens."""

import base64
import json

import pytest

from hybridserve import SamplingParams
from hybridserve.outputs import CompletionOutput
from hybridserve.text.detokenizer import IncrementalDetokenizer
from hybridserve.text.grammars.builder import ConstraintBuilder
from hybridserve.text.grammars.masks import TokenMasker
from hybridserve.text.parsers.formats import choose_format
from hybridserve.text.parsers.reply import ChatRequest, ParsedReply, ReplyReader
from hybridserve.text.parsers.shape import ReplyShape
from hybridserve.text.tokenizer import keep_in_text, load_tokenizer, template_text
from tests.text.parsers.replies import TOOLS, call, calls, strict

MERGED = b"oB", b"Ba", b"Bar", b"fo", b"foo"
SOURCE = r'''
raise SystemExit("This must never run.")

class Tokenizer:
    pat_str = "|".join([r"""[\p{Han}]+""", r"\p{Lu}?[\p{Ll}\p{Lo}&&[^\p{Han}]]+", r"\s|\S"])
'''
END = 262
CONTROLS = "calls_section_begin", "calls_section_end", "call_begin", "call_argument_begin", "call_end"
ADDED = {END: "[EOS]", **{265 + index: f"<|tool_{name}|>" for index, name in enumerate(CONTROLS)}}
OSLO = "weather", {"city": "Oslo"}


@pytest.fixture
def folder(tmp_path):
    tokens = [*(bytes([byte]) for byte in range(256)), *MERGED]
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    config = {
        "auto_map": {"AutoTokenizer": ["tokenization_own.Tokenizer", None]},
        "added_tokens_decoder": {index: {"content": text, "special": True} for index, text in ADDED.items()},
        "eos_token": "[EOS]",
    }
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "tokenization_own.py").write_text(SOURCE)
    (tmp_path / "chat_template.jinja").write_text("{{ eos_token }}{# <|tool_calls_section_begin|> #}")
    return tmp_path


def test_text_is_cut_by_the_checkpoints_own_pattern_and_added_tokens_keep_their_ids(folder):
    tokenizer, text = load_tokenizer(folder), "fooBar 漢<|tool_call_end|>[EOS]"
    # Were fooBar one word, as under transformers' pattern, oB would merge first.
    assert tokenizer.encode(text) == [260, 258, *" 漢".encode(), 269, END]
    assert tokenizer.decode(tokenizer.encode(text)) == text and tokenizer.eos_token_id == END
    assert tokenizer.apply_chat_template([{"role": "user", "content": ""}], tokenize=False) == "[EOS]"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenization_own.py", None, "never run, so add a tokenizer.json"),
        ("tokenization_own.py", "pat_str = '|'.join(['a', more()])", "never run, so add a tokenizer.json"),
        ("tiktoken.model", None, "never run, so add a tokenizer.json"),
        ("tiktoken.model", "YQ== 0\nYg== 2\n", "must count from 0"),
        ("tiktoken.model", "version https://git-lfs", "cannot be read"),
    ],
)
def test_a_tokenizer_that_cannot_be_rebuilt_is_refused(folder, name, content, cause):
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    with pytest.raises(ValueError, match=cause):
        load_tokenizer(folder)


def prepare(folder, prompt, tools, params, reasoning="auto"):
    tokenizer = load_tokenizer(folder)
    reply_format = choose_format(template_text(tokenizer), reasoning, "auto")
    keep_in_text(tokenizer, reply_format.markers)
    shape = ReplyShape.of(reply_format, prompt, tools, SamplingParams())
    return tokenizer, shape, ConstraintBuilder(tokenizer, 270, frozenset({END})).build(shape, params)


def test_special_markers_pass_a_grammar_reach_the_parser_and_give_ids_that_count_on(folder):
    prompt, params = call("kimi_k2", "now"), SamplingParams()
    tokenizer, shape, constraints = prepare(folder, prompt, strict(TOOLS), params)
    masker, text = TokenMasker(constraints), IncrementalDetokenizer(tokenizer.backend_tokenizer, [0], params)
    tokens = tokenizer.encode(f"On it.{calls('kimi_k2', OSLO, ('now', {}))}[EOS]")
    for token in tokens:
        assert masker.masks([])[0][token // 8] >> token % 8 & 1, tokenizer.decode(token)
        masker.accept(token)
        text.add(token, may_stop=False)
    reader = ReplyReader(ChatRequest("0", prompt, [], params, None, None, None, shape=shape), tokenizer)
    reply = ParsedReply()
    reply.add(reader.events(CompletionOutput(0, text.settled, tokens, None, None, "stop", None)))
    assert reply.content == "On it."
    assert [made.id for made in reply.tool_calls] == ["functions.weather:1", "functions.now:2"]


def test_a_budget_waits_for_the_end_of_a_section_inside_the_reasoning(folder):
    params = SamplingParams(thinking_token_budget=1)
    tokenizer, _, constraints = prepare(folder, "<think>", TOOLS, params, "glm45")
    masker = TokenMasker(constraints)
    for token in tokenizer.encode(calls("kimi_k2", OSLO, OSLO)):
        assert masker.masks([]) == [constraints.vocabulary.everything]
        masker.accept(token)
    assert masker.masks([]) == [constraints.vocabulary.only(ord("<"))]
