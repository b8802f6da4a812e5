"""What `chat` and `demo` share."""

_THINK_END = "</think>"


def as_message(reply: str) -> dict[str, str]:
    """A reply as history, with its reasoning apart, for the chat template to keep or drop."""
    reasoning, found, content = reply.rpartition(_THINK_END)
    if not found:
        return {"role": "assistant", "content": reply}
    reasoning = reasoning.strip().removeprefix("<think>").strip()
    return {"role": "assistant", "reasoning_content": reasoning, "content": content.lstrip("\n")}
