"""A linear layer whose weight is a slice of a larger tensor, such as one expert's of a stack."""

from torch import Tensor, nn

from ptq.execution.paging import page_out, source_of


def linear_from(
    whole: Tensor, index: int | slice, transposed: bool = False, bias: Tensor | None = None
) -> nn.Linear:
    """It shares the memory of `whole[index]`, or its file if that is streamed.

    `transposed` says that the slice is [in, out].
    """

    def oriented(weight: Tensor) -> Tensor:
        return weight.T if transposed else weight

    weight = nn.Parameter(oriented(whole.detach()[index]))
    if read := source_of(whole):
        page_out(weight, lambda rows: oriented(read(index))[rows])
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = weight
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach())
    return layer
