"""The subcommands of `baton bench`. Each imports its benchmark only when it runs."""

from typing import TYPE_CHECKING, Annotated

import typer

from baton.core.settings import (
    Device,
    EngineSettings,
    ModelSettings,
    TopologySettings,
    TransferSettings,
)
from baton.telemetry import logs
from baton_cli.bench.settings import (
    PlacementSettings,
    PredictionSettings,
    RebalanceSettings,
    ReportSettings,
    StepsSettings,
)
from baton_cli.flags import AsJson, Model, ModelCommand, ServerSettings, with_flags
from baton_cli.planner.settings import LoadSettings

if TYPE_CHECKING:
    from baton_cli.launch.launcher import ServeConfig

app = typer.Typer(help="Measure Baton on this machine.", no_args_is_help=True)
_ONE_MIXED_NODE = TopologySettings(mixed=1)


def _cluster(
    model: str,
    checkpoint: ModelSettings,
    engine: EngineSettings,
    topology: TopologySettings = _ONE_MIXED_NODE,
    transfer: TransferSettings | None = None,
) -> "ServeConfig":
    """Starts this process's log, and describes the cluster that a benchmark is to run."""
    from baton_cli.launch.launcher import ServeConfig

    logs.configure("bench")
    transfer = transfer or TransferSettings()
    return ServeConfig(model, topology, checkpoint=checkpoint, engine=engine, transfer=transfer)


@app.command(cls=ModelCommand)
@with_flags
def roofline(
    model: Model,
    topology: TopologySettings,
    checkpoint: ModelSettings,
    engine: EngineSettings,
    transfer: TransferSettings,
    comparisons: Annotated[
        bool, typer.Option(help="Also time the router, and on a CPU transformers.")
    ] = True,
    as_json: AsJson = False,
) -> None:
    """Time a cluster over HTTP, against what the device's measured ceilings allow."""
    from baton_cli.bench.roofline import run

    run(_cluster(model, checkpoint, engine, topology, transfer), comparisons).show(as_json)


@app.command(cls=ModelCommand)
@with_flags
def cache(
    model: Model,
    checkpoint: ModelSettings,
    engine: EngineSettings,
    transfer: TransferSettings,
    as_json: AsJson = False,
) -> None:
    """Time a first token from each tier of the prefix cache, and decoding with fp8 KV."""
    from baton_cli.bench.cache import run

    run(_cluster(model, checkpoint, engine, TopologySettings(), transfer)).show(as_json)


@app.command()
@with_flags
def speculation(
    model: Model, checkpoint: ModelSettings, engine: EngineSettings, as_json: AsJson = False
) -> None:
    """Time answers with and without speculative decoding."""
    from baton_cli.bench.speculation import run

    run(_cluster(model, checkpoint, engine)).show(as_json)


@app.command()
@with_flags
def models(
    dense: Annotated[str, typer.Argument(help="A model to time with and without FP8 weights.")],
    experts: Annotated[str, typer.Argument(help="One with experts, to decode at batch 32.")],
    latent: Annotated[str, typer.Argument(help="One with latent attention: only its config.")],
    checkpoint: ModelSettings,
    engine: EngineSettings,
    as_json: AsJson = False,
) -> None:
    """Time FP8 weights, experts and latent attention, on one mixed node."""
    from baton_cli.bench.models import run

    run(_cluster(dense, checkpoint, engine), experts, latent).show(as_json)


@app.command(cls=ModelCommand)
@with_flags
def sleep(
    model: Model,
    topology: TopologySettings,
    checkpoint: ModelSettings,
    engine: EngineSettings,
    transfer: TransferSettings,
    as_json: AsJson = False,
) -> None:
    """Time sleep, wake and an update from a trainer. Leave room for its copy of the weights."""
    from baton_cli.bench.sleep import run

    run(_cluster(model, checkpoint, engine, topology, transfer)).show(as_json)


@app.command(cls=ModelCommand)
@with_flags
def bodies(
    model: Model, checkpoint: ModelSettings, engine: EngineSettings, as_json: AsJson = False
) -> None:
    """Send costly requests, and measure their time, their memory and another stream's gaps."""
    from baton_cli.bench.bodies import run

    run(_cluster(model, checkpoint, engine)).show(as_json)


@app.command(cls=ModelCommand)
@with_flags
def prediction(
    model: Model,
    settings: PredictionSettings,
    topology: TopologySettings,
    checkpoint: ModelSettings,
    engine: EngineSettings,
    transfer: TransferSettings,
    as_json: AsJson = False,
) -> None:
    """Load a real cluster, by default one mixed node, and compare it with its simulation."""
    from baton_cli.bench.prediction import run

    topology = _ONE_MIXED_NODE if topology == TopologySettings() else topology
    run(_cluster(model, checkpoint, engine, topology, transfer), settings).show(as_json)


@app.command(cls=ModelCommand)
@with_flags
def steps(
    model: Model,
    settings: StepsSettings,
    checkpoint: ModelSettings,
    engine: EngineSettings,
    as_json: AsJson = False,
) -> None:
    """Compare a mixed node's steps sized to --slo with fixed chunks: goodput and the p99 gap."""
    from baton_cli.bench.steps import run

    run(_cluster(model, checkpoint, engine), settings).show(as_json)


@app.command()
@with_flags
def serve(server: ServerSettings, load: LoadSettings, output: ReportSettings) -> None:
    """Load any OpenAI-compatible server, and report its latency, throughput and goodput."""
    from baton_cli.bench.serve import run

    run(server, load, output).show(as_json=False)


@app.command()
@with_flags
def placement(settings: PlacementSettings, as_json: AsJson = False) -> None:
    """Compare the placement policies on a simulated cluster, and time a placement."""
    from baton_cli.bench.placement import run

    run(settings).show(as_json)


@app.command()
@with_flags
def rebalance(settings: RebalanceSettings, as_json: AsJson = False) -> None:
    """Compare --rebalance with the best fixed split, on a simulated cluster."""
    from baton_cli.bench.rebalance import run

    run(settings).show(as_json)


@app.command()
@with_flags
def transfer(
    settings: TransferSettings,
    device: Annotated[
        Device, typer.Option(help="Where the pools are.", envvar="BATON_DEVICE")
    ] = Device.AUTO,
    size_mib: Annotated[
        int | None, typer.Option(help="MiB in a run. Default 1,024 on a GPU, 256 on a CPU.", min=1)
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Time each transport on scattered blocks, beside a bare copy over the same link."""
    from baton_cli.bench.transfer import run

    run(settings, device, size_mib).show(as_json)
