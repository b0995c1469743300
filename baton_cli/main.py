"""The `baton` command. Each subcommand imports what it needs, so that `--help` is quick."""

import os
from importlib.metadata import version
from typing import Annotated

import typer

from baton.core.errors import BatonError
from baton.core.settings import (
    ClusterSettings,
    Device,
    EngineSettings,
    ModelSettings,
    NodeSettings,
    RouterSettings,
    TelemetrySettings,
    TlsSettings,
    TopologySettings,
    TransferSettings,
)
from baton.telemetry import logs
from baton_cli.bench.settings import (
    LoadSettings,
    RebalanceSettings,
    ReportSettings,
    ServerSettings,
    SimulationSettings,
)
from baton_cli.compat_flags import with_compat_flags
from baton_cli.flags import CONTEXT, AsJson, Model, ModelCommand, with_flags
from baton_cli.planner.command import plan, prediction, steps
from router.http import open_files

app = typer.Typer(
    context_settings=CONTEXT,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
bench = typer.Typer(help="Measure Baton on this machine.", no_args_is_help=True)
app.add_typer(bench, name="bench")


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


@app.command(cls=ModelCommand)
@with_compat_flags
@with_flags
def serve(
    model: Model,
    topology: TopologySettings,
    router: RouterSettings,
    checkpoint: ModelSettings,
    engine: EngineSettings,
    transfer: TransferSettings,
    tls: TlsSettings,
    reporting: TelemetrySettings,
) -> None:
    """Run a whole cluster on this host."""
    from baton_cli.launch import launcher, serve_command, telemetry

    telemetry.adopt(reporting)
    serve_command.serve(
        launcher.ServeConfig(model, topology, router, checkpoint, engine, transfer, tls)
    )


@app.command("router", cls=ModelCommand)
@with_compat_flags
@with_flags
def run_router(
    model: Model,
    cluster: ClusterSettings,
    router: RouterSettings,
    checkpoint: ModelSettings,
    tls: TlsSettings,
    reporting: TelemetrySettings,
    peer_port: Annotated[
        int,
        typer.Option(
            help="Port for other routers; 0 picks one.", envvar="BATON_PEER_PORT", min=0, max=65535
        ),
    ] = 0,
) -> None:
    """Run one router of a cluster across hosts."""
    from baton_cli.launch import membership, router_command, telemetry

    telemetry.adopt(reporting)
    member = membership.Membership.of(cluster, tls, router.host, peer_port)
    router_command.run(model, router, checkpoint, member)


@app.command("node", cls=ModelCommand)
@with_compat_flags
@with_flags
def run_node(
    model: Model,
    cluster: ClusterSettings,
    node: NodeSettings,
    checkpoint: ModelSettings,
    engine: EngineSettings,
    transfer: TransferSettings,
    tls: TlsSettings,
    reporting: TelemetrySettings,
) -> None:
    """Run one node of a cluster across hosts."""
    from baton_cli.launch import launcher, membership, node_command, telemetry

    telemetry.adopt(reporting)
    member = membership.Membership.of(cluster, tls, node.host, node.port)
    routing = RouterSettings(grace_period=node.grace_period)
    order = launcher.ServeConfig(
        model, TopologySettings(), routing, checkpoint, engine, transfer, tls
    )
    node_command.run(order, node, member)


@app.command()
def status(
    url: Annotated[str, typer.Option(help="A router.", envvar="BATON_URL")] = ServerSettings.url,
    admin_key: Annotated[
        str | None, typer.Option(help="Its operators' bearer token.", envvar="BATON_ADMIN_KEY")
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second.")] = False,
) -> None:
    """Show a cluster's nodes, queues, blocks and rates."""
    from baton_cli.status import show

    show(url, admin_key, watch)


@app.command()
@with_flags
def chat(
    server: ServerSettings,
    system: Annotated[
        str | None, typer.Option("--system", "--system-prompt", help="A system prompt.")
    ] = None,
) -> None:
    """Chat with a running server, or answer the question on standard input."""
    from baton_cli.chat import chat

    chat(server, system)


app.command(cls=ModelCommand)(plan)
bench.command(cls=ModelCommand)(prediction)
bench.command(cls=ModelCommand)(steps)


@bench.command(cls=ModelCommand)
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


@bench.command("cache", cls=ModelCommand)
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


@bench.command()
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


@bench.command("models")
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


@bench.command("sleep", cls=ModelCommand)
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


@bench.command("bodies", cls=ModelCommand)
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


@bench.command("serve")
@with_flags
def bench_serve(server: ServerSettings, load: LoadSettings, wanted: ReportSettings) -> None:
    """Load any OpenAI-compatible server, and report its latency, throughput and goodput."""
    from baton_cli.bench.serve import report

    if not report(server, load, wanted):
        raise typer.Exit(1)


@bench.command("placement")
@with_flags
def bench_placement(simulation: SimulationSettings, as_json: AsJson = False) -> None:
    """Compare the placement policies on a simulated cluster, and time a placement."""
    from baton_cli.bench.placement import report

    report(simulation, as_json)


@bench.command("rebalance")
@with_flags
def bench_rebalance(simulation: RebalanceSettings, as_json: AsJson = False) -> None:
    """Compare --rebalance with the best fixed split, on a simulated cluster."""
    from baton_cli.bench.rebalance import report

    report(simulation, as_json)


@bench.command("transfer")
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
    from baton_cli.bench.transfer import report
    from baton_cli.launch.specs import TransferBench

    report(TransferBench(device, transfer, size_mib), as_json)


@app.command()
@with_flags
def doctor(
    tls: TlsSettings,
    peer: Annotated[
        str | None, typer.Option(help="Try a real transfer to this node.", metavar="HOST:PORT")
    ] = None,
    rdma_devices: Annotated[
        str | None, typer.Option(help="RDMA NICs to try.", envvar="BATON_RDMA_DEVICES")
    ] = None,
) -> None:
    """Check this host's GPUs, RDMA devices, limits and versions."""
    from baton.wire.credentials import Credentials, Tls
    from baton_cli.doctor.report import DoctorSpec, report

    token = os.environ.get("BATON_CLUSTER_TOKEN", "")
    if peer and not token:
        raise BatonError("--peer needs the BATON_CLUSTER_TOKEN that the node was started with")
    if not report(DoctorSpec(peer, Credentials(token, Tls.load(tls)), rdma_devices)):
        raise typer.Exit(1)


def main() -> None:
    open_files.raise_limit()
    try:
        app(prog_name="baton")
    except BatonError as error:
        logs.exit_with(" ".join(str(error).split()))
