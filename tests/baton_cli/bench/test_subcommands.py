"""Subcommands of `baton bench`, run whole on the CPU."""

import json
import subprocess

import psutil
import pytest

from baton_cli.planner.simulation.hardware import find_hardware
from tests.support.checkpoints import DEEPSEEK_V3, write_shape
from tests.support.server import BATON, environment

pytestmark = pytest.mark.model


def bench(*arguments):
    command = [*BATON, "bench", *map(str, arguments), "--device", "cpu", "--json"]
    return json.loads(subprocess.check_output(command, env=environment()))


def test_the_transfer_bench_has_a_row_for_each_transport_and_block_size():
    rows = [row for row in bench("transfer", "--size-mib", 2)["rows"] if row["transport"] != "rdma"]
    cases = [(name, kib << 10) for name in ("shm", "tcp") for kib in (16, 64, 512)]
    assert [(row["transport"], row["block_bytes"]) for row in rows] == cases
    assert all(row["size_bytes"] == 2 << 20 and row["share"] > 0 for row in rows)


def test_the_roofline_counts_the_bytes_and_flops_of_the_model(tiny_model, tmp_path):
    result = bench("roofline", tiny_model, "--dtype", "float32", "--no-comparisons")
    in_layers, in_head = 3 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 96), 272 * 64
    decode, prefill, *_ = result["rows"]
    read_bytes = decode["floor_ms"] * result["read_bytes_per_s"] / 1e3
    context = (read_bytes / 4 - in_layers - in_head) / (3 * 2 * 32)
    assert 1024 + 80 < context < 2048
    flops = 2 * in_layers * 1024 + 2 * in_head + 3 * 4 * 64 * 1024 * 1025 / 2
    assert prefill["floor_ms"] == pytest.approx(1e3 * flops / result["flops_per_s"])
    assert 0 < result["idle_share"] < 1
    assert min(result[name] for name in ("hand_off", "first_token_steps", "start_s")) > 0
    (path := tmp_path / "cpu.json").write_text(json.dumps(result))
    assert find_hardware(str(path)).memory_bytes == psutil.virtual_memory().total


def test_a_prediction_stands_beside_what_a_real_node_did(tiny_model):
    lengths = "--input-len", 40, "--output-len", 8, "--limit", 12
    throughput, *latencies = bench("prediction", tiny_model, "--dtype", "float32", *lengths)["rows"]
    assert ["tokens/s" in row["figure"] for row in (throughput, *latencies)] == [True, False, False]
    for row in (throughput, *latencies):
        assert row["measured"] > 0
        assert row["quick"] == pytest.approx(row["simulated"], rel=0.25)


def test_each_model_is_timed_with_and_without_fp8_weights(tiny_model, tmp_path):
    latent = write_shape(tmp_path, **DEEPSEEK_V3)
    rows = bench("models", tiny_model, tiny_model, latent, "--dtype", "float32")["rows"]
    latent_rows, (*dense, experts, experts_fp8) = rows[:2], rows[2:]
    assert ["128 heads" in row["work"] for row in latent_rows] == [True, False]
    for plain, fp8 in [dense[::2], dense[1::2], (experts, experts_fp8)]:
        assert fp8["work"] == plain["work"].replace("float32", "fp8")
        assert plain["speed_up"] is None
        assert fp8["speed_up"] == plain["measured_ms"] / fp8["measured_ms"]


def test_the_cache_bench_has_every_tier_and_skips_what_does_not_fit(tiny_model):
    result = bench("cache", tiny_model, "--max-model-len", 100)
    assert "1 prefill + 1 decode" in result["cluster"]
    assert [row["kv"] for row in result["rows"]] == ["cold", "device", "host"] * 2
    assert ["--max-model-len" in each["reason"] for each in result["skipped"]] == [True]


def test_speculation_is_timed_where_drafts_hit_and_where_they_do_not(tiny_model):
    assert [row["work"] for row in bench("speculation", tiny_model)["rows"]] == [
        "repeat",
        "never hits",
    ]
