"""The loop over blocks: each block sees the float outputs of the one before it.

Nothing is traced, and nothing is known about the architecture. To run block k, the model itself
is called with the earlier blocks replaced by stubs that return block k-1's stored output, and is
stopped after block k. Masks, positions and whatever else lies between blocks are therefore the
model's own. Layers outside any block come last, with every block stubbed.

That is right only if the blocks chain, so one short sample goes through both ways first. If any
layer's input differs, the whole model is one block.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ptq.calibrate.calls import Calls, Run
from ptq.calibrate.journal import Journal
from ptq.calibrate.selection import Candidate
from ptq.calibrate.team import Team
from ptq.errors import PtqError, warn
from ptq.progress import bar, log
from ptq.running.batches import Batch, call, named_inputs
from ptq.running.padding import token_masks
from ptq.running.paging import is_paged, release_memory
from ptq.running.patching import inputs_hooked, patched
from ptq.running.resizing import with_few_tokens, with_samples
from ptq.running.spool import Spool

Result = TypeVar("Result")


class Origin(NamedTuple):
    """The call of the model that a layer's input came from."""

    batch: int
    masks: list[Tensor]


Observe = Callable[[Candidate, Tensor, Origin], None]
Replay = Callable[[Observe], None]
"""Runs one block over all the data, and shows its layers' inputs to the observer."""


class Block(NamedTuple):
    layers: list[Candidate]
    replay: Replay
    modules: list[nn.Module]
    """Everything in the block that no earlier block holds."""
    probe: Callable[[], Any]
    """Runs the block on the first batch, and returns its output."""
    runs: Callable[[], Iterable[Run]]
    """Like `probe`, for each of this rank's batches."""
    resident: list[nn.Module]
    """Those of `modules` that a streamed model keeps in memory meanwhile."""


Solve = Callable[[Block], Result]
Chain = dict[nn.Module, nn.Module]
"""The blocks in the order that they run, each with the list that holds it."""


class _BlockDone(BaseException):
    """Stops the model after a block. Not an Exception, so that the model cannot catch it."""


class _ChainBroken(Exception):
    """On this batch, the blocks did not run as they did on the probe."""


def over_blocks(
    model: nn.Module,
    calls: Calls,
    layers: list[Candidate],
    solve: Solve[Result],
    team: Team,
    journal: Journal | None,
) -> list[Result]:
    """Call `solve` for each block."""
    if calls.function is not None:
        replay, modules = partial(_replay_function, model, calls, layers), list(model.modules())
        return [solve(Block(layers, replay, modules, calls.run_first, calls.runs, modules))]
    data, chain = calls.spool, find_chain(model, calls.first(), layers)
    if len(set(team.gather(len(chain)))) > 1:
        raise PtqError("the ranks disagree on the model's blocks")
    if chain:
        try:
            # A rank's outputs are on its own machine, so several ranks compute them again.
            return _loop(model, data, layers, chain, solve, journal if team.size == 1 else None)
        except _ChainBroken:
            if team.size > 1:
                raise PtqError(
                    "the blocks that run depend on the data, so use one process"
                ) from None
            log.info("The blocks that run depend on the data; calibrating the model as one block")
    if is_paged(model):
        warn("the model's blocks do not chain, so all its layers have to be in memory at once")
    return _loop(model, data, layers, {}, solve, None)


def find_chain(model: nn.Module, batch: Batch, layers: list[Candidate]) -> Chain:
    """The model's blocks if they chain, and otherwise nothing."""
    holders = dict(_repeated(model, {layer.module for layer in layers}))
    if not holders:
        return {}
    for probe in (with_few_tokens(with_samples(batch, 1), 32), batch):
        order: list[nn.Module] = []
        try:
            with ExitStack() as hooks:
                for block in holders:
                    hook = block.register_forward_pre_hook(lambda b, _: order.append(b))  # noqa: B023
                    hooks.enter_context(hook)
                expected = _input_ranges(model, probe, layers, {})
        except PtqError:  # the loop itself reports a batch that the model cannot take
            continue
        if is_paged(model) and not all(
            t.isfinite().all() for each in expected.values() for t in each
        ):
            raise PtqError(
                "cannot stream this model: it gives NaN. Either its weights hold NaN, or it uses "
                "a layer's weight without calling the layer."
            )
        chain = {block: holders[block] for block in order}
        try:
            found = _input_ranges(model, probe, layers, chain)
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=0, equal_nan=True)
        except (_ChainBroken, AssertionError):
            return {}
        return chain if len(chain) == len(order) else {}
    return {}


def _repeated(module: nn.Module, layers: set[nn.Module]) -> Iterator[tuple[nn.Module, nn.Module]]:
    """The members of the outermost lists of like modules that hold layers, each with its list."""
    children = list(module.children())
    if (
        isinstance(module, nn.ModuleList | nn.Sequential)
        and len(children) > 1
        and len({type(child) for child in children}) == 1
        and not layers.intersection(children)
        and layers.intersection(module.modules())
    ):
        yield from ((child, module) for child in children)
    else:
        for child in children:
            yield from _repeated(child, layers)


