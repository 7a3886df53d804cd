"""The recipe's `quality`: how far from float the quantized model may be."""

from collections.abc import Iterable

from ptq.numerics.formats import format_named
from ptq.recipe.settings import LayerSettings, Quality

# docs/quality.md has the measurements that these rest on.
_EIGHT_BITS = Quality(max_kl=0.05, min_cosine=0.99, max_score_error=0.1)
_SMALL_WEIGHTS = Quality(max_kl=0.25, min_cosine=0.97, max_score_error=0.2)
_SMALL_INPUTS = Quality(max_kl=0.5, min_cosine=0.95, max_score_error=0.3)


def completed(quality: Quality, settings: Iterable[LayerSettings]) -> Quality:
    """The ceiling, with each limit that it does not name set for the fewest bits in `settings`."""
    usual = _EIGHT_BITS
    for each in settings:
        if format_named(each.inputs.format).bits < 8:
            usual = _SMALL_INPUTS
        elif format_named(each.weights.format).bits < 8 and usual is _EIGHT_BITS:
            usual = _SMALL_WEIGHTS
    return usual.model_copy(update=quality.model_dump(exclude_none=True))
