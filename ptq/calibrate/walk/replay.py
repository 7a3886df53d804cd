"""Running one block of a model again and again, without computing the blocks before it.

Nothing is traced, and nothing is known about the architecture. To run block k, the model itself is
called with the earlier blocks replaced by stubs that return block k-1's stored output, and is
stopped after block k. So the model's own code computes masks, positions and whatever else lies
between blocks.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ptq.calibrate.candidate import Candidate
from ptq.calibrate.walk.calls import Calls, Run, quick_call
from ptq.errors import PtqError
from ptq.execution.batches import Batch, calls_watched, float_dtype_of, named_tensors
from ptq.execution.hooks import Stop, inputs_hooked, outputs_hooked
from ptq.execution.padding import real_rows
from ptq.execution.paging import is_paged, own_tensors, resident
from ptq.execution.patching import left_as_it_was, patched
from ptq.execution.precision import without_autocast
from ptq.execution.spool import Spool
from ptq.measure.sequences import Sequences
from ptq.models.hugging_face import is_causal_language_model


class Origin(NamedTuple):
    """The call that a layer's input came from: its batch's index, and its token masks."""

    batch: int
    masks: list[Tensor]


Observe = Callable[[Candidate, Tensor, Origin], None]
Chain = dict[nn.Module, nn.Module]
"""Blocks in the order that they run, each with the list that holds it."""


class ChainBroken(Exception):
    """On some batch, the blocks did not run as they did on the first."""


class _BlockDone(Stop):
    """Carries a block's output. Any other `Stop` is meant for whoever runs the block."""


@dataclass
class Runner:
    """A model and its data, with the stored outputs that stand in for its finished blocks."""

    model: nn.Module
    data: Spool | list[Batch]
    sequences: Sequences | None = None
    """It tells which of a layer's tokens are padding."""
    count_done: Callable[[int], Any] = lambda layers: None
    """It advances the progress bar."""
    finished: Chain = field(default_factory=dict)
    outputs: dict[nn.Module, Spool] = field(default_factory=dict)
    """For each list of blocks, the outputs of its latest finished block in the float model."""
    quantized_outputs: dict[nn.Module, Spool] = field(default_factory=dict)
    """The same, with every finished block quantized."""
    batch: int = 0
    """The index of the batch that ran last."""

    def run(self, block: nn.Module | None, index: int, quantized: bool) -> Any:
        """The output of `block`, or with None of the model, on batch `index`."""

        def stop(module: nn.Module, output: Any) -> None:
            raise _BlockDone(output)

        self.batch, stored = index, self.quantized_outputs if quantized else self.outputs
        earlier = {holder: spool[index] for holder, spool in stored.items()}
        stubs = [(done, _returning(earlier[holder])) for done, holder in self.finished.items()]
        try:
            with outputs_hooked([] if block is None else [block], stop), patched("forward", stubs):
                output = quick_call(self.model, self.data[index], f"batch {index}")
        except _BlockDone as done:
            return done.args[0]
        except PtqError as error:
            if stubs and error.__cause__:  # the model failed, perhaps over a stub
                raise ChainBroken from error
            raise
        if block is not None:
            raise ChainBroken
        return output

    def finish(self, block: "Block", holder: nn.Module) -> None:
        """From now on, stub the block with its outputs. They replace those of the one before."""
        assert block.module is not None
        self.finished[block.module] = holder
        for stored, new in (
            (self.outputs, block.outputs),
            (self.quantized_outputs, block.quantized_outputs),
        ):
            if holder in stored:
                stored[holder].close()
            if new is not None:
                stored[holder] = new