def _input_ranges(
    model: nn.Module, probe: Batch, layers: list[Candidate], chain: Chain
) -> dict[str, list[Tensor]]:
    """A fingerprint of every input that each layer gets from the probe."""
    seen = defaultdict(list)

    def observe(layer: Candidate, x: Tensor, _: Origin) -> None:
        seen[layer.name].append(x.float().abs().sum(dim=-1))

    for block in _steps(model, [probe], layers, chain, lambda: None):
        block.replay(observe)
    return dict(seen)


def _loop(
    model: nn.Module,
    data: Spool,
    layers: list[Candidate],
    chain: Chain,
    solve: Solve[Result],
    journal: Journal | None,
) -> list[Result]:
    results = []
    with bar("Calibrating", total=len(layers)) as progress:
        steps = _steps(model, data, layers, chain, lambda: progress.update(0), journal)
        with closing(steps):
            for block in steps:
                results.append(solve(block))
                progress.update(len(block.layers))
                release_memory()
    return results


def _steps(
    model: nn.Module,
    data: Any,
    layers: list[Candidate],
    chain: Chain,
    tick: Callable[[], Any],
    journal: Journal | None = None,
) -> Generator[Block, None, None]:
    """Yield each block. Its outputs come from its first replay, or from the journal."""
    stored: dict[nn.Module, Spool] = {}  # for each list of blocks, its latest block's outputs
    done: Chain = {}

    def run(block: nn.Module | None, index: int, batch: Batch) -> Any:
        earlier = {holder: spool[index] for holder, spool in stored.items()}
        stubs = [(b, _returning(earlier[holder])) for b, holder in done.items()]
        with patched("forward", stubs):
            return _run(model, batch, index, block, stubbed=bool(stubs))

    def replay(block: Any, own: list[Candidate], outputs: Spool | None, observe: Observe) -> None:
        for index, batch in enumerate(data):
            origin = Origin(index, token_masks(named_inputs(model, batch)))
            with _observing(own, observe, _returning(origin)):
                output = run(block, index, batch)
            if outputs is not None and len(outputs) == index:
                outputs.append(output)
            tick()

    def run_on(block: nn.Module | None, index: int) -> Any:
        # What lies outside the blocks may come before them, where stubs would hide its effect.
        return call(model, data[index]) if block is None else run(block, index, data[index])

    def runs(block: nn.Module | None) -> Iterator[Run]:
        return (partial(run_on, block, index) for index in range(len(data)))

    seen: set[nn.Module] = set()
    resume_at, latest = journal.latest_outputs() if journal else -1, dict[nn.Module, int]()
    with ExitStack() as spools:
        for index, block in enumerate([*chain, None]):
            modules = [m for m in (model if block is None else block).modules() if m not in seen]
            seen.update(modules)
            own = [layer for layer in layers if layer.module in seen]
            layers = [layer for layer in layers if layer.module not in seen]
            outputs = spools.enter_context(closing(Spool())) if layers else None
            if own:
                # Outside the blocks lie the embedding and the head, which are large.
                resident = [layer.module for layer in own] if block is None else modules
                yield Block(
                    layers=own,
                    replay=partial(replay, block, own, outputs),
                    modules=modules,
                    probe=partial(run_on, block, 0),
                    runs=partial(runs, block),
                    resident=resident,
                )
            if block is None or outputs is None:
                return
            holder = chain[block]
            if journal and index <= resume_at:
                journal.read_outputs(index, outputs)
            else:
                if len(outputs) < len(data):
                    replay(block, own, outputs, lambda *_: None)
                if journal and not journal.write_outputs(index, outputs, latest.get(holder)):
                    journal = None
            if holder in stored:
                stored[holder].close()
            stored[holder], done[block], latest[holder] = outputs, holder, index


def _returning(output: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: output


def _run(model: nn.Module, batch: Batch, index: int, block: nn.Module | None, stubbed: bool) -> Any:
    """Call the model, and stop it with `block`'s output as soon as there is one."""

    def stop(module: nn.Module, args: Any, output: Any) -> None:
        raise _BlockDone(output)

    with ExitStack() as hooks:
        if block is not None:
            hooks.enter_context(block.register_forward_hook(stop))
        try:
            call(model, batch, f"batch {index}")
        except _BlockDone as done:
            return done.args[0]
        except PtqError as error:
            if stubbed and error.__cause__:  # the model failed, perhaps over a stub
                raise _ChainBroken from error
            raise
    if block is not None:
        raise _ChainBroken
    return None


def _observing(layers: list[Candidate], observe: Observe, origin: Callable[..., Origin]) -> Any:
    by_module = {layer.module: layer for layer in layers}
    return inputs_hooked(by_module, lambda module, x: observe(by_module[module], x, origin()))


def _replay_function(
    model: nn.Module, data: Calls, layers: list[Candidate], observe: Observe
) -> None:
    """A function may feed the model's outputs back to it, so the model is one block."""
    origin, calls = Origin(0, []), 0

    def on_call(_: nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal origin, calls
        origin = Origin(calls, token_masks(named_inputs(model, Batch(args, kwargs))))
        calls += 1

    hook = model.register_forward_pre_hook(on_call, with_kwargs=True)
    with hook, _observing(layers, observe, lambda: origin):
        data.run_function()
