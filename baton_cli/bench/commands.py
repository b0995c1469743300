"""The subcommands of `baton bench`. Each imports its benchmark only when it runs."""

from typing import Annotated

import typer

from baton.core.settings import (
    Device,
    EngineSettings,
    ModelSettings,
    RouterSettings,
    TlsSettings,
    TopologySettings,
    TransferSettings,
)
from baton_cli.bench.settings import (
    LoadSettings,
    PredictionSettings,
    RebalanceSettings,
    ReportSettings,
    SimulationSettings,
    StepsSettings,
)
from baton_cli.flags import AsJson, Model, ModelCommand, ServerSettings, with_flags

app = typer.Typer(help="Measure Baton on this machine.", no_args_is_help=True)


@app.command(cls=ModelCommand)
@with_flags
def prediction(
    model: Model,
    wanted: PredictionSettings,
    topology: TopologySettings,
    checkpoint: ModelSettings,
    engine: EngineSettings,
    transfer: TransferSettings,
    as_json: AsJson = False,
) -> None:
    """Load a real cluster, by default one mixed node, and compare it with its simulation."""
    from baton_cli.bench.prediction import report
    from baton_cli.launch.launcher import ServeConfig

    topology = TopologySettings(mixed=1) if topology == TopologySettings() else topology
    order = ServeConfig(
        model, topology, RouterSettings(port=0), checkpoint, engine, transfer, TlsSettings()
    )
    report(order, wanted, as_json)


@app.command(cls=ModelCommand)
@with_flags
def steps(
    model: Model,
    wanted: StepsSettings,
    checkpoint: ModelSettings,
    engine: EngineSettings,
    as_json: AsJson = False,
) -> None:
    """Compare a mixed node's steps sized to --slo with fixed chunks: goodput and the p99 gap."""
    from baton_cli.bench.steps import report
    from baton_cli.launch.launcher import ServeConfig

    topology, router = TopologySettings(mixed=1), RouterSettings(port=0)
    order = ServeConfig(
        model, topology, router, checkpoint, engine, TransferSettings(), TlsSettings()
    )
    report(order, wanted, as_json)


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
    from baton_cli.bench import roofline
    from baton_cli.launch import launcher

    order = launcher.ServeConfig(
        model, topology, RouterSettings(port=0), checkpoint, engine, transfer, TlsSettings()
    )
    roofline.report(order, comparisons, as_json)


@app.command("cache", cls=ModelCommand)
@with_flags
def bench_cache(
    model: Model,
    checkpoint: ModelSettings,
    engine: EngineSettings,
    transfer: TransferSettings,
    as_json: AsJson = False,
) -> None:
    """Time a first token from each tier of the prefix cache, and decoding with fp8 KV."""
    from baton_cli.bench.cache import report
    from baton_cli.launch import launcher

    topology, router = TopologySettings(), RouterSettings(port=0)
    report(
        launcher.ServeConfig(model, topology, router, checkpoint, engine, transfer, TlsSettings()),
        as_json,
    )


@app.command()
@with_flags
def speculation(
    model: Model, checkpoint: ModelSettings, engine: EngineSettings, as_json: AsJson = False
) -> None:
    """Time answers with and without speculative decoding."""
    from baton_cli.bench.speculation import report
    from baton_cli.launch import launcher

    topology, router = TopologySettings(mixed=1), RouterSettings(port=0)
    defaults = TransferSettings(), TlsSettings()
    report(launcher.ServeConfig(model, topology, router, checkpoint, engine, *defaults), as_json)


@app.command("models")
@with_flags
def bench_models(
    dense: Annotated[str, typer.Argument(help="A model to time with and without FP8 weights.")],
    experts: Annotated[str, typer.Argument(help="One with experts, to decode at batch 32.")],
    latent: Annotated[str, typer.Argument(help="One with latent attention: only its config.")],
    checkpoint: ModelSettings,
    engine: EngineSettings,
    as_json: AsJson = False,
) -> None:
    """Time FP8 weights, experts and latent attention, on one mixed node."""
    from baton_cli.bench.models import report
    from baton_cli.launch import launcher

    topology, router = TopologySettings(mixed=1), RouterSettings(port=0)
    order = launcher.ServeConfig(
        dense, topology, router, checkpoint, engine, TransferSettings(), TlsSettings()
    )
    if not report(order, experts, latent, as_json):
        raise typer.Exit(1)


@app.command("sleep", cls=ModelCommand)
@with_flags
def bench_sleep(
    model: Model,
    topology: TopologySettings,
    checkpoint: ModelSettings,
    engine: EngineSettings,
    transfer: TransferSettings,
    as_json: AsJson = False,
) -> None:
    """Time sleep, wake and an update from a trainer. Leave room for its copy of the weights."""
    from baton_cli.bench.sleep import report
    from baton_cli.launch import launcher

    order = launcher.ServeConfig(
        model, topology, RouterSettings(port=0), checkpoint, engine, transfer, TlsSettings()
    )
    report(order, as_json)


@app.command("bodies", cls=ModelCommand)
@with_flags
def bench_bodies(
    model: Model, checkpoint: ModelSettings, engine: EngineSettings, as_json: AsJson = False
) -> None:
    """Send costly requests, and measure their time, their memory and another stream's gaps."""
    from baton_cli.bench.bodies import report
    from baton_cli.launch import launcher

    topology, router = TopologySettings(mixed=1), RouterSettings(port=0)
    defaults = TransferSettings(), TlsSettings()
    report(launcher.ServeConfig(model, topology, router, checkpoint, engine, *defaults), as_json)


@app.command("serve")
@with_flags
def bench_serve(server: ServerSettings, load: LoadSettings, wanted: ReportSettings) -> None:
    """Load any OpenAI-compatible server, and report its latency, throughput and goodput."""
    from baton_cli.bench.serve import report

    if not report(server, load, wanted):
        raise typer.Exit(1)


@app.command("placement")
@with_flags
def bench_placement(simulation: SimulationSettings, as_json: AsJson = False) -> None:
    """Compare the placement policies on a simulated cluster, and time a placement."""
    from baton_cli.bench.placement import report

    report(simulation, as_json)


@app.command("rebalance")
@with_flags
def bench_rebalance(simulation: RebalanceSettings, as_json: AsJson = False) -> None:
    """Compare --rebalance with the best fixed split, on a simulated cluster."""
    from baton_cli.bench.rebalance import report

    report(simulation, as_json)


@app.command("transfer")
@with_flags
def bench_transfer(
    transfer: TransferSettings,
    device: Annotated[
        Device, typer.Option(help="Where the pools are.", envvar="BATON_DEVICE")
    ] = Device.AUTO,
    size_mib: Annotated[
        int | None, typer.Option(help="MiB in a run. Default 1,024 on a GPU, 256 on a CPU.", min=1)
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Time each transport on scattered blocks, beside a bare copy over the same link."""
    from baton_cli.bench.specs import TransferBench
    from baton_cli.bench.transfer import report

    report(TransferBench(device, transfer, size_mib), as_json)
