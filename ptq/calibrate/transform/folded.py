"""What folding has decided, held apart from the model until calibration succeeds."""

from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor, nn

from ptq.calibrate.transform.folding import Fold
from ptq.calibrate.transform.proof import Edits, edited, keeps_output
from ptq.calibrate.transform.rotating import Rotation
from ptq.calibrate.walk.calls import Calls
from ptq.errors import PtqError
from ptq.execution.batches import float_dtype_of
from ptq.execution.hooks import inputs_hooked, outputs_hooked
from ptq.execution.paging import is_paged
from ptq.layers.geometry import geometry_of


@dataclass
class Folded:
    """The changes that folds make to the model. They are applied once calibration succeeds."""

    edits: Edits = field(default_factory=dict)
    """The new parameters of modules that stay in float."""
    output_muls: dict[nn.Module, Tensor] = field(default_factory=dict)
    """For a quantized producer, the factors on its outputs: a later layer's multiplier."""
    input_muls: dict[nn.Module, Tensor] = field(default_factory=dict)
    """For a quantized consumer, the multiplier already in its input. It divides the weight."""
    rotations: list[Rotation] = field(default_factory=list)
    """Those that are already in the quantized layers' weights. They come before any multiplier."""

    def add(self, fold: Fold, mul: Tensor, quantized: Container[nn.Module]) -> None:
        self.edits |= fold.edits(mul, self.edits, skip=quantized)
        self.input_muls |= {m: mul[index] for m, index in fold.consumers.items() if m in quantized}
        if fold.producer.module in quantized:
            self.output_muls[fold.producer.module] = fold.producer.output_mul(mul)

    def named(self, model: nn.Module) -> dict[str, Tensor]:
        """The changes as a flat dict of tensors, for the journal."""
        names = {module: name for name, module in model.named_modules()}
        tensors = {f"edit:{names[m]}:{key}": t for (m, key), t in self.edits.items()}
        tensors |= {f"output_muls:{names[m]}:": t for m, t in self.output_muls.items()}
        return tensors | {f"input_muls:{names[m]}:": t for m, t in self.input_muls.items()}

    @classmethod
    def from_named(cls, model: nn.Module, tensors: Mapping[str, Tensor]) -> "Folded":
        folded = cls()
        for name, tensor in tensors.items():
            kind, _, rest = name.partition(":")
            module, _, key = rest.rpartition(":")
            if kind == "edit":
                folded.edits[model.get_submodule(module), key] = tensor
            elif kind in ("output_muls", "input_muls"):
                getattr(folded, kind)[model.get_submodule(module)] = tensor
        return folded

    @classmethod
    def merged(cls, parts: Iterable["Folded"]) -> "Folded":
        whole = cls()
        for part in parts:
            whole.edits |= part.edits
            whole.output_muls |= part.output_muls
            whole.input_muls |= part.input_muls
            whole.rotations += part.rotations
        return whole

    def check(self, calls: Calls) -> None:
        """Raise unless the whole float model gives the same output with all the folds applied.

        Each fold was proven on its own block only. That misses values that blocks pass to each
        other outside their outputs.
        """
        own = True
        if self.input_muls or self.rotations:
            # Check a streamed model on the first batch only: each batch reads it from disk twice.
            runs = [calls.run_first] if is_paged(calls.model) else calls.runs()
            dtype = float_dtype_of(calls.model)
            own = all(keeps_output(r, self.simulated(calls.model), None, dtype, 10) for r in runs)
        if not all(calls.ranks.gather(own)):
            raise PtqError(
                "folding keeps each block's output, but changes the float model's. "
                "Calibrate this model with smoothing.fold: false."
            )

    @contextmanager
    def simulated(self, model: nn.Module) -> Iterator[None]:
        """The float model with the folds. Hooks stand in for the weights of quantized layers."""

        def times(module: nn.Module, x: Tensor, factors: Tensor) -> Tensor:
            return (x * geometry_of(module).on_channels(factors)).to(x.dtype)

        makers = {model.get_submodule(r.producer): r for r in self.rotations}
        readers = {model.get_submodule(name): r for r in self.rotations for name in r.consumers}
        with (
            edited(self.edits),
            outputs_hooked(makers, lambda m, y: makers[m].on_outputs(y)),
            inputs_hooked(self.input_muls, lambda m, x: times(m, x, 1 / self.input_muls[m])),
            outputs_hooked(self.output_muls, lambda m, y: times(m, y, self.output_muls[m])),
            inputs_hooked(readers, lambda m, x: readers[m].on_inputs(x)),
        ):
            yield
