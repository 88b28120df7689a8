"""Collective operations for models that train on several devices."""

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor


def gather_objects[Value](trainer: Trainer, value: Value) -> list[Value]:
    """Gather each rank's `value`, in rank order. It must be picklable and on the CPU."""
    values = [value] * trainer.world_size
    if trainer.world_size > 1:
        torch.distributed.all_gather_object(values, value)
    return values


def backward_and_reduce(optimizer: torch.optim.Optimizer, module: LightningModule, loss: Tensor) -> None:
    """Run `manual_backward`, and average only the gradients of `optimizer` over the ranks.

    DDP would send both of a GAN's networks in each backward pass, and wait to learn which one was used.
    """
    strategy = module.trainer.strategy
    if not isinstance(strategy, DDPStrategy):
        module.manual_backward(loss)
        return
    with strategy.block_backward_sync():
        module.manual_backward(loss)
    weights = [w for group in optimizer.param_groups for w in group["params"] if w.requires_grad]
    gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
    used = gradients[0].new_ones(len(weights))
    for index, weight in enumerate(weights):
        if weight.grad is None:
            used[index].zero_()
    buffer = torch.cat([*(gradient.flatten() for gradient in gradients), used]).div_(strategy.world_size)
    torch.distributed.all_reduce(buffer)
    *means, used = buffer.split([*(weight.numel() for weight in weights), len(weights)])
    for weight, gradient, mean, is_used in zip(weights, gradients, means, used, strict=True):
        if weight.grad is not None or is_used:  # A weight that no rank used is skipped, as on one device.
            weight.grad = gradient.copy_(mean.view_as(weight))
