"""The plain numbers that go with the buffers which a module derives itself.

Dynamic RoPE replaces its frequencies on a long input, and notes that length in an attribute. A
checkpoint holds those buffers, so without that note a reloaded model would use them at any length.
"""

from collections.abc import Mapping

from torch import Tensor, nn

Numbers = dict[str, bool | int | float]
_MODES = ("training", "gradient_checkpointing")


def buffer_state(model: nn.Module) -> dict[str, Numbers]:
    derived = ((name, m) for name, m in model.named_modules() if m._non_persistent_buffers_set)
    return {name: numbers for name, module in derived if (numbers := _numbers_of(module))}


def restore_buffer_state(model: nn.Module, state: Mapping[str, Numbers]) -> None:
    for name, module in model.named_modules():
        for key, number in state.get(name, {}).items():
            if getattr(module, key, None) is None or key in _numbers_of(module):
                vars(module)[key] = number


def _numbers_of(module: nn.Module) -> Numbers:
    numbers = {}
    for key, value in vars(module).items():
        is_count = isinstance(value, Tensor) and not (value.dim() or value.is_floating_point())
        value = value.item() if is_count else value
        is_own = not (key in _MODES or key.startswith(("_is_", "_hf_")) or "hook" in key)
        if is_own and type(value) in (bool, int, float) and abs(value) < float("inf"):
            numbers[key] = value
    return numbers
