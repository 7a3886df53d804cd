"""The loop over a model's blocks, and how those blocks are found.

Each block runs on the stored outputs of the one before it (see replay.py). Layers outside any block
come last. That is right only if the blocks "chain": each needs nothing from the earlier ones but
the latest output. To check, one short sample is run both whole and block by block. If any layer's
input differs, the whole model is treated as one block.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from typing import TypeVar

import torch
from torch import Tensor, nn

from ptq.calibrate.candidate import Candidate
from ptq.calibrate.walk.calls import Calls
from ptq.calibrate.walk.replay import Block, Chain, ChainBroken, FunctionBlock, Origin, Runner
from ptq.errors import PtqError, warn
from ptq.execution.batches import Batch, is_graph
from ptq.execution.hooks import inputs_hooked
from ptq.execution.paging import is_paged, release_memory
from ptq.execution.resizing import with_few_tokens, with_samples
from ptq.progress import bar

Result = TypeVar("Result")


def over_blocks(
    work: Callable[[Block], Result],
    calls: Calls,
    layers: list[Candidate],
    drift: bool = False,
) -> list[Result]:
    """Call `work` on each block that holds some of these layers, in order.

    If a batch then shows that the blocks do not chain after all, the work starts again, with the
    whole model as one block. With `drift`, the quantized blocks' outputs are kept beside float's.
    """
    model, ranks = calls.model, calls.ranks
    if calls.function is not None:
        runner = Runner(model, calls.spool, calls.sequences)
        return [work(FunctionBlock(runner, None, layers, list(model.modules()), calls=calls))]
    chain = find_chain(model, calls.first(), layers)
    if len(set(ranks.gather(len(chain)))) > 1:
        raise PtqError("the ranks disagree on the model's blocks")
    if chain:
        with suppress(ChainBroken), bar("Calibrating", total=len(layers)) as progress:
            runner = Runner(model, calls.spool, calls.sequences, progress.update)
            return _walk(work, runner, layers, chain, drift)
        if ranks.size > 1:
            raise PtqError("the blocks that run depend on the data, so use one process")
    if (
        chain
        or is_paged(model)
        or any(_candidate_blocks(model, {c.module for c in layers}, mixed_types=True))
    ):
        why = "depend on the data" if chain else "cannot be run one at a time"
        warn(
            f"the model's blocks {why}, so it is calibrated as one block. That holds all its "
            "layers' weights and statistics in memory at once"
            + (", and corrects and tunes them together, which is less accurate." if drift else ".")
        )
    with bar("Calibrating", total=len(layers)) as progress:
        return _walk(work, Runner(model, calls.spool, calls.sequences, progress.update), layers, {})


def _walk(
    work: Callable[[Block], Result],
    runner: Runner,
    layers: list[Candidate],
    chain: Chain,
    drift: bool = False,
) -> list[Result]:
    """The loop itself: work on a block, store its outputs, and make it a stub for the next."""
    results, seen = [], set[nn.Module]()
    with ExitStack() as spools:
        for module in [*chain, None]:
            inside = (runner.model if module is None else module).modules()
            seen.update(modules := [each for each in inside if each not in seen])
            block = Block(runner, module, [c for c in layers if c.module in seen], modules)
            layers = [layer for layer in layers if layer.module not in seen]
            if layers:
                block.outputs = spools.enter_context(closing(block.new_spool()))
            if layers and drift:
                block.quantized_outputs = spools.enter_context(closing(block.new_spool()))
            if block.layers:
                results.append(work(block))
                runner.count_done(len(block.layers))
                if is_paged(runner.model):
                    release_memory()
            if module is None or block.outputs is None:
                break
            block.pass_on()
            block.pass_on(quantized=True)  # `work` has done this, if the block has layers
            runner.finish(block, chain[module])
    return results


def find_chain(model: nn.Module, batch: Batch, layers: list[Candidate]) -> Chain:
    """The model's blocks in running order, or {} if stubbing them changes any layer's input."""
    if is_graph(model):
        from ptq.models.graphs.model import blocks_of  # ONNX is slow to import

        return dict.fromkeys(blocks_of(model), model)  # they chain by their making
    modules = {layer.module for layer in layers}
    mixed, alike = (
        dict(_candidate_blocks(model, modules, mixed_types)) for mixed_types in (True, False)
    )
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
                expected = _input_checksums(model, probe, layers, {})
        except PtqError:  # the loop itself reports a batch that the model cannot take
            continue
        checksums = (tensor for each in expected.values() for tensor in each)
        if is_paged(model) and not all(tensor.isfinite().all() for tensor in checksums):
            raise PtqError(
                "cannot stream this model: it gives NaN or infinity. Either its weights hold NaN, "
                "it overflows its dtype, or it passes a weight to a kernel outside torch."
            )
        chain = {block: holders[block] for block in order}
        try:
            found = _input_checksums(model, probe, layers, chain)
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=0, equal_nan=True)
        except (ChainBroken, AssertionError):
            return {}
        return chain if len(chain) == len(order) else {}
    return {}


def _candidate_blocks(
    module: nn.Module, layers: set[nn.Module], mixed_types: bool
) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yield (block, its list) for each candidate block.

    Blocks are the children of an outermost ModuleList or Sequential whose children are all of one
    type, and contain some of `layers` without being such layers themselves. With `mixed_types`,
    those of a ModuleList may be of several types, as a hybrid model's attention and state-space
    blocks are.
    """
    children = list(module.children())
    if (
        isinstance(module, nn.ModuleList | nn.Sequential)
        and len(children) > 1
        and (
            len(set(map(type, children))) == 1
            or (mixed_types and isinstance(module, nn.ModuleList))
        )
        and not layers.intersection(children)
        and layers.intersection(module.modules())
    ):
        yield from ((child, module) for child in children)
    else:
        for child in children:
            yield from _candidate_blocks(child, layers, mixed_types)


def _input_checksums(
    model: nn.Module, probe: Batch, layers: list[Candidate], chain: Chain
) -> dict[str, list[Tensor]]:
    """A fingerprint of every input that each layer gets from the probe."""
    seen = defaultdict(list)

    def observe(layer: Candidate, x: Tensor, _: Origin) -> None:
        seen[layer.name].append(x.float().abs().sum(dim=-1))

    _walk(lambda block: block.replay(observe), Runner(model, [probe]), layers, chain)
    return dict(seen)
