"""`hybridserve serve`: the HTTP server."""

import contextlib
import dataclasses
import gc
import os
import socket
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from hybridserve.cli.flags import MODEL_HELP, Version, engine_flags, with_flags
from hybridserve.cli.serve import preflight
from hybridserve.cli.serve.foreign_flags import translate
from hybridserve.options import EngineOptions
from hybridserve.server import address
from hybridserve.server.options import ServerOptions
from hybridserve.utils.console import log


class ServeCommand(TyperCommand):
    """A command that also takes vLLM's and SGLang's flags, and their --config file."""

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
    config: Annotated[  # `ServeCommand` has read it by now
        str | None,
        typer.Option(help="A YAML file of flags. The command line wins over it.", metavar="<file>"),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the flags, print the options that they set, and exit.")
    ] = False,
    download_dir: Annotated[
        str | None, typer.Option(help="The folder for models from the hub. Default: HF_HUB_CACHE.")
    ] = None,
    hf_token: Annotated[str | None, typer.Option(help="The token for the hub. Default: HF_TOKEN.")] = None,
    version: Version = False,
) -> None:
    """Serve OpenAI's and Anthropic's APIs over HTTP. vLLM's and SGLang's flags work too."""
    options = ServerOptions(**server)
    log.setLevel(options.log_level.upper())
    for variable, value in ("HF_HUB_CACHE", download_dir), ("HF_TOKEN", hf_token):
        if value:  # the hub's client reads them when it is imported
            os.environ[variable] = value
    options = dataclasses.replace(options, api_key=options.keys or _key_in_environment())
    if options.adapters:
        engine["enable_lora"] = True
    engine_options = EngineOptions.from_keywords(engine)  # so that a mistake shows before the slow imports
    preflight.check_server(options)
    if dry_run:
        preflight.check_engine(model, engine_options)
        print(preflight.described(model, options, engine_options, download_dir, hf_token), end="")
        return
    names = options.names or [preflight.without_logins(model)]  # the log, clients and metrics all show it
    options = dataclasses.replace(options, served_model_name=names)
    with _leaders_socket(options, engine_options) as sock:
        from hybridserve.async_llm import AsyncLLM
        from hybridserve.models.checkpoint.peft import read_adapter
        from hybridserve.server import lifecycle

        for adapter in (
            options.adapters.values() if sock else ()
        ):  # most faults then show before the model loads
            read_adapter(adapter.lora_path, engine_options.max_lora_rank)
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


@contextlib.contextmanager
def _leaders_socket(options: ServerOptions, engine: EngineOptions) -> Iterator[socket.socket | None]:
    """Binds the port on the leader. The hosts join first, so that all of them hear if the port is taken."""
    with contextlib.ExitStack() as stack:
        if engine.many_hosts:
            from hybridserve.setup.hosts.joining import job_for

            with (job := job_for(engine)).starting():
                sock = stack.enter_context(address.bound(options)) if job.leads else None
        else:
            sock = stack.enter_context(address.bound(options))
        yield sock
