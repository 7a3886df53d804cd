"""When a command has a language model write samples, and how many."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ptq.calibrate.held_out import SampleSplit
from ptq.calibrate.refine.judge import FEWEST_SEQUENCES
from ptq.calibrate.walk.journal import Journal
from ptq.calibrate.walk.ranks import ProcessGroup
from ptq.commands.opening import processor_loader
from ptq.commands.options import Shared
from ptq.data import own_samples, text
from ptq.data.inputs import Reading
from ptq.errors import PtqError, listing
from ptq.execution.batches import Batch, is_graph
from ptq.execution.paging import is_paged
from ptq.models.hugging_face import is_causal_language_model
from ptq.models.loading import ModelOptions
from ptq.models.processors import own_tokenizer, tokenizer_of
from ptq.models.provenance import fingerprint
from ptq.recipe import Recipe
from ptq.targets.choosing import bits_of

_STREAMED = "a streamed model reads all its weights from disk for each token that it writes"


class Written(NamedTuple):
    samples: int = 0
    tokens: int = 0
    chats: int = 0
    are_the_data: bool = False
    left_out: str | None = None
    """Why there are none, where there would be by default."""


@dataclass
class Writing:
    model: Any
    options: ModelOptions
    shared: Shared
    ranks: ProcessGroup
    journal: Journal | None

    def added_to(self, used: Any, recipe: Recipe) -> tuple[Iterable[Batch], Written]:
        """The batches of `used`, with the model's own samples if the recipe or the user asks."""
        asked, batches = self.shared.values["own_samples"], used.batches(self.model)
        by_default = is_causal_language_model(self.model) and bits_of(recipe) < 8
        if not (by_default if asked is None else asked):
            return batches, Written()
        if is_graph(self.model) and not asked:
            return batches, Written(left_out="an ONNX graph does not generate by itself")
        own_samples.require_writer(self.model)
        names = {name for item in used.items for name in item}
        if others := own_samples.other_inputs(names):
            why = f"they would be only text, and the data has {listing(others)}"
            if asked:
                raise PtqError(f"--own-samples cannot be added: {why}")
            return batches, Written(left_out=why)
        if is_paged(self.model) and not asked:
            return batches, Written(left_out=f"{_STREAMED}. --own-samples N adds them anyway")
        tokenizer = used.reading.tokenizer or own_tokenizer(self.model)
        count, length = asked or len(used), max(1, used.tokens() // len(used))
        ids = self._write(tokenizer, count, length)
        own = own_samples.as_inputs(ids, names, used.batch_size).batches(self.model)
        chats = own_samples.chat_count(tokenizer, count, length)
        return own_samples.mixed(batches, own), Written(count, ids.numel(), chats)

    def in_place_of_data(self) -> tuple[SampleSplit, Written]:
        """Samples to calibrate on, and others to measure on."""
        asked, data = self.shared.values["own_samples"], self.shared.data
        if asked == 0 or not is_causal_language_model(self.model):
            why = (
                "--own-samples is 0"
                if asked == 0
                else "only a causal language model writes its own"
            )
            raise PtqError(f"there are no samples to calibrate on: pass --data, since {why}")
        own_samples.require_writer(self.model)
        if is_paged(self.model) and not asked:
            raise PtqError(f"pass --data, since {_STREAMED}. --own-samples N has it write anyway.")
        source = getattr(self.model, "name_or_path", None)
        tokenizer = tokenizer_of(processor_loader(self.model, source, self.options)())
        count, length = (
            asked or data.samples,
            text.sequence_length(self.model, tokenizer, data.seq_len),
        )
        ids = self._write(tokenizer, count + FEWEST_SEQUENCES, length)
        every = own_samples.as_inputs(ids, ["attention_mask"], data.batch_size or 1)
        every = replace(every, reading=Reading(tokenizer=tokenizer))
        split = SampleSplit(every.select(range(count)), every.select(range(count, len(every))))
        chats = own_samples.chat_count(tokenizer, count, length)
        return split, Written(count, count * length, chats, are_the_data=True)

    def _write(self, tokenizer: Any, count: int, length: int) -> Tensor:
        """Rank 0 writes for all, unless an interrupted run has."""
        seed = self.shared.values["seed"]
        write = partial(own_samples.write, self.model, tokenizer, count, length, seed)

        def kept() -> Tensor:
            assert self.journal is not None
            key = f"{fingerprint(self.model.parameters())} {count} {length} {seed}"
            return self.journal.samples(key, write)

        return self.ranks.from_first(kept)
