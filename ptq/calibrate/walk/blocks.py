"""Running a model block by block, each on the float outputs of the block before it.

Nothing is traced, and nothing is known about the architecture. To run block k, the model itself is
called with the earlier blocks replaced by stubs that return block k-1's stored output, and is
stopped after block k. So the model's own code computes masks, positions and whatever else lies
between blocks. Layers outside any block come last, with every block stubbed.

That is right only if the blocks "chain": each needs nothing from the earlier ones but the latest
output. To check, one short sample is run both with and without stubs. If any layer's input differs,
the whole model is treated as one block.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import count
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ptq.calibrate.candidate import Candidate
from ptq.calibrate.walk.calls import Calls, Run, quick_call
from ptq.calibrate.walk.journal import Journal
from ptq.calibrate.walk.ranks import ProcessGroup
from ptq.errors import PtqError, warn
from ptq.execution.batches import Batch, calls_watched
from ptq.execution.hooks import Stop, inputs_hooked, outputs_hooked
from ptq.execution.paging import is_paged, release_memory
from ptq.execution.patching import left_as_it_was, patched
from ptq.execution.precision import without_autocast
from ptq.execution.resizing import with_few_tokens, with_samples
from ptq.execution.spool import Spool
from ptq.progress import bar


class Origin(NamedTuple):
    """The call that a layer's input came from: its batch's index, and its token masks."""

    batch: int
    masks: list[Tensor]
    """Filled in by `with_own_masks`."""


Observe = Callable[[Candidate, Tensor, Origin], None]
Replay = Callable[[Observe], None]
"""Runs one block over all the data, and passes each layer's input to the given function."""


class Drifted(NamedTuple):
    """The ways to run a block on what the quantized blocks before it give."""

    replay: Replay
    """Its observer may raise `Stop`, to go on to the next batch."""
    runs: Callable[[], Iterable[Run]]
    """Yields nothing for the layers outside a model's blocks, which have no output of their own."""
    pass_on: Callable[[], None]
    """Runs the block as it is now, and keeps its outputs for the next block."""
    paired: bool = True
    """Whether its calls are the float model's, one for one."""


class Block(NamedTuple):
    """One step of calibration: the layers to quantize together, and the ways to run them."""

    layers: list[Candidate]
    replay: Replay
    modules: list[nn.Module]
    """Everything in the block that no earlier block holds."""
    probe: Callable[[], Any]
    """Runs the block on the first batch, and returns its output."""
    runs: Callable[[], Iterable[Run]]
    """Yields a function like `probe` for each of this rank's batches."""
    resident: list[nn.Module]
    """The modules whose weights a streamed model keeps in memory while this block is calibrated."""
    drifted: Drifted
    """Usable only if `over_blocks` was asked for it."""
    outputs: Spool | None = None
    """Where the first replay leaves the block's outputs, if a later block needs them."""

    def on_first(self, count: int) -> "Block":
        """The block, with replays that show only the first `count` batches."""

        def replay(whole: Replay, observe: Observe) -> None:
            whole(
                lambda layer, x, origin: observe(layer, x, origin) if origin.batch < count else None
            )

        drifted = self.drifted._replace(replay=partial(replay, self.drifted.replay))
        return self._replace(replay=partial(replay, self.replay), drifted=drifted)

    def runs_with_outputs(self) -> Iterator[tuple[Run, Any]]:
        """Each of `runs`, with what it gives in float."""
        for index, run in enumerate(self.runs()):
            yield run, self.outputs[index] if self.outputs and index < len(self.outputs) else run()


Result = TypeVar("Result")
Chain = dict[nn.Module, nn.Module]
"""The blocks in the order that they run, each with the list that holds it."""


class _BlockDone(Stop):
    """Carries a block's output. Any other `Stop` is meant for whoever runs the block."""


class _ChainBroken(Exception):
    """On some batch, the blocks did not run as they did on the first."""


