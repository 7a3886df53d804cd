"""Solving recipes for one model on one set of batches. What has not changed is solved only once."""

from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256
from weakref import WeakValueDictionary

from torch import nn

from ptq.calibrate.candidate import Candidate
from ptq.calibrate.observe.attention import calibrate_attention
from ptq.calibrate.observe.outputs import calibrate_cache
from ptq.calibrate.per_block import calibrate_or_resume, check_weights
from ptq.calibrate.selection import Selection, select_layers, without_unreached
from ptq.calibrate.solution import Solution
from ptq.calibrate.solve.embeddings import quantized_embeddings
from ptq.calibrate.transform.batchnorm import Pairs, mergeable_norms, norms_merged
from ptq.calibrate.transform.folded import Folded
from ptq.calibrate.walk.blocks import over_blocks
from ptq.calibrate.walk.calls import Calls
from ptq.calibrate.walk.journal import Journal
from ptq.calibrate.walk.ranks import ProcessGroup
from ptq.calibrate.walk.replay import Block
from ptq.calibrate.walk.results import BlockResult
from ptq.execution.batches import Batches
from ptq.execution.paging import is_paged
from ptq.execution.patching import inference
from ptq.execution.precision import full_precision
from ptq.layers import QuantLayer
from ptq.layers.records import ModelRecord
from ptq.measure.routed import RoutedSequences
from ptq.models import kv_cache
from ptq.models.rewriting import watch_weights
from ptq.recipe import Recipe


class Solver:
    """Solves a first recipe, and then its repairs, which select no layer that it did not."""

    def __init__(
        self,
        model: nn.Module,
        batches: Batches,
        selection: Selection,
        recipe: Recipe,
        ranks: ProcessGroup,
        journal: Journal | None,
    ) -> None:
        """Read the batches. `recipe` is the first one, and `selection` its layers."""
        layers, needs_identity = selection.layers, journal is not None or ranks.size > 1
        sequences = RoutedSequences(
            model, [c.module for c in layers], recipe.expert_tokens == "all"
        )
        # These run a function's calls again.
        keep = bool(recipe.kv_cache or recipe.block_tuning_steps or any(map(_folds, layers)))
        with inference(model):
            self.calls = Calls(batches, sequences, ranks, keep, hashed=needs_identity)
        self.model, self.journal = model, journal
        self._norms: Pairs = {}
        self._reached: set[str] = set()
        self._layers: dict[Candidate, QuantLayer] = {}
        """Those that depend on no other layer."""
        self._blocks: WeakValueDictionary[str, BlockResult] = WeakValueDictionary()

    def close(self) -> None:
        self.calls.close()

    def first(self, recipe: Recipe, selection: Selection, record: ModelRecord) -> Solution:
        """Solve the recipe as it is written, and check that the model can be quantized at all."""
        layers, ranks = selection.layers, self.calls.ranks
        run = self.calls.identity(record) if self.journal or ranks.size > 1 else {}
        if self.journal:
            self.journal.begin(run)
        check_weights([] if is_paged(self.model) else layers)  # else each block checks its own
        if recipe.kv_cache:
            kv_cache.require_attentions(self.model)
        refuse_if_rewritten = watch_weights(self.model, [layer.module for layer in layers])
        with inference(self.model), full_precision():
            self._norms = mergeable_norms(layers, self.calls)
            solution = self._solve(recipe, selection)
            self.check_folds(solution)
            refuse_if_rewritten(self.calls.run_first)
        return solution

    def again(self, recipe: Recipe) -> Solution:
        with inference(self.model), full_precision():
            return self._solve(recipe, select_layers(self.model, recipe))

    def check_folds(self, solution: Solution) -> None:
        with inference(self.model), full_precision(), norms_merged(solution.norms):
            solution.folded.check(self.calls)

    def _solve(self, recipe: Recipe, selection: Selection) -> Solution:
        ranks, layers, cache = self.calls.ranks, selection.layers, recipe.kv_cache
        norms = {c.module: self._norms[c.module] for c in layers if c.module in self._norms}
        alone = not recipe.block_tuning_steps and all(map(_stands_alone, layers))
        known = {c.name: self._layers[c] for c in layers if alone and c in self._layers}
        todo = [c for c in layers if c.name not in known]
        todo = [c for c in todo if c.name in self._reached] if self._reached else todo
        with norms_merged(norms):
            results = self._walk(todo, recipe, len(norms)) if todo else []
            folded = Folded.merged(result.folded for result in results)
            scales = calibrate_cache(cache, self.calls, folded, ranks) if cache else {}
            attention = calibrate_attention(recipe.attention, self.calls, folded)
            if attention:  # it rounds the queries itself, and a second rounding only adds error
                scales = {name: own._replace(q_scale=None) for name, own in scales.items()}
            solved = known | {n: layer for each in results for n, layer in each.layers.items()}
            self._reached.update(solved)
            selection = without_unreached(selection, solved, recipe)
        if alone:
            self._layers |= {layer: solved[layer.name] for layer in selection.layers}
        new = {layer.module: solved[layer.name] for layer in selection.layers}
        # Only rank 0 has a streamed model's layers. The others have just their names.
        tables = () if ranks.rank and is_paged(self.model) else selection.tables
        replacements = new | quantized_embeddings(tables, new)
        return Solution(
            self.model, recipe, selection, replacements, folded, norms, scales, results, attention
        )

    def _walk(self, layers: list[Candidate], recipe: Recipe, merged: int) -> list[BlockResult]:
        ranks, steps = self.calls.ranks, recipe.block_tuning_steps
        drift = steps > 0 or any(layer.settings.weights.sequential for layer in layers)

        seen: list[Candidate] = []

        def work(block: Block) -> BlockResult:
            # With drift, a block makes up for those before it, so it depends on their settings too.
            seen.extend(block.layers)
            key = f"{steps} {merged} {_described(seen if drift else block.layers)}"
            known = self._blocks.get(key)
            known = known if all(ranks.gather(known is not None)) else None
            self._blocks[key] = result = calibrate_or_resume(
                block, key, known, ranks, self.journal, steps
            )
            return result

        return over_blocks(work, self.calls, layers, drift)


def _stands_alone(layer: Candidate) -> bool:
    """Whether the layer's result is the same whatever is done to the other layers."""
    shares = layer.shares_input or layer.input_group or layer.weight_group
    follows = layer.settings.weights.sequential or layer.settings.quantize_conv_outputs
    return not (_folds(layer) or shares or follows)


def _folds(layer: Candidate) -> bool:
    smoothing = layer.settings.smoothing
    return bool(smoothing.fold or smoothing.fold_rotation or layer.settings.fold_batchnorm)


def _described(layers: Sequence[Candidate]) -> str:
    return sha256(repr([replace(layer, module=None) for layer in layers]).encode()).hexdigest()
