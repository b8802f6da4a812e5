"""A conversation in the form in which Claude Code sends it."""

import itertools
import operator

from transformers import AutoTokenizer

from hybridserve.models.checkpoint.files import DEMO_FOLDER
from scripts.fixtures.corpus import CHAT_TEMPLATE
from tests.engines import on_worker_of
from tests.server.anthropic_api.talk import GREEDY, LOOKUP, client_of, text
from tests.server.talk import LOOKUP_TOOL, NOTES, question
from tests.servers import MODEL, serving

pytestmark = on_worker_of("recall")
TEMPLATE = (
    "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('Too late.') }}{% endfor %}"
    + CHAT_TEMPLATE
)
"""Like Qwen's, it refuses a late system message, and drops the reasoning before the user's last message."""
MARK = {"cache_control": {"type": "ephemeral"}}
REMINDER = "Notes:"  # the recall model knows few words


class Session:
    """Keeps the same chat for transformers, which so gives each prompt and what was computed before it."""

    def __init__(self, client):
        self.client, self.tokenizer = client, AutoTokenizer.from_pretrained(DEMO_FOLDER)
        self.messages, self.chat, self.computed = [], [NOTES], []

    def tokens(self, **ending):
        given = {"tools": [LOOKUP_TOOL], "chat_template": TEMPLATE, "return_dict": False}
        return self.tokenizer.apply_chat_template(self.chat, **given, **ending)

    def say(self, role, block, words):
        self.messages.append({"role": "user", "content": [block]})
        self.chat.append({"role": role, "content": words})

    def remind(self):
        self.messages.append({"role": "system", "content": [text(REMINDER)]})
        self.chat[-1]["content"] += f"\n\n{REMINDER}"

    def send(self):
        count, (*earlier, newest) = len(self.computed), self.messages
        header = f"x-anthropic-billing-header: cc_version=2.1.0.{count:03x}; cc_entrypoint=cli;"
        with self.client.beta.messages.stream(
            model=MODEL,
            max_tokens=32000,
            system=[text(header), text(NOTES["content"], **MARK)],
            messages=[*earlier, newest | {"content": [newest["content"][0] | MARK]}],
            tools=[*(LOOKUP | {"name": f"more_{i}", "defer_loading": True} for i in range(count)), LOOKUP],
            thinking={"type": "adaptive", "display": "omitted" if count % 4 else "summarized"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            metadata={"user_id": f"request {count}"},
            betas=["claude-code-20250219", "one-of-next-year"],
            extra_body=GREEDY | {"a_field_of_next_year": {}},
        ) as stream:
            return stream.get_final_message()

    def ask(self):
        """Checks the reply's usage, adds the reply to the conversation, and returns its last block."""
        reply, prompt = self.send(), self.tokens(add_generation_prompt=True)
        shared = [sum(itertools.takewhile(bool, map(operator.eq, prompt, each))) for each in self.computed]
        hit = max(shared, default=0)
        assert (reply.usage.cache_read_input_tokens, reply.usage.input_tokens) == (hit, len(prompt) - hit)

        _, last = reply.content
        self.messages.append({"role": "assistant", "content": [each.to_dict() for each in reply.content]})
        if last.type == "tool_use":
            call = {"function": {"name": last.name, "arguments": last.input}}
            fields = {"reasoning_content": "I need the tool.", "tool_calls": [call]}
        else:
            fields = {"reasoning_content": "I will read the notes.", "content": last.text}
        self.chat.append({"role": "assistant", **fields})
        self.computed.append(self.tokens()[: len(prompt) + reply.usage.output_tokens - 1])
        return last


def test_ten_turns_reuse_all_that_the_template_leaves_unchanged():
    names = "heron", "wolf", "yak", "crane", "lynx", "moose", "otter", "seal", "yak", "swan"
    with serving("recall", chat_template=TEMPLATE) as url, client_of(url) as client:
        session = Session(client)
        for turn, name in enumerate(names):
            words = f"Look up {name}." if turn % 2 else question(name)["content"]
            session.say("user", text(words), words)
            if turn % 4 == 0:
                session.remind()
            for step in range(3):  # a reminder can make this model look up one more name
                if (block := session.ask()).type == "text":
                    break
                found = f"Found {block.input['name']} 61{turn}."
                session.say("tool", {"type": "tool_result", "tool_use_id": block.id, "content": found}, found)
                if turn % 4 == 1 and step == 0:
                    session.remind()
    results = [message["content"] for message in session.chat if message["role"] == "tool"]
    assert len(results) >= 5 and sum(REMINDER in result for result in results) == 3