def over_blocks(
    work: Callable[[Iterable[Block]], Result],
    calls: Calls,
    layers: list[Candidate],
    ranks: ProcessGroup,
    journal: Journal | None = None,
    drift: bool = False,
) -> Result:
    """Call `work` with the blocks that hold these layers, in order, and return its result.

    If a batch then shows that the blocks do not chain after all, `work` starts again, with the
    whole model as one block. With `drift`, the quantized blocks' outputs are kept beside float's.
    """
    model = calls.model
    # A user's function may feed the model's outputs back into it, so the model is one block.
    if calls.function is not None:
        replay, modules = partial(_replay_function, calls, layers), list(model.modules())
        drifted = Drifted(replay, calls.runs, lambda: None, paired=False)
        return work([Block(layers, replay, modules, calls.run_first, calls.runs, modules, drifted)])
    chain = find_chain(model, calls.first(), layers)
    if len(set(ranks.gather(len(chain)))) > 1:
        raise PtqError("the ranks disagree on the model's blocks")
    if chain:
        # Block outputs are journalled only for a single process. With several ranks, each holds its
        # outputs on its own machine, so a resumed run computes them again. So it does with `drift`.
        own = journal if ranks.size == 1 and not drift else None
        blocks = _with_progress(calls, layers, chain, own, drift)
        with suppress(_ChainBroken), closing(blocks):
            return work(blocks)
        if ranks.size > 1:
            raise PtqError("the blocks that run depend on the data, so use one process")
    if chain or is_paged(model) or any(_repeated(model, {c.module for c in layers}, mixes=True)):
        why = "depend on the data" if chain else "cannot be run one at a time"
        warn(
            f"the model's blocks {why}, so it is calibrated as one block. That holds all its "
            "layers' weights and statistics in memory at once"
            + (", and corrects and tunes them together, which is less accurate." if drift else ".")
        )
    with closing(_with_progress(calls, layers, {}, None, drift)) as blocks:
        return work(blocks)


def _with_progress(
    calls: Calls, layers: list[Candidate], chain: Chain, journal: Journal | None, drift: bool
) -> Generator[Block, None, None]:
    with bar("Calibrating", total=len(layers)) as progress:
        walk = _Walk(calls.model, calls.spool, progress.update, drift)
        for block in walk.blocks(layers, chain, journal):
            yield block
            progress.update(len(block.layers))
            if is_paged(calls.model):
                release_memory()


def find_chain(model: nn.Module, batch: Batch, layers: list[Candidate]) -> Chain:
    """The model's blocks in running order, or {} if stubbing them changes any layer's input."""
    modules = {layer.module for layer in layers}
    mixed, alike = (dict(_repeated(model, modules, mixes)) for mixes in (True, False))
    chain = _proven_chain(model, batch, layers, mixed)
    return chain if chain or alike == mixed else _proven_chain(model, batch, layers, alike)


def _proven_chain(model: nn.Module, batch: Batch, layers: list[Candidate], holders: Chain) -> Chain:
    """The candidate blocks `holders` in running order, if they chain, and otherwise {}."""
    if not holders:
        return {}
    for probe in (with_few_tokens(with_samples(batch, 1), 32), batch):
        order: list[nn.Module] = []
        try:
            with inputs_hooked(holders, lambda block, _: order.append(block)):  # noqa: B023
                expected = _input_ranges(model, probe, layers, {})
        except PtqError:  # the loop itself reports a batch that the model cannot take
            continue
        if is_paged(model) and not all(
            t.isfinite().all() for each in expected.values() for t in each
        ):
            raise PtqError(
                "cannot stream this model: it gives NaN or infinity. Either its weights hold NaN, "
                "it overflows its dtype, or it passes a weight to a kernel outside torch."
            )
        chain = {block: holders[block] for block in order}
        try:
            found = _input_ranges(model, probe, layers, chain)
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=0, equal_nan=True)
        except (_ChainBroken, AssertionError):
            return {}
        return chain if len(chain) == len(order) else {}
    return {}


