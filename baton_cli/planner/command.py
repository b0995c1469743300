"""The commands for planning and for latency targets. They import the rest as they run."""

from baton.core.settings import (
    EngineSettings,
    ModelSettings,
    RouterSettings,
    TlsSettings,
    TopologySettings,
    TransferSettings,
)
from baton_cli.bench.settings import PredictionSettings, StepsSettings
from baton_cli.flags import AsJson, Model, with_flags
from baton_cli.planner.settings import PlanSettings, WorkloadSettings


@with_flags
def plan(
    model: Model,
    wanted: PlanSettings,
    workload: WorkloadSettings,
    checkpoint: ModelSettings,
    engine: EngineSettings,
    as_json: AsJson = False,
) -> None:
    """Simulate the layouts of some GPUs, and find the one with the highest goodput."""
    from baton_cli.planner.question import Question
    from baton_cli.planner.report import report

    report(Question.of(model, wanted, workload, checkpoint, engine), as_json)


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
