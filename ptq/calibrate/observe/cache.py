"""Calibrating the scales of a KV cache."""

from ptq.calibrate.transform.folded import Folded
from ptq.calibrate.walk.calls import Calls
from ptq.calibrate.walk.ranks import ProcessGroup
from ptq.execution.patching import left_as_it_was
from ptq.models.kv_cache import Pair, cache_maxima, scales_for
from ptq.progress import bar
from ptq.recipe.settings import CacheSpec


def calibrate_cache(
    spec: CacheSpec, calls: Calls, folded: Folded, ranks: ProcessGroup
) -> dict[str, Pair]:
    """Each attention module's scales. The folds are in effect, since they rescale the values."""
    with folded.simulated(calls.model), left_as_it_was(calls.model):
        own = cache_maxima(calls.model, bar("Calibrating the cache", calls.spool))
    largest = dict(own)
    for name, amax in (item for part in ranks.gather(own) for item in part.items()):
        largest[name] = largest.get(name, amax).maximum(amax)
    return scales_for(spec, largest)
