"""The loop over blocks: each block sees the float outputs of the one before it.

Nothing is traced, and nothing is known about the architecture. To run block k, the model itself
is called with the earlier blocks replaced by stubs that return block k-1's stored output, and is
stopped after block k. Masks, positions and whatever else lies between blocks are therefore the
model's own. Layers outside any block come last, with every block stubbed.

That is right only if the blocks chain, so one short sample goes through both ways first. If any
layer's input differs, the whole model is one block.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ptq.calibrate.selection import Candidate
from ptq.errors import PtqError
from ptq.progress import bar, log
from ptq.running.batches import Batch, call, named_inputs
from ptq.running.padding import token_masks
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


Solve = Callable[[Block], dict[str, Result]]
Chain = dict[nn.Module, nn.Module]
"""The blocks in the order that they run, each with the list that holds it."""


class _BlockDone(BaseException):
    """Stops the model after a block. Not an Exception, so that the model cannot catch it."""


class _ChainBroken(Exception):
    """On this batch, the blocks did not run as they did on the probe."""


def over_blocks(
    model: nn.Module,
    data: Spool | Callable[[Any], Any],
    layers: list[Candidate],
    solve: Solve[Result],
    first: Callable[[], Batch],
) -> dict[str, Result]:
    """Call `solve` for each block, and gather what it returns. `first` gives the first batch."""
    if not isinstance(data, Spool):
        replay = partial(_replay_function, model, data, layers)
        return solve(Block(layers, replay, list(model.modules()), lambda: call(model, first())))
    if chain := find_chain(model, data[0], layers):
        try:
            return _loop(model, data, layers, chain, solve)
        except _ChainBroken:
            log.info("The blocks that run depend on the data; calibrating the model as one block")
    return _loop(model, data, layers, {}, solve)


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
    model: nn.Module, data: Spool, layers: list[Candidate], chain: Chain, solve: Solve[Result]
) -> dict[str, Result]:
    results: dict[str, Result] = {}
    with bar("Calibrating", total=len(layers)) as progress:
        steps = _steps(model, data, layers, chain, lambda: progress.update(0))
        with closing(steps):
            for block in steps:
                results |= solve(block)
                progress.update(len(block.layers))
    return results


def _steps(
    model: nn.Module, data: Any, layers: list[Candidate], chain: Chain, tick: Callable[[], Any]
) -> Generator[Block, None, None]:
    """Yield each block. Its replay has to run before the next is asked for."""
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

    def probe(block: nn.Module | None) -> Any:
        # What lies outside the blocks may come before them, where stubs would hide its effect.
        return call(model, data[0]) if block is None else run(block, 0, data[0])

    seen: set[nn.Module] = set()
    with ExitStack() as spools:
        for block in [*chain, None]:
            modules = [m for m in (model if block is None else block).modules() if m not in seen]
            seen.update(modules)
            own = [layer for layer in layers if layer.module in seen]
            layers = [layer for layer in layers if layer.module not in seen]
            outputs = spools.enter_context(closing(Spool())) if layers else None
            if own:
                yield Block(
                    own, partial(replay, block, own, outputs), modules, partial(probe, block)
                )
            else:
                replay(block, own, outputs, lambda *_: None)
            if block is None or outputs is None:
                return
            if chain[block] in stored:
                stored[chain[block]].close()
            stored[chain[block]], done[block] = outputs, chain[block]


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
    model: nn.Module, run: Callable[[Any], Any], layers: list[Candidate], observe: Observe
) -> None:
    """A function may feed the model's outputs back to it, so the model is one block."""
    origin, calls = Origin(0, []), 0

    def on_call(_: nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal origin, calls
        origin = Origin(calls, token_masks(named_inputs(model, Batch(args, kwargs))))
        calls += 1

    hook = model.register_forward_pre_hook(on_call, with_kwargs=True)
    with hook, _observing(layers, observe, lambda: origin):
        run(model)
