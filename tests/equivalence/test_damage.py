"""`verify` sees one short, unpadded example, and has to fail every graph that differs anywhere.

PTQ_DAMAGES=500 tries more graphs for each model. With -s, the counts are printed.
"""

import os

import onnx
import pytest

import ptq
from tests.equivalence import damage

COUNT = int(os.environ.get("PTQ_DAMAGES", 31))


@pytest.mark.parametrize("subject", damage.SUBJECTS)
def test_every_damaged_graph_that_differs_fails(subject, tmp_path):
    build, calibration, broad_inputs, recipe = damage.SUBJECTS[subject]
    batches, inputs, path = calibration(), list(broad_inputs()), tmp_path / "m.onnx"
    model = ptq.quantize(build(), batches, recipe)
    ptq.export_onnx(model, batches[0], path)
    expected = damage.outputs(onnx.load(path), inputs)
    assert all(output is not None for output in expected)

    differing, missed = 0, []
    for seed in range(COUNT):
        graph, what = damage.damaged(path, seed)
        if damage.differs(damage.outputs(graph, inputs), expected):
            differing += 1
            onnx.save(graph, tmp_path / "damaged.onnx")
            if ptq.verify(model, batches[:1], tmp_path / "damaged.onnx").ok:
                missed.append(f"seed {seed}: {what}")
    print(f"{subject}: {differing} of {COUNT} differ, and verify passes {len(missed)} of those")
    assert differing > COUNT // 2
    assert not missed
