"""Calibrating the scales of a KV cache."""

from ptq.calibrate.transform.folded import Folded
from ptq.calibrate.walk.calls import Calls
from ptq.calibrate.walk.ranks import ProcessGroup
from ptq.execution.patching import left_as_it_was
from ptq.models.kv_cache import Pair, calibrated_scales
from ptq.progress import bar
from ptq.recipe.settings import CacheSpec


def calibrate_cache(
    spec: CacheSpec, calls: Calls, folded: Folded, ranks: ProcessGroup
) -> dict[str, Pair]:
    """Each attention module's scales. The folds are in effect, since they rescale the values."""
    with folded.simulated(calls.model), left_as_it_was(calls.model):
        batches = bar("Calibrating the cache", calls.spool)
        return calibrated_scales(calls.model, spec, batches, ranks.gather)
