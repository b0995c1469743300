"""The guide's examples, Codex, Claude Code and the Vercel AI SDK, each in a process of its own."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.clients.conftest import OFFLINE
from tests.support.equipped import KEY
from tests.support.scripted_cluster import NAME, call

pytestmark = pytest.mark.clients

GUIDE = Path(__file__).parents[2] / "docs/clients.md"
CODEX_OFFLINE = """
check_for_update_on_startup = false
analytics.enabled = false
features = {apps = false, plugins = false, remote_plugin = false}
"""
CLAUDE_OFFLINE = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_TELEMETRY": "1"}


def from_guide(heading, server):
    """Returns the first block of code under a heading, with this server's address."""
    block = re.search(rf"(?s)# {heading}\n.*?```\w+\n(.*?)```", GUIDE.read_text())[1]
    return block.replace("http://127.0.0.1:8000", server.url).replace("$BATON_API_KEY", KEY)


def exported(block):
    return dict(re.findall(r"(\w+)=(\S+)", block))


@pytest.fixture
def run(tmp_path):
    """Runs a program in an empty home. Its proxy is a closed port, so it reaches only loopback."""

    def run(*command, **variables):
        variables |= {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "NODE_PATH")}
        variables |= {"HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}
        return subprocess.run(
            command,
            env=variables | dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), proxy),
            cwd=tmp_path,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        yield run


@pytest.fixture
def node(run):
    def node(program, *words, **variables):
        return run("node", Path(os.environ["NODE_PATH"], program), *words, **variables)

    return node


@pytest.fixture
def codex(node, scripted, tmp_path):
    (home := tmp_path / ".codex").mkdir()
    (home / "config.toml").write_text(CODEX_OFFLINE + from_guide("Codex", scripted))
    words = "@openai/codex/bin/codex.js", "exec", "--skip-git-repo-check"
    return lambda *more: node(*words, *more, BATON_API_KEY=KEY)


@pytest.fixture
def claude(node, scripted):
    settings = exported(from_guide("Claude Code", scripted))
    words = "@anthropic-ai/claude-code/cli-wrapper.cjs", "--print"

    def answer(*more, **variables):
        result = node(*words, *more, **CLAUDE_OFFLINE | settings | variables)
        return result.stdout.strip() or result.stderr

    return answer


def assert_reuses_the_cache(first, second):
    assert second["cached_tokens"] >= first["prompt_tokens"] // 16 * 16


@pytest.mark.parametrize(
    "heading", ["openai", "anthropic", "openai-agents", "pydantic-ai", "LiteLLM"]
)
def test_the_guides_python_example_prints_the_answer(scripted, run, heading):
    scripted.script({"Sleet": "Done.", "Oslo": call("weather", city="Oslo"), "": "Done."})
    variables = exported(from_guide("Python libraries", scripted)) | OFFLINE
    result = run(sys.executable, "-c", from_guide(heading, scripted), **variables)
    assert result.stdout.strip() == "Done.", result.stderr


def test_codex_calls_a_tool_and_its_next_turn_hits_the_cache(scripted, codex):
    asks = call("exec_command", cmd="echo $((6 * 7))nd")
    scripted.script({"Wait.": "<think>So.</think>Finished.", "": f"<think>Hm.</think>Wait.{asks}"})
    result = codex("Multiply.")
    assert result.stdout.strip() == "Finished.", result.stderr
    first, second = scripted.requests()
    assert "42nd" in second["prompt"]
    assert_reuses_the_cache(first, second)


def test_codex_recognizes_a_full_context(codex):
    result = codex("a " * 40_000)
    assert "ran out of room in the model's context window" in result.stderr, result.stderr[-2000:]


def test_claude_code_reads_a_file_and_its_next_turns_hit_the_cache(scripted, claude, tmp_path):
    (note := tmp_path / "note.txt").write_text("Sleet")
    asks = call("Read", file_path=str(note))
    scripted.script({"Sleet": "<think>So.</think>Finished.", "": f"<think>Hm.</think>Wait.{asks}"})
    assert claude("Read the note.") == claude("--continue", "Thanks.") == "Finished."
    first, second, third = scripted.requests()
    assert_reuses_the_cache(first, second)
    assert_reuses_the_cache(second, third)


@pytest.mark.parametrize(
    "variables",
    [{"ANTHROPIC_MODEL": "claude-sonnet-4-5"}, {"CLAUDE_CODE_MAX_CONTEXT_TOKENS": "65536"}],
    ids=["its own model name and thinking budget", "a stated context"],
)
def test_claude_code_needs_one_request_for_each_turn(scripted, claude, variables):
    scripted.script({"": "Finished."})
    assert claude("Hi.", **variables) == claude("--continue", "Bye.", **variables) == "Finished."
    assert len(scripted.requests()) == 2


def test_claude_code_shortens_its_history_when_the_context_is_full(scripted, claude):
    scripted.script({"": "Finished."})
    assert claude("a " * 6000) == "Finished."
    for letter in "bcd":
        assert claude("--continue", f"{letter} " * 6000) == "Finished."
    last = scripted.requests()[-1]["prompt"]
    assert ("a a a a" in last, "d d d d" in last) == (False, True)


@pytest.mark.parametrize("mode", ["whole", "streamed"])
def test_the_ai_sdk_sends_its_history_as_references(scripted, node, mode):
    turn = f"<think>Hm.</think>Wait.{call('weather', city='Oslo')}"
    scripted.script({"Sleet": "Take a coat.", "": turn})
    result = node(Path(__file__).parent / "ai_sdk_loop.mjs", f"{scripted.url}/v1", KEY, NAME, mode)
    assert result.stdout.strip() == "Take a coat.", result.stderr
    assert turn in scripted.requests()[1]["prompt"]
