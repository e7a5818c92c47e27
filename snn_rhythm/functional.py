"""Operations that the fused engine has kernels for, beyond PyTorch's own."""

from torch import Tensor
from torch.nn import functional as F
from torch.overrides import handle_torch_function, has_torch_function


def routed_linear(x: Tensor, weight: Tensor, route: Tensor, branches: int) -> list[Tensor]:
    """A linear map whose synapses each end on one of a neuron's branches: [B, in] to a [B, out] per branch.

    `route`, integers shaped like `weight`, names each synapse's branch. Here it takes a masked product per branch;
    the CPU kernels visit each synapse once.
    """
    if has_torch_function((x,)):
        return handle_torch_function(routed_linear, (x,), x, weight, route, branches)
    return [F.linear(x, weight * (route == branch)) for branch in range(branches)]
