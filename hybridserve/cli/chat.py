"""`hybridserve chat`: a conversation in the terminal."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any

import typer

from hybridserve.cli.flags import MODEL_HELP, engine_flags, json_object, sampling_params, with_flags
from hybridserve.outputs import CompletionOutput, RequestOutput
from hybridserve.sampling_params import SamplingParams

_UNUSED = (
    "n",
    "logprobs",
    "prompt_logprobs",
    "prompt_logprobs_start",
    "tool_choice",
    "parallel_tool_calls",
    "detokenize",
)
_SOURCES = {"host": " from host memory", "storage": " from storage"}


@engine_flags
@with_flags("sampling", SamplingParams, without=_UNUSED, max_tokens=None)
def chat(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    *,
    system_prompt: Annotated[
        str | None, typer.Option("--system-prompt", "--system", help="A system message.")
    ] = None,
    chat_template_kwargs: Annotated[
        str | None, typer.Option(help='JSON, such as {"enable_thinking": true}.')
    ] = None,
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Talk to a model. Ctrl-C drops a reply, /reset starts afresh, and /exit or Ctrl-D leaves."""
    params = sampling_params(sampling)
    template_kwargs = json_object("--chat-template-kwargs", chat_template_kwargs)

    from hybridserve.async_llm import AsyncLLM
    from hybridserve.text.chat import require_template

    opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
    history = opening
    with AsyncLLM(model, **engine) as llm:
        require_template(llm.get_tokenizer())
        for line in _lines():
            if line == "/reset":
                history = opening
                continue
            asked = [*history, {"role": "user", "content": line}]
            try:
                reply = asyncio.run(_show(llm.chat(asked, params, chat_template_kwargs=template_kwargs)))
                history = [*asked, reply.message]
            except KeyboardInterrupt:
                print()
            except ValueError as error:
                if not sys.stdin.isatty():
                    raise
                print(f"{error} The message was not sent; /reset starts afresh.", file=sys.stderr)


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` line editing and history)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while (line := input("> " if interactive else "").strip()) not in ("/exit", "/quit"):
            if line:
                yield line


async def _show(stream: AsyncIterator[RequestOutput]) -> CompletionOutput:
    shown = ""
    async for output in stream:
        reply = output.outputs[0]
        print(reply.text[len(shown) :], end="", flush=True)
        shown = reply.text
    print(flush=True)
    cut = "; cut off at the length limit" if reply.finish_reason == "length" else ""
    print(f"[{reuse_of(output)}{cut}]", file=sys.stderr)
    return reply


def reuse_of(output: RequestOutput) -> str:
    source = _SOURCES.get(output.cache.tier or "", "")
    return f"{output.num_cached_tokens} of {len(output.prompt_token_ids)} prompt tokens reused{source}"
