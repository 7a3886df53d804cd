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


@pytest.mark.parametrize("arch", INSTRUCTIONS)
def test_matrix_instructions(arch, tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.triton_assembly", arch],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    found, (fp8, int8, bfloat16, float16) = json.loads(done.stdout), INSTRUCTIONS[arch]
    expected = dict.fromkeys(("conv", "fp8-block", "mxfp8"), fp8) | {"static": "^$", "token": "^$"}
    expected |= {"conv int8": int8, "int4": bfloat16, "nvfp4": float16}
    assert not {
        name: found[name] for name in expected if not re.search(expected[name], found[name])
    }
