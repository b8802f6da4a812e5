"""`hybridserve serve`: the OpenAI-compatible server."""

import contextlib
import dataclasses
import gc
import os
import socket
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from hybridserve.cli.flags import MODEL_HELP, engine_flags, with_flags
from hybridserve.cli.serve.foreign_flags import translate
from hybridserve.options import EngineOptions
from hybridserve.server import address
from hybridserve.server.options import ServerOptions
from hybridserve.utils.console import log


class ServeCommand(TyperCommand):
    """A command that also takes vLLM's and SGLang's spellings of its flags."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [parameter for parameter in self.params if isinstance(parameter, TyperOption)]
        flags = {flag: not each.is_flag for each in options for flag in (*each.opts, *each.secondary_opts)}
        return super().parse_args(ctx, translate(args, flags, str(self.name)))


@engine_flags
@with_flags("server", ServerOptions)
def serve(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    *,
    server: dict[str, Any],
    engine: dict[str, Any],
    trust_remote_code: Annotated[
        bool, typer.Option(help="Changes nothing: no checkpoint's code is ever run.")
    ] = False,
    enable_auto_tool_choice: Annotated[
        bool, typer.Option("--enable-auto-tool-choice", help="Changes nothing: it is always on.")
    ] = False,
) -> None:
    """Serve OpenAI's API over HTTP. vLLM's and SGLang's spellings of these options work too."""
    options = ServerOptions(**server)
    keys = options.keys or _key_in_environment()
    options = dataclasses.replace(options, served_model_name=options.names or [model], api_key=keys)
    engine_options = EngineOptions.from_keywords(engine)  # so that a mistake shows before the slow imports
    if trust_remote_code:
        log.info("--trust-remote-code changes nothing: no checkpoint's code is ever run here.")
    with _leaders_socket(options, engine_options) or contextlib.nullcontext() as sock:
        from hybridserve.async_llm import AsyncLLM
        from hybridserve.server import lifecycle

        with AsyncLLM(model, **engine) as llm:
            assert sock is not None  # a follower has exited by now
            gc.collect()
            gc.freeze()  # or a full collection would walk all of JAX's objects, and stall every stream
            engine_lived = lifecycle.serve(llm, sock, options)
    if not engine_lived:
        raise typer.Exit(1)


def _key_in_environment() -> list[str] | None:
    """Reads VLLM_API_KEY. Ignoring it would leave a deployment that came from vLLM open to all."""
    if (key := os.environ.get("VLLM_API_KEY")) is None:
        return None
    if not key.strip():
        raise ValueError("VLLM_API_KEY must not be empty; unset it to serve without a key.")
    log.info("Requests need the key in VLLM_API_KEY.")
    return [key]


def _leaders_socket(options: ServerOptions, engine: EngineOptions) -> socket.socket | None:
    """Binds the port on the leader. The hosts join first, so that all of them hear if the port is taken."""
    if not engine.many_hosts:
        return address.bind(options.host, options.port)
    from hybridserve.setup.hosts.joining import job_for

    job = job_for(engine)
    with job.starting():
        return address.bind(options.host, options.port) if job.leads else None
