"""The flags of `baton bench serve`, `placement`, `rebalance`, `prediction` and `steps`."""

from dataclasses import dataclass
from pathlib import Path

from baton.core.settings import flag


@dataclass(frozen=True)
class LoadSettings:
    trace: Path | None = flag(None, "Take times and lengths from this CSV or JSON-lines file.")
    input_len: int = flag(128, "Prompt tokens, without a trace.", low=1)
    output_len: int = flag(64, "Output tokens, without a trace.", low=1)
    limit: int | None = flag(None, "Requests to send. Default: 100, or the whole trace.", low=1)
    scale: float = flag(1.0, "Multiplies all lengths.", low=0, high=1000)
    request_rate: float | None = flag(
        None, "Requests a second. Default: the trace's own pace, or all at once.", low=0
    )
    concurrency: int | None = flag(None, "Most requests under way at once.", low=1)
    vocab_size: int = flag(32_000, "Prompts are random token ids below this.", low=1)
    seed: int | None = flag(None, "Default: a new one, so that no cache knows the prompts.")


@dataclass(frozen=True)
class ReportSettings:
    slo: str | None = flag(None, "Targets for goodput, such as ttft=1s,tpot=15ms.")
    json: Path | None = flag(None, "Write the results, and each request's, to this file.")
    plot: Path | None = flag(None, "Write a plot to this .png, .svg or .pdf file.")


@dataclass(frozen=True)
class SimulationSettings:
    trace: Path | None = flag(None, "Times, lengths and prefixes: a CSV or JSON-lines file.")
    limit: int | None = flag(None, "Requests to play. Default: the whole trace.", low=1)
    speed_up: float = flag(2.0, "Multiplies the trace's rate.", low=0)
    prefill: int = flag(8, "Prefill nodes.", low=1)
    decode: int = flag(8, "Decode nodes.", low=1)
    pool_tokens: int = flag(420_000, "Tokens in each node's KV pool.", low=1)
    block_size: int = flag(512, "Tokens in a KV block. Small ones are slow to simulate.", low=1)
    profile: Path | None = flag(
        None, "The output of baton bench roofline --json. Default: Llama-3.1-8B on an H100."
    )


@dataclass(frozen=True)
class RebalanceSettings:
    trace: Path | None = flag(None, "Play this file lap after lap, in place of the phases.")
    nodes: int = flag(16, "Prefill and decode nodes together.", low=2, high=1024)
    slo: str = flag("ttft=1s,tpot=15ms", "Latency targets.")
    phase_seconds: float = flag(600.0, "A run lasts three phases.", low=10, high=86_400)
    pool_tokens: int = flag(420_000, "Tokens in each node's KV pool.", low=512)
    profile: Path | None = flag(
        None, "The output of baton bench roofline --json. Default: Llama-3.1-8B on an H100."
    )
    confirm: bool = flag(False, "Repeat --rebalance's run on the real router and scheduler. Slow.")


@dataclass(frozen=True)
class PredictionSettings:
    input_len: int = flag(1500, "The median of the prompts' tokens.", low=1)
    output_len: int = flag(150, "The median of the answers' tokens.", low=2)
    limit: int = flag(800, "Requests in each run.", low=2, high=4096)


@dataclass(frozen=True)
class StepsSettings:
    slo: str | None = flag("ttft=2s,tpot=15ms", "Latency targets. Steps are sized to tpot.")
    chunk_sizes: str = flag("256,384,512,2048,8192", "The fixed step budgets to compare with.")
    input_len: int = flag(8192, "Prompt tokens.", low=1)
    output_len: int = flag(128, "Output tokens.", low=2)
    limit: int = flag(80, "Requests at each rate that is tried.", low=2, high=4096)
    hardware: str | None = flag(
        None, "Simulate h100, h200, or a file with the output of baton bench roofline --json."
    )
