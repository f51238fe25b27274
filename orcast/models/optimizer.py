"""The training loop of every feed-forward network: preoperative, intraoperative and code-scoring."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor

_Batch = TypeVar("_Batch")


def minimize_loss(
    optimizer: torch.optim.Optimizer,
    batches: Iterable[_Batch],
    compute_loss: Callable[[_Batch], Tensor],
    *,
    step_count: int,
    warm_up_steps: int = 20,
) -> None:
    """Take one optimizer step per batch, with linear warm-up and linear decay of the learning rate.

    Args:
        optimizer: Updates the weights in place. It has one parameter group, whose learning rate is the peak rate.
        batches: The training batches, in order.
        compute_loss: Returns the scalar loss of a batch.
        step_count: The number of batches, over which the learning rate decays to zero.
        warm_up_steps: The number of steps over which the learning rate rises. A value of 1 disables warm-up.
    """
    [parameter_group] = optimizer.param_groups
    peak_learning_rate = parameter_group["lr"]
    for step, batch in enumerate(batches):
        parameter_group["lr"] = peak_learning_rate * min((step + 1) / warm_up_steps, 1 - step / step_count)
        optimizer.zero_grad()
        torch.autograd.backward(compute_loss(batch))
        optimizer.step()
