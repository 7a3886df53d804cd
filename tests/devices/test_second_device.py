import os
import subprocess
import sys
from pathlib import Path


def test_everything_on_a_second_device():
    """In a process of its own, since torch cannot unregister a device."""
    file = Path(__file__).with_name("on_second_device.py")
    command = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", file]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # they are slow to import
    done = subprocess.run(command, capture_output=True, text=True, cwd=file.parents[2], env=env)
    assert done.returncode == 0, done.stdout + done.stderr
