"""Adding a language model's own samples to the batches that `ptq.quantize` is given."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor, nn

from ptq.calibrate.held_out import MeasuringData, given_data
from ptq.data import own_samples
from ptq.data.text import DEFAULT_SEQ_LEN
from ptq.errors import PtqError, listing
from ptq.execution.batches import Batch, Batches, as_batches, named_inputs, require_module
from ptq.execution.labels import inputs_only
from ptq.execution.limits import most_positions
from ptq.execution.placement import placed
from ptq.models.processors import own_tokenizer


def with_own_samples(
    model: nn.Module, batches: Batches, data: MeasuringData, count: int
) -> tuple[list[Batch], MeasuringData]:
    """The batches with `count` samples of their mean length, and the data to measure on."""
    if not isinstance(count, int) or isinstance(count, bool) or count < 0:
        raise PtqError(f"own_samples is a whole number, 0 or more; got {count!r}")
    require_module(model)
    own_samples.require_writer(model)
    if callable(batches):
        raise PtqError("own_samples are added to batches, and not to a function")
    given = list(inputs_only(model, as_batches(batches)))
    inputs = [named_inputs(model, batch) for batch in given]
    names = {name for each in inputs for name in each}
    if others := own_samples.other_inputs(names):
        raise PtqError(f"own_samples are only text, and the batches have {listing(others)}")
    if given:
        length = max(1, sum(map(_tokens, inputs)) // sum(len(each["input_ids"]) for each in inputs))
    else:
        length = min(DEFAULT_SEQ_LEN, most_positions(model) or DEFAULT_SEQ_LEN)
    with placed(model):
        written = own_samples.write(model, own_tokenizer(model), count, length, seed=0)
    if given and not (data.held_out or data.function):  # measure on the user's kind of text
        data = replace(data, own=given_data(model, given).held_out)
    return own_samples.mixed(given, own_samples.as_inputs(written, names).batches(model)), data


def _tokens(inputs: Mapping[str, Tensor]) -> int:
    """How many tokens a batch has, without its padding."""
    ids, mask = inputs["input_ids"], inputs.get("attention_mask")
    return ids.numel() if mask is None or mask.shape != ids.shape else int(mask.count_nonzero())
