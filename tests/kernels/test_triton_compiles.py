"""Each Triton kernel compiles for MI300, MI350 and H100, and reaches their matrix instructions."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
INSTRUCTIONS = {  # for FP8, INT8, bfloat16 and float16
    "gfx942": ("_fp8_fp8", "_i8", "_bf16", "_f16"),
    "gfx950": ("_fp8_fp8|_f8f6f4", "_i8", "_bf16", "_f16"),
    "sm90": (r"\.e4m3\.e4m3", r"\.s8\.s8", r"\.bf16\.bf16", r"\.f16\.f16"),
}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    cache = tmp_path_factory.mktemp("triton")
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.triton_assembly", *INSTRUCTIONS],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@pytest.mark.parametrize("arch", INSTRUCTIONS)
def test_matrix_instructions(arch, compiled):
    found, (fp8, int8, bfloat16, float16) = compiled[arch], INSTRUCTIONS[arch]
    expected = dict.fromkeys(("conv", "fp8-block", "mxfp8"), fp8) | {"static": "^$", "token": "^$"}
    expected |= {"conv int8": int8, "int4": bfloat16, "nvfp4": float16}
    assert not {
        name: found[name] for name in expected if not re.search(expected[name], found[name])
    }
