"""The `hybridserve` command. Each subcommand imports the engine only when it runs."""

import os
import re
import sys

import typer

from hybridserve.cli import audit, bench, chat, convert, demo, doctor, generate, plan, serve
from hybridserve.cli.eval import evaluate
from hybridserve.cli.flags import Version

app = typer.Typer(
    help="An inference engine for hybrid attention and recurrent models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in demo.demo, generate.generate, chat.chat, bench.bench, audit.audit, doctor.doctor:
    app.command()(command)
app.command(cls=serve.ServeCommand)(serve.serve)
app.command(cls=serve.ServeCommand)(plan.plan)
app.command("eval")(evaluate)
app.command()(convert.convert)


@app.callback()
def _before_any_command(version: Version = False) -> None:
    """Gives the program itself its flags."""


def main() -> None:
    try:
        app(prog_name="hybridserve")
    except BrokenPipeError:  # the reader, such as `head`, has all it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError) as error:
        message = re.sub(r"(?<=://)[^\s/]*@", "", str(error))  # a URL that it quotes may have a password
        print(f"hybridserve: error: {message}", file=sys.stderr)
        sys.exit(2)
