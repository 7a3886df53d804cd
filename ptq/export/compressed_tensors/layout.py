"""Which tensors an export holds, under which names: the source's, with the checkpoint's values."""

from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ptq.errors import listing, warn
from ptq.execution.batches import float_dtype_of
from ptq.execution.paging import own_tensors, paged_in, resident
from ptq.execution.signature import dtype_name, dtype_named
from ptq.export.compressed_tensors import schemes
from ptq.layers import QuantEmbedding, QuantLayer, quant_embeddings, quant_layers
from ptq.layers.experts import Experts, expert_places, is_stacked
from ptq.models import compressed, kv_cache, published
from ptq.models.architecture import skeleton_of
from ptq.models.attention import attentions
from ptq.models.naming import Naming


class Piece(NamedTuple):
    """A layer as it is published. An expert's gate and up are one layer here, and two pieces."""

    name: str
    """The name in the files."""
    loaded_as: str
    """The name that transformers gives it, if it builds a layer for it."""
    rows: slice = slice(None)
    separator: str = "."

    def key(self, tensor: str) -> str:
        """The name in the files of one of its tensors."""
        return self.name + self.separator + tensor


class Layout:
    def __init__(self, model: Any, own_dtype: bool = False) -> None:
        self.model, self.layers, self.skeleton = model, quant_layers(model), skeleton_of(model)
        self.embeddings, head = quant_embeddings(model), model.get_output_embeddings()
        self.head = next((name for name, layer in self.layers.items() if layer is head), None)
        self.published, self.own_dtype = published.published_of(model), own_dtype
        self.dtype = float_dtype_of(model) if own_dtype else published.published_dtype(model)
        self.naming = Naming(self.skeleton, self.published.tensors if self.published else ())
        self.stacks: dict[str, Experts] = {}
        """The modules of experts that are published with a tensor for each expert's projections."""
        for name, module in model.named_modules():
            if isinstance(module, Experts):
                self.stacks[name] = module
            elif is_stacked(module) and compressed.builds_each_expert(module):
                self.stacks[name] = Experts(module)
        self.places = {
            f"{stack}.{name}": place._replace(stack=stack)
            for stack, experts in self.stacks.items()
            for name, place in expert_places(experts).items()
        }
        """Where each layer of those modules stands."""
        self.kept_in_float32: dict[str, None] = {}
        """The float tensors met so far that the published dtype cannot hold."""

    def stack_of(self, layer: str) -> str | None:
        """The module of experts that a layer belongs to, if any."""
        return self.places[layer].stack if layer in self.places else None

    @cached_property
    def stacked_on_loading(self) -> list[str]:
        """The modules of quantized experts that transformers turns into float stacks.

        It never quantizes their inputs.
        """
        stacks = dict.fromkeys(filter(None, map(self.stack_of, self.layers)))
        skeleton = self.skeleton
        return [s for s in stacks if not compressed.builds_each_expert(skeleton.get_submodule(s))]

    @cached_property
    def hooked_attentions(self) -> list[str]:
        """The modules whose cache transformers rounds, if any has scales. It goes by `k_proj`."""
        found = attentions(self.model).items() if kv_cache.cache_scales(self.model) else ()
        named = [(name, m) for name, m in found if type(m).__name__.endswith("Attention")]
        return [name for name, attention in named if hasattr(attention, "k_proj")]

    @cached_property
    def unpacked_on_loading(self) -> bool:
        """Whether transformers can run the model only by unpacking its layers into float ones."""
        # It would also round what caches nothing, such as an encoder, and by scales that are unset.
        if set(self.hooked_attentions) - kv_cache.cache_scales(self.model).keys():
            return True
        packed = [
            n for n, m in self.layers.items() if schemes.is_packed(m) and n not in self.places
        ]
        packed += self.embeddings
        return bool(packed) and compressed.needs_weights(skeleton_of(self.model), packed)

    def pieces(self, name: str) -> list[Piece]:
        if name not in self.places:
            return [Piece(self.naming.layer(name) or name, name)]
        stack, index, projection = self.places[name]
        parent = self.naming.experts(stack, self.stacks[stack].num_experts)
        parts = self.naming.projections(projection)
        layer: Any = self.stacks[stack].get_submodule(f"{index}.{projection}")
        if isinstance(layer, QuantLayer) and layer.bias is not None:  # as vLLM's gpt_oss.py has it
            own = "w2" if projection == "down_proj" else "w13"
            return [Piece(f"{parent}.{index}.{own}", name, separator="_")]
        size = layer.out_features // len(parts)
        return [
            Piece(f"{parent}.{index}.{p}", f"{stack}.{index}.{p}", slice(i * size, (i + 1) * size))
            for i, p in enumerate(parts)
        ]

    def tensors(self) -> Iterator[dict[str, Tensor]]:
        """Yield the model's tensors as they are published, one block at a time."""
        state = self.model.state_dict(keep_vars=True)
        seen = {id(state[name]) for name in self.naming.renamed if name in state}
        for _, modules in groupby(self._modules(), lambda pair: _block_of(pair[0])):
            ours: dict[str, Tensor] = {}
            floats: dict[str, Tensor] = {}
            for name, module in modules:
                is_expert = self.stack_of(name) and own_tensors([module])
                if is_expert or isinstance(module, QuantLayer):
                    ours |= self._of_layer(name, module)
                elif isinstance(module, QuantEmbedding):
                    prefix = self.naming.layer(name)
                    ours |= {f"{prefix}.{k}": t.cpu() for k, t in schemes.table(module).items()}
                elif isinstance(module, kv_cache.CacheQuantizer):
                    attention = self.naming.module(name.rpartition(".")[0])
                    ours |= {f"{attention}.{k}": t.cpu()[None] for k, t in module.named_buffers()}
                else:
                    floats |= self._of_float_module(name, module, seen)
            yield ours | {k: self._narrowed(k, t) for k, t in self.naming.publish(floats).items()}

    def unloaded(self) -> Iterator[dict[str, Tensor]]:
        """Yield the source's tensors that transformers never loads, or say that they are lost."""
        if not (names := set(self.naming.unloaded)):
            return
        files = published.weight_files(self.model)
        if published.read_published(files) != self.published:
            warn(
                f"the export lacks {listing(self.naming.unloaded)}. The model does not use these, "
                f"so only its source has them, and {published.source_name(self.model)} is gone or "
                "has changed. Put it back and export again if your server needs them."
            )
            return
        dtypes = self.published.tensors if self.published else {}
        found = ((k, t) for k, t in published.stored_tensors(files, names) if k in names)
        yield from ({k: t.to(dtype_named(dtypes[k]), copy=True)} for k, t in found)

    def _modules(self) -> Iterator[tuple[str, nn.Module]]:
        for name, module in self.model.named_modules(remove_duplicate=False):
            if name in self.stacks and module is not self.stacks[name]:
                yield from self.stacks[name].named_modules(prefix=name)
            else:
                yield name, module

    def _of_layer(self, name: str, layer: Any) -> dict[str, Tensor]:
        tensors = {}
        with resident(own_tensors([layer])):
            for piece in self.pieces(name):
                if isinstance(layer, QuantLayer):
                    own = schemes.tensors(layer, piece.rows, name in self.places)
                    if piece.separator != ".":  # vLLM would take its shape for a weight
                        del own["weight_shape"]
                else:
                    own = {key: t[piece.rows] for key, t in layer.named_parameters()}
                for key, tensor in own.items():
                    full, tensor = piece.key(key), tensor.detach().cpu()
                    is_plain = key == "bias" or not isinstance(layer, QuantLayer)
                    tensors[full] = self._narrowed(full, tensor) if is_plain else tensor
        return tensors

    def _of_float_module(self, name: str, module: nn.Module, seen: set[int]) -> dict[str, Tensor]:
        """Its own tensors. A tied one is written once, or under each name that the source used."""
        tensors = {}
        for key, tensor in (module._parameters | module._buffers).items():
            if tensor is None or key in module._non_persistent_buffers_set:
                continue
            full = f"{name}.{key}".lstrip(".")
            if full in self.naming.renamed or id(tensor) not in seen:
                tensors[full] = paged_in(tensor).cpu()
                seen.add(id(tensor))
        return tensors

    def _narrowed(self, key: str, tensor: Tensor) -> Tensor:
        """A tensor of a model that was widened to float32, back in its published dtype."""
        widened = tensor.dtype == float_dtype_of(self.model) == torch.float32
        if self.own_dtype or not (widened and self.published):
            return tensor
        dtype = dtype_named(self.published.tensors.get(key, dtype_name(self.dtype)))
        if torch.equal((narrow := tensor.to(dtype)).float(), tensor):
            return narrow
        self.kept_in_float32[key] = None
        return tensor


def _block_of(name: str) -> list[str]:
    """The start of a module's name, up to its first number."""
    parts = name.split(".")
    return parts[: next((i + 1 for i, part in enumerate(parts) if part.isdigit()), len(parts))]
