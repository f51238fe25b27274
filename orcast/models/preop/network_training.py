"""Trains all members of the multi-branch network together. Unlike inference, it requires PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from orcast.common.arrays import FloatArray, IndexArray
from orcast.models.optimizer import minimize_loss
from orcast.models.preop.network import MultiBranchNetwork, NetworkInputs, forward

# Maps outputs (members, batch, outputs) and their row indices (members, batch) to per-row losses.
Loss = Callable[[Tensor, Tensor], Tensor]

AUXILIARY_LOSS_WEIGHT = 0.1  # of the scale or class loss, relative to the median loss
MASK_BUFFER_SIZE = 2**20
# The scale of a layer's initial weights. The default is 1.
INITIAL_GAINS = {"straight": 0.0, "numbers": 0.2, "out": 0.2}


@dataclass(frozen=True, slots=True)
class TrainingConfig:
    """The network's size and hyperparameters. `noise` is the amplitude of uniform noise on its numeric inputs."""

    step_count: int
    width: int = 128
    batch_size: int = 128
    embedding_size: int = 32
    dropout: float = 0.1
    noise: float = 0.15
    learning_rate: float = 3e-3
    weight_decay: float = 1.0


def _compute_smooth_absolute(error: Tensor) -> Tensor:
    return (error**2 + 0.01).sqrt()


def build_duration_loss(targets: FloatArray) -> Loss:
    """Build the loss for two outputs: the median of log minutes, and the log scale of its error."""
    target_tensor = torch.tensor(targets, dtype=torch.float32)

    def compute_loss(outputs: Tensor, rows: Tensor) -> Tensor:
        error = outputs[..., 0] - target_tensor[rows]
        log_scale = outputs[..., 1]
        scale_loss = log_scale + 4 * error.detach().abs() * (-log_scale).exp()
        return _compute_smooth_absolute(error) + AUXILIARY_LOSS_WEIGHT * scale_loss

    return compute_loss


def build_phase_loss(targets: FloatArray, classes: IndexArray, class_weights: FloatArray) -> Loss:
    """Build the loss for a median followed by class logits. `class_weights` has shape (members, classes)."""
    target_tensor = torch.tensor(targets).float()
    labels = torch.tensor(classes)
    weights = torch.tensor(class_weights).float()

    def compute_loss(outputs: Tensor, rows: Tensor) -> Tensor:
        median = outputs[..., 0]
        logits = outputs[..., 1:]
        cross_entropy = torch.nn.functional.cross_entropy(logits.mT, labels[rows], reduction="none")
        row_weights = weights.gather(1, labels[rows])
        return (
            _compute_smooth_absolute(median - target_tensor[rows]) + AUXILIARY_LOSS_WEIGHT * row_weights * cross_entropy
        )

    return compute_loss


def fit_network(
    inputs: NetworkInputs,
    fold_weights: FloatArray,
    output_count: int,
    loss: Loss,
    config: TrainingConfig,
    rng: np.random.Generator,
) -> MultiBranchNetwork:
    """Train the network. Member k samples rows in proportion to `fold_weights[:, k]`, so zero excludes a row."""
    generator = torch.Generator().manual_seed(int(rng.integers(2**31)))
    member_count = fold_weights.shape[1]
    weights = _initialize_weights(inputs, member_count, output_count, config, generator)
    optimizer = torch.optim.AdamW(weights.values(), config.learning_rate, weight_decay=config.weight_decay, fused=True)
    numbers = torch.tensor(inputs.numbers, dtype=torch.float32)
    text = torch.tensor(inputs.text, dtype=torch.float32)
    draws = [
        rng.choice(len(row_weights), (config.step_count, config.batch_size), p=row_weights / row_weights.sum())
        for row_weights in fold_weights.T
    ]
    batches = np.stack(draws, axis=1)  # (steps, members, batch)
    # Slicing a precomputed buffer is much faster than sampling dropout masks at each step.
    masks = (torch.rand(MASK_BUFFER_SIZE, generator=generator) >= config.dropout) / (1 - config.dropout)

    def activate(values: Tensor) -> Tensor:
        start = rng.integers(len(masks) - values.numel())
        return values.relu() * masks[start : start + values.numel()].view_as(values)

    def compute_batch_loss(batch: IndexArray) -> Tensor:
        rows = torch.from_numpy(batch)
        embedded = _embed_labels(weights["embeddings"], inputs, batch)
        batch_numbers = numbers[rows]
        if config.noise:
            batch_numbers += config.noise * (2 * torch.rand(batch_numbers.shape, generator=generator) - 1)
        return loss(forward(weights, embedded, batch_numbers, text[rows], activate), rows).mean()

    minimize_loss(optimizer, batches, compute_batch_loss, step_count=config.step_count)
    return MultiBranchNetwork(weights={name: weight.detach().numpy() for name, weight in weights.items()})


def _embed_labels(embeddings: Tensor, inputs: NetworkInputs, batch: IndexArray) -> Tensor:
    """Sum each row's label embeddings from its member's table. The tables are concatenated for one lookup."""
    member_count, batch_size = batch.shape
    bags = inputs.labels[batch.ravel()]
    labels_per_member = np.diff(bags.indptr[::batch_size])
    member_of_label = np.arange(member_count).repeat(labels_per_member)
    sums = torch.nn.functional.embedding_bag(
        torch.from_numpy(bags.indices + member_of_label * inputs.labels.shape[1]),
        embeddings.flatten(0, 1),
        torch.from_numpy(bags.indptr[:-1]).long(),
        mode="sum",
        per_sample_weights=torch.from_numpy(bags.data).float(),
    )
    return sums.view(member_count, batch_size, -1)


def _initialize_weights(
    inputs: NetworkInputs, member_count: int, output_count: int, config: TrainingConfig, generator: torch.Generator
) -> dict[str, Tensor]:
    first_width = config.width
    second_width = config.width // 2
    fusion_width = config.width // 4
    shapes = {
        "numbers": (inputs.numbers.shape[1], first_width),
        "embedded": (config.embedding_size, first_width),
        "tabular 2": (first_width, second_width),
        "fuse tabular": (second_width, fusion_width),
        "out": (fusion_width, output_count),
        "straight": (inputs.numbers.shape[1], output_count),
    }
    if inputs.text.shape[1]:
        shapes |= {
            "text 1": (inputs.text.shape[1], first_width),
            "text 2": (first_width, second_width),
            "fuse text": (second_width, fusion_width),
        }
    weights = {
        "embeddings": 0.02
        * torch.randn(member_count, inputs.labels.shape[1], config.embedding_size, generator=generator)
    }
    for name, (input_size, output_size) in shapes.items():
        scale = INITIAL_GAINS.get(name, 1.0) / np.sqrt(input_size)
        weights[name] = scale * torch.randn(member_count, input_size, output_size, generator=generator)
        weights[f"{name} bias"] = torch.zeros(member_count, 1, output_size)
    return {name: weight.requires_grad_() for name, weight in weights.items()}
