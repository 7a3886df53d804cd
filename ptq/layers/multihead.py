"""`nn.MultiheadAttention` with its four projections as linear layers.

torch's own keeps three of them in one tensor, and calls none as a module.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ptq.layers.slices import linear_from

_SETTINGS = ("embed_dim", "kdim", "vdim", "num_heads", "head_dim", "dropout", "batch_first")


class SplitAttention(nn.MultiheadAttention):
    """Takes the arguments of `nn.MultiheadAttention`, and shares the memory of the one given."""

    def __init__(self, fused: Any) -> None:
        nn.Module.__init__(self)
        # With these, torch's encoder layer leaves its fused path, which would call no layer either.
        vars(self).update(_qkv_same_embed_dim=False, in_proj_bias=None)
        vars(self).update({key: getattr(fused, key) for key in _SETTINGS})
        self.add_zero_attn, self.bias_k, self.bias_v = (
            fused.add_zero_attn,
            fused.bias_k,
            fused.bias_v,
        )

        def projection(index: int, own: Tensor | None) -> nn.Linear:
            rows = slice(index * self.embed_dim, (index + 1) * self.embed_dim)
            bias = None if fused.in_proj_bias is None else fused.in_proj_bias[rows]
            weight, part = (fused.in_proj_weight, rows) if own is None else (own, slice(None))
            return linear_from(weight, part, bias=bias)

        self.q_proj = projection(0, fused.q_proj_weight)
        self.k_proj = projection(1, fused.k_proj_weight)
        self.v_proj = projection(2, fused.v_proj_weight)
        self.out_proj = fused.out_proj

    @staticmethod
    def fits(module: nn.Module) -> bool:
        return type(module).forward is nn.MultiheadAttention.forward

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """As in torch, `is_causal` only says what `attn_mask` holds."""
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal describes attn_mask, so pass that too")
        q, k, v = self.q_proj(query), self.k_proj(key), self.v_proj(value)
        is_batched = query.dim() == 3
        q, k, v = (self._swapped(x) if is_batched else x[None] for x in (q, k, v))
        mask = self._mask(attn_mask, key_padding_mask, q)
        if self.bias_k is not None and self.bias_v is not None:
            k = torch.cat([k, self.bias_k.expand(k.shape[0], 1, -1)], dim=1)
            v = torch.cat([v, self.bias_v.expand(v.shape[0], 1, -1)], dim=1)
        if self.add_zero_attn:
            k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
        q, k, v = (x.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for x in (q, k, v))

        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = (q / math.sqrt(self.head_dim)) @ k.transpose(2, 3)
            weights = (scores if mask is None else scores + mask).softmax(dim=-1)
            weights = F.dropout(weights, dropout) if dropout else weights
            y = weights @ v
            weights = weights.mean(dim=1) if average_attn_weights else weights
            weights = weights if is_batched else weights[0]
        else:
            y = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        y = y.transpose(1, 2).flatten(2)
        return self.out_proj(self._swapped(y) if is_batched else y[0]), weights

    def _swapped(self, x: Tensor) -> Tensor:
        """From the module's layout to [batch, tokens, channels], or back."""
        return x if self.batch_first else x.transpose(0, 1)

    def _mask(self, of_pairs: Tensor | None, of_keys: Tensor | None, q: Tensor) -> Tensor | None:
        """The two masks as one to add to scores of [batch, heads, queries, keys]."""
        if of_pairs is not None and of_pairs.dim() == 3:
            of_pairs = of_pairs.unflatten(0, (-1, self.num_heads))
        of_keys = None if of_keys is None else of_keys[..., None, None, :]
        masks = [
            mask.to(q.dtype)
            if mask.is_floating_point()
            else q.new_zeros(()).where(~mask, -math.inf)
            for mask in (of_pairs, of_keys)
            if mask is not None
        ]
        added_keys = (self.bias_k is not None) + self.add_zero_attn
        total = sum(masks[1:], masks[0]) if masks else None
        return F.pad(total, (0, added_keys)) if total is not None and added_keys else total