def _repeated(
    module: nn.Module, layers: set[nn.Module], mixes: bool
) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yield (block, its list) for each candidate block.

    Blocks are the children of an outermost ModuleList or Sequential whose children are all of one
    type, and contain some of `layers` without being such layers themselves. With `mixes`, those of
    a ModuleList may be of several types, as a hybrid model's attention and state-space blocks are.
    """
    children = list(module.children())
    if (
        isinstance(module, nn.ModuleList | nn.Sequential)
        and len(children) > 1
        and (len(set(map(type, children))) == 1 or (mixes and isinstance(module, nn.ModuleList)))
        and not layers.intersection(children)
        and layers.intersection(module.modules())
    ):
        yield from ((child, module) for child in children)
    else:
        for child in children:
            yield from _repeated(child, layers, mixes)


def _input_ranges(
    model: nn.Module, probe: Batch, layers: list[Candidate], chain: Chain
) -> dict[str, list[Tensor]]:
    """A fingerprint of every input that each layer gets from the probe."""
    seen = defaultdict(list)

    def observe(layer: Candidate, x: Tensor, _: Origin) -> None:
        seen[layer.name].append(x.float().abs().sum(dim=-1))

    for block in _Walk(model, [probe], lambda _: None).blocks(layers, chain, None):
        block.replay(observe)
    return dict(seen)


class _Walk:
    """Goes through a model's blocks, and keeps the outputs that stand in for the finished ones."""

    def __init__(
        self, model: nn.Module, data: Any, tick: Callable[[int], Any], drift: bool = False
    ) -> None:
        self.model, self.data, self.tick, self.drift = model, data, tick, drift
        self.finished: Chain = {}
        self.outputs: dict[nn.Module, Spool] = {}
        """For each list of blocks, the outputs of its latest finished block."""
        self.drifted: dict[nn.Module, Spool] = {}
        """The same, from the quantized blocks."""

    def blocks(
        self, layers: list[Candidate], chain: Chain, journal: Journal | None
    ) -> Iterator[Block]:
        """Yield each block of the chain, and last a `Block` of the layers outside all of them.

        Here and in the methods below, `block is None` means that last, outside part.
        """
        seen: set[nn.Module] = set()
        resume_at, latest = journal.latest_outputs() if journal else -1, dict[nn.Module, int]()
        with ExitStack() as spools:
            for index, block in enumerate([*chain, None]):
                inside = (self.model if block is None else block).modules()
                seen.update(modules := [module for module in inside if module not in seen])
                own = [layer for layer in layers if layer.module in seen]
                layers = [layer for layer in layers if layer.module not in seen]
                outputs = spools.enter_context(closing(Spool())) if layers else None
                replay = partial(self._replay, block, own, outputs)
                passed = spools.enter_context(closing(Spool())) if layers and self.drift else None
                pass_on = partial(self._pass_on, block, passed)
                if own:
                    # Outside the blocks, page in only the layers to quantize, because the embedding
                    # and the head are large.
                    resident = [layer.module for layer in own] if block is None else modules
                    probe, runs = partial(self._run_on, block, 0), partial(self._runs, block)
                    drifted = Drifted(
                        partial(self._replay_drifted, block, own),
                        list if block is None and chain else partial(self._drifted_runs, block),
                        pass_on,
                    )
                    yield Block(own, replay, modules, probe, runs, resident, drifted, outputs)
                if block is None or outputs is None:
                    return
                holder = chain[block]
                if journal and index <= resume_at:
                    journal.read_outputs(index, outputs)
                else:
                    if len(outputs) < len(self.data):
                        replay(lambda *_: None)
                    if journal and not journal.write_outputs(index, outputs, latest.get(holder)):
                        journal = None
                pass_on()
                for kept in (self.outputs, self.drifted):
                    if holder in kept:
                        kept[holder].close()
                self.drifted |= {} if passed is None else {holder: passed}
                self.outputs[holder], self.finished[block], latest[holder] = outputs, holder, index

    def _replay(
        self, block: nn.Module | None, own: list[Candidate], outputs: Spool | None, observe: Observe
    ) -> None:
        """Run the block on every batch for `observe`. The first replay also fills `outputs`."""
        # A model may change itself as it runs, and every replay has to start from the same model.
        with left_as_it_was(self.model):
            for index, batch in enumerate(self.data):
                origin = Origin(index, [])
                with _observing(own, observe, _returning(origin)):
                    output = self._run(block, index, batch)
                if outputs is not None and len(outputs) == index:
                    outputs.append(output)
                self.tick(0)

    def _replay_drifted(
        self, block: nn.Module | None, own: list[Candidate], observe: Observe
    ) -> None:
        with left_as_it_was(self.model):
            for index, run in enumerate(self._drifted_runs(block)):
                with suppress(Stop), _observing(own, observe, _returning(Origin(index, []))):
                    run()
                self.tick(0)

    def _drifted_runs(self, block: nn.Module | None) -> list[Run]:
        def run(index: int) -> Any:
            return self._run(block, index, self.data[index], self.drifted)

        return [partial(run, index) for index in range(len(self.data))]

    def _pass_on(self, block: nn.Module | None, outputs: Spool | None) -> None:
        """Fill `outputs` from the drifted inputs, unless that is done or not wanted."""
        if outputs is not None and not len(outputs):
            with left_as_it_was(self.model):
                for run in self._drifted_runs(block):
                    outputs.append(run())

    def _runs(self, block: nn.Module | None) -> Iterator[Run]:
        return (partial(self._run_on, block, index) for index in range(len(self.data)))

    def _run_on(self, block: nn.Module | None, index: int) -> Any:
        # The outside part runs without stubs: a layer there may come before the blocks, and stubs
        # would hide its effect on the output.
        batch = self.data[index]
        return quick_call(self.model, batch) if block is None else self._run(block, index, batch)

    def _run(
        self,
        block: nn.Module | None,
        index: int,
        batch: Batch,
        stored: Mapping[nn.Module, Spool] | None = None,
    ) -> Any:
        """Return `block`'s output: call the model with finished blocks stubbed, and stop there.

        The stubs return float's outputs, or those in `stored`.
        """

        def stop(module: nn.Module, output: Any) -> None:
            raise _BlockDone(output)

        earlier = {holder: spool[index] for holder, spool in (stored or self.outputs).items()}
        stubs = [(done, _returning(earlier[holder])) for done, holder in self.finished.items()]
        try:
            with outputs_hooked([] if block is None else [block], stop), patched("forward", stubs):
                output = quick_call(self.model, batch, f"batch {index}")
        except _BlockDone as done:
            return done.args[0]
        except PtqError as error:
            if stubs and error.__cause__:  # the model failed, perhaps over a stub
                raise _ChainBroken from error
            raise
        if block is not None:
            raise _ChainBroken
        return output


def _returning(output: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: output


def _observing(layers: list[Candidate], observe: Observe, origin: Callable[..., Origin]) -> Any:
    by_module = {layer.module: layer for layer in layers}

    @without_autocast()  # the model, or the user's function, may have turned it on
    def on_input(module: nn.Module, x: Tensor) -> None:
        observe(by_module[module], x, origin())

    return inputs_hooked(by_module, on_input)


def _replay_function(calls: Calls, layers: list[Candidate], observe: Observe) -> None:
    origin, numbers = Origin(0, []), count()

    def on_call(batch: Batch) -> None:
        nonlocal origin
        origin = Origin(next(numbers), [])

    with calls_watched(calls.model, on_call), _observing(layers, observe, lambda: origin):
        calls.run_function()
