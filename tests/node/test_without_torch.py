import subprocess
import sys

SCRIPT = """
import sys, pytest
sys.modules["torch"] = None  # importing it now fails
sys.exit(pytest.main(["-q", *sys.argv[1:]]))
"""
STATE_MACHINES = (
    "tests/kv_cache/test_block_pool.py",
    "tests/engine/test_scheduler.py",
    "tests/decode_node/test_hand_off.py",
    "tests/router/dispatch/test_dispatcher.py",
)


def test_the_state_machines_and_their_tests_need_no_torch(pytestconfig):
    command = [sys.executable, "-c", SCRIPT, *STATE_MACHINES]
    run = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