@dataclass
class Block:
    """One step of calibration: the layers to quantize together, and the ways to run them.

    Its input comes from the float blocks before it, or with `quantized=True` from the quantized.
    """

    runner: Runner
    module: nn.Module | None
    """None for the last step, which has the layers outside every block."""
    layers: list[Candidate]
    modules: list[nn.Module]
    """Everything in the block that no earlier block holds."""
    outputs: Spool | None = None
    """Where the first replay leaves the block's outputs, if a later block needs them."""
    quantized_outputs: Spool | None = None
    """Likewise for `pass_on(quantized=True)`."""
    batch_limit: int | None = None
    """If set, a replay shows only this many batches."""

    is_repeatable = True
    """Whether every replay has the same data."""

    @property
    def model(self) -> nn.Module:
        return self.runner.model

    @property
    def dtype(self) -> torch.dtype:
        return float_dtype_of(self.model)

    def new_spool(self) -> Spool:
        return Spool(is_paged(self.model))

    def resident(self) -> list[nn.Module]:
        """The modules whose weights a streamed model keeps in memory during this step."""
        # Outside the blocks, only the layers to quantize: the embedding and the head are large.
        return [layer.module for layer in self.layers] if self.module is None else self.modules

    def replay(self, observe: Observe, quantized: bool = False) -> None:
        """Run the block on every batch, and pass each layer's input to `observe`.

        That may raise `Stop`, to go on to the next batch.
        """
        index, outputs = 0, None if quantized else self.outputs
        observe = partial(_then_stop, observe) if self._is_a_head() else observe
        # A model may change itself as it runs, and every replay has to start from the same model.
        with self._observed(observe, lambda: index), left_as_it_was(self.model):
            for index in range(len(self.runner.data))[: self.batch_limit]:
                with suppress(Stop):
                    output = self.runner.run(self.module, index, quantized)
                    if outputs is not None and len(outputs) == index:
                        outputs.append(output)
                self.runner.count_done(0)  # this keeps the bar's clock running

    def pass_on(self, quantized: bool = False) -> None:
        """Store the block's outputs for the next block, unless a replay has done that.

        With `quantized`, this block's own layers have to stand in quantized too.
        """
        outputs = self.quantized_outputs if quantized else self.outputs
        if outputs is not None and len(outputs) < len(self.runner.data):
            with resident(own_tensors(self.resident())), left_as_it_was(self.model):
                for index in range(len(outputs), len(self.runner.data)):
                    outputs.append(self.runner.run(self.module, index, quantized))

    def probe(self) -> Any:
        """The block's output on the first batch."""
        return self._output(0, quantized=False)

    def runs(self, quantized: bool = False) -> Iterable[Run]:
        """A function like `probe` for each of this rank's batches."""
        return [partial(self._output, index, quantized) for index in range(len(self.runner.data))]

    def runs_with_outputs(self) -> Iterator[tuple[Run, Any]]:
        """Each of `runs`, with what it gives in float."""
        for index, run in enumerate(self.runs()):
            yield run, self.outputs[index] if self.outputs and index < len(self.outputs) else run()

    def _is_a_head(self) -> bool:
        """Whether its one layer is a language model's head, whose large product nothing needs."""
        model: Any = self.model
        is_last = self.module is None and is_causal_language_model(model)
        return is_last and [c.module for c in self.layers] == [model.get_output_embeddings()]

    def _output(self, index: int, quantized: bool) -> Any:
        # The outside part runs without stubs: a layer there may come before the blocks, and stubs
        # would hide its effect on the output.
        if self.module is None:
            return quick_call(self.model, self.runner.data[index])
        return self.runner.run(self.module, index, quantized)

    @contextmanager
    def _observed(self, observe: Observe, batch: Callable[[], int]) -> Iterator[None]:
        by_module, sequences = {layer.module: layer for layer in self.layers}, self.runner.sequences

        @without_autocast()  # the model, or the user's function, may have turned it on
        def on_input(module: nn.Module, x: Tensor) -> None:
            masks = masks_of(module, x) if masks_of else []
            if masks is not None and (self.batch_limit is None or batch() < self.batch_limit):
                observe(by_module[module], x, Origin(batch(), masks))

        with (
            sequences.followed() if sequences else nullcontext() as masks_of,
            inputs_hooked(by_module, on_input),
        ):
            yield


@dataclass(kw_only=True)
class FunctionBlock(Block):
    """The whole model, run by a user's function, which may feed its outputs back into it."""

    calls: Calls

    is_repeatable = False

    def resident(self) -> list[nn.Module]:
        return self.modules

    def replay(self, observe: Observe, quantized: bool = False) -> None:
        calls: list[None] = []
        with (
            calls_watched(self.model, lambda _: calls.append(None)),
            self._observed(observe, lambda: max(0, len(calls) - 1)),
        ):
            self.calls.run_function()

    def probe(self) -> Any:
        return self.calls.run_first()

    def runs(self, quantized: bool = False) -> Iterable[Run]:
        return self.calls.runs()


def output_rows(output: Any, masks: list[Tensor]) -> Tensor:
    """A block's main output as [tokens or images, values], without the padding."""
    floats = [t for t in named_tensors(output).values() if t.is_floating_point() and t.dim()]
    if not floats:
        return torch.zeros(0, 1)
    return (floats[0].flatten(1) if floats[0].dim() > 3 else real_rows(floats[0], masks)).float()


def _then_stop(observe: Observe, layer: Candidate, x: Tensor, origin: Origin) -> None:
    observe(layer, x, origin)
    raise Stop


def _returning(output: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: output
