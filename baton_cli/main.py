"""The `baton` command. Each subcommand imports what it needs, so that `--help` is quick."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from baton.core.errors import BatonError
from baton.core.settings import EngineSettings, ModelSettings, RouterSettings, TopologySettings
from baton_cli.flags import CONTEXT, with_flags

app = typer.Typer(
    context_settings=CONTEXT,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
bench = typer.Typer(help="Measure Baton on this machine.", no_args_is_help=True)
app.add_typer(bench, name="bench")

Model = Annotated[
    str, typer.Argument(help="A Hugging Face name, or a folder.", envvar="BATON_MODEL")
]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"baton {version('baton-serve')}")
        raise typer.Exit


@app.callback()
def baton(
    _: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """Baton: a disaggregated LLM serving cluster."""


@app.command()
@with_flags
def serve(
    model: Model,
    topology: TopologySettings,
    router: RouterSettings,
    checkpoint: ModelSettings,
    engine: EngineSettings,
) -> None:
    """Run a whole cluster on this host."""
    from baton_cli import launcher, serving

    serving.serve(launcher.Order(model, topology, router, checkpoint, engine))


@bench.command()
@with_flags
def roofline(
    model: Model,
    topology: TopologySettings,
    checkpoint: ModelSettings,
    engine: EngineSettings,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Time a cluster over HTTP, against what the device's measured ceilings allow."""
    from baton_cli import launcher
    from baton_cli.bench import roofline

    order = launcher.Order(model, topology, RouterSettings(port=0), checkpoint, engine)
    roofline.report(order, as_json)


def main() -> None:
    try:
        app(prog_name="baton")
    except BatonError as error:
        sys.exit(f"baton: {' '.join(str(error).split())}")
