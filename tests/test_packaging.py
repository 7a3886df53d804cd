import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.download
def test_a_wheel_finds_its_recipes_outside_the_checkout(tmp_path):
    def run(*command, **options):
        return subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, check=True, **options
        ).stdout

    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT)
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--target",
        "site",
        *tmp_path.glob("*.whl"),
    )
    assert {p.name for p in (tmp_path / "site").iterdir() if "dist-info" not in p.name} == {
        "bin",
        "ptq",
    }
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert "format: e4m3fn\n" in run(
        tmp_path / "site" / "bin" / "ptq", "recipes", "fp8-h100", env=env
    )
    where = "from ptq.recipe.reading import builtin_recipes; print(builtin_recipes()['int8'])"
    assert run(sys.executable, "-c", where, env=env).startswith(str(tmp_path))
