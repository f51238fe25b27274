"""The LSTM networks: a booking encoder, an LSTM over minutes, and log-normal mixture heads.

Vitals predict the next hour well and later times poorly, but they identify a patient. The main head's inputs from
vitals and booking names are therefore scaled by a gain that grows with the training set, to prevent memorization.

The attribute names of the modules are `state_dict` keys, and so are part of the model format and id.
"""

from typing import Annotated

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor, nn
from torch.nn import functional

from orcast.common.arrays import IndexArray
from orcast.common.limits import MAX_CASE_MINUTES
from orcast.models.distributions.lognormals import compute_log_density
from orcast.models.intraop.batch import (
    BOOKED_COLUMN,
    PROGRESS_FEATURE_COUNT,
    TOTAL_COLUMN,
    TYPICAL_LOG_MINUTES,
    InputBatch,
)
from orcast.models.intraop.features import FEATURES_PER_SIGNAL, FEATURES_PER_TIMER, PRESENCE_FEATURE_COUNT
from orcast.models.intraop.heads import (
    INITIAL_ENDING_LOGIT,
    compute_mixture_loss,
    compute_mixture_parameters,
    widen_beyond_training_range,
)
from orcast.models.intraop.tiles import apply_linear, apply_lstm
from orcast.models.intraop.vocabulary import Vocabulary

_EMBEDDING_SIZE = 8
_VALUES_PER_TOKEN = 3  # an indicator, the amount and the documentation delay

# Indices into a signal's features.
_PRESENCE_FEATURE = 1
_LEVEL_FEATURE = 3


class Architecture(BaseModel):
    """The type and size of a model's LSTM networks, and the limits derived from its training data."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    is_published: Annotated[bool, Field(alias="published")] = False
    member_count: Annotated[int, Field(alias="members")] = Field(default=3, ge=0, le=32)
    width: int = Field(default=32, ge=1, le=1024)
    head_width: int = Field(default=48, ge=1, le=1024)
    component_count: Annotated[int, Field(alias="components")] = Field(default=2, ge=1, le=16)  # per head
    dropout: float = Field(default=0.05, ge=0, lt=1)
    # Scales the main head's inputs from vitals, the LSTM and the text.
    feature_gain: Annotated[float, Field(alias="trust")] = Field(default=1.0, ge=0, le=1)
    # The duration of the longest training case.
    max_case_minutes: Annotated[float, Field(alias="longest")] = Field(default=MAX_CASE_MINUTES, gt=0)


class StepProjection(nn.Module):
    """A linear layer with one block of weight rows per name, so that the vocabulary can grow."""

    def __init__(self, vocabulary: Vocabulary, width: int) -> None:
        super().__init__()
        self.elapsed = nn.Parameter(0.3 * torch.randn(1, width))
        self.signals = nn.Parameter(0.1 * torch.randn(len(vocabulary.signals) * FEATURES_PER_SIGNAL, width))
        self.clocks = nn.Parameter(0.1 * torch.randn(len(vocabulary.timers) * FEATURES_PER_TIMER, width))  # timers
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, step_inputs: Tensor, signal_gain: float = 1.0) -> Tensor:
        """Map `step_inputs` from shape (..., inputs) to (..., width)."""
        weights = torch.cat([self.elapsed, signal_gain * self.signals, self.clocks])
        outputs = apply_linear(step_inputs.flatten(0, -2), weights, self.bias)
        return outputs.view(*step_inputs.shape[:-1], len(self.bias))


class MixtureHead(nn.Module):
    """Maps the step features and `input_size` other inputs to a logit, a shift and a spread per component."""

    def __init__(
        self, architecture: Architecture, vocabulary: Vocabulary, input_size: int, initial_logit: float = 0.0
    ) -> None:
        super().__init__()
        self._keep_probability = 1 - architecture.dropout
        # Members train concurrently, so a shared generator would make the result depend on thread timing.
        self._rng = np.random.default_rng(int(torch.randint(2**31, ())))
        self.from_step = StepProjection(vocabulary, architecture.head_width)
        self.from_rest = nn.Linear(input_size, architecture.head_width, bias=False)
        self.hidden = nn.Linear(architecture.head_width, architecture.head_width)
        self.output = nn.Linear(architecture.head_width, 3 * architecture.component_count)
        with torch.no_grad():
            self.output.weight *= 0.1
            logits, shifts, spreads = self.output.bias.chunk(3)
            logits.fill_(initial_logit)
            shifts.copy_(torch.linspace(-0.3, 0.3, architecture.component_count))
            spreads.zero_()

    def forward(self, step_inputs: Tensor, other_inputs: list[Tensor], signal_gain: float = 1.0) -> tuple[Tensor, ...]:
        other_projection = apply_linear(torch.cat(other_inputs, 1), self.from_rest.weight.T)
        hidden = functional.gelu(self.from_step(step_inputs, signal_gain) + other_projection)
        if self.training:
            keep_mask = self._rng.random(hidden.shape, np.float32) < self._keep_probability
            hidden = hidden * torch.from_numpy(keep_mask) / self._keep_probability
        hidden = functional.gelu(apply_linear(hidden, self.hidden.weight.T, self.hidden.bias))
        outputs = apply_linear(hidden, self.output.weight.T, self.output.bias)
        return outputs.to(self.output.bias.dtype).chunk(3, dim=1)


class CaseEncoder(nn.Module):
    """Embeddings of the booking's categories and text, and an LSTM over the case's minutes."""

    def __init__(self, architecture: Architecture, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.categories = nn.Parameter(0.05 * torch.randn(len(vocabulary.categories) + 1, _EMBEDDING_SIZE))
        self.fragments = nn.Parameter(0.05 * torch.randn(len(vocabulary.subwords) + 1, _EMBEDDING_SIZE))
        self.tokens = nn.Parameter(0.2 * torch.randn(len(vocabulary.tokens), _VALUES_PER_TOKEN, architecture.width))
        self.step_input = StepProjection(vocabulary, architecture.width)
        self.lstm = nn.LSTM(architecture.width, architecture.width, batch_first=True)
        gains = [1.0 if architecture.is_published else gain for gain in vocabulary.categories.values()]
        self.gains = nn.Buffer(torch.tensor([*gains, 0.0]).unsqueeze(1), persistent=False)
        self.feature_gain = 1.0 if architecture.is_published else architecture.feature_gain
        self.output_size = architecture.width + 2 * _EMBEDDING_SIZE

    def forward(
        self, batch: InputBatch, step_inputs: Tensor, state: Tensor | None, step_counts: IndexArray | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return each forecast's booking embedding and LSTM output, and the LSTM state after `step_counts` steps.

        Inference passes `state` and `step_counts`, and training passes neither.
        """
        case_indices, step_indices, token_indices = batch.token_indices.T
        token_events = (self.tokens[token_indices] * batch.token_values.unsqueeze(-1)).sum(1)
        projection = self.step_input(step_inputs)
        token_events = token_events.to(projection.dtype)
        inputs = torch.tanh(projection.index_put_((case_indices, step_indices), token_events, accumulate=True))
        if state is None or step_counts is None:
            lstm_outputs, final_states = self.lstm(inputs.to(self.tokens.dtype))
            final_state = torch.cat(final_states)
        else:
            lstm_outputs, final_state = apply_lstm(self.lstm, inputs, state, step_counts)
        return (
            self._embed_booking(batch)[batch.case_indices],
            lstm_outputs[batch.case_indices, batch.step_indices],
            final_state,
        )

    def _embed_booking(self, batch: InputBatch) -> Tensor:
        indices, offsets = batch.categories
        categories = functional.embedding_bag(indices, self.gains * self.categories, offsets, mode="sum")
        indices, offsets = batch.subwords
        text = self.feature_gain * functional.embedding_bag(indices, self.fragments, offsets, mode="mean")
        return torch.cat([categories, text], dim=1)


class PublishedNetwork(nn.Module):
    """The network of Jiao and colleagues, as a baseline. The model's documentation lists the assumptions made.

    It has no timers, running averages or anchor, and fits one log-normal of total duration by maximum likelihood.
    """

    def __init__(self, architecture: Architecture, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.architecture = architecture
        self.encoders = CaseEncoder(architecture, vocabulary)
        self.course = MixtureHead(architecture, vocabulary, self.encoders.output_size + 2)

    def forward(
        self, batch: InputBatch, state: Tensor | None = None, step_counts: IndexArray | None = None
    ) -> tuple[Tensor, Tensor]:
        # Keep only the elapsed time, which is input 0, and each signal's presence and level.
        input_mask = torch.zeros_like(batch.step_inputs[0, 0])
        input_mask[0] = 1
        for feature in (_PRESENCE_FEATURE, _LEVEL_FEATURE):
            input_mask[1 + feature : 1 + len(self.encoders.step_input.signals) : FEATURES_PER_SIGNAL] = 1
        booking, lstm_outputs, final_state = self.encoders(batch, batch.step_inputs * input_mask, state, step_counts)
        # Use the preoperative estimate where there are no booked minutes.
        log_booked = batch.estimate[:, BOOKED_COLUMN]
        log_booked = torch.where(log_booked.isnan(), batch.estimate[:, TOTAL_COLUMN], log_booked.clamp(0, 8))
        numeric_inputs = torch.stack([log_booked, batch.elapsed_minutes.log1p()], dim=1) - TYPICAL_LOG_MINUTES
        zero_step_inputs = torch.zeros_like(input_mask[None])
        _, shift, spread = self.course(zero_step_inputs, [numeric_inputs, lstm_outputs, booking])
        mu = shift + TYPICAL_LOG_MINUTES
        sigma = 0.01 + 1.5 * torch.sigmoid(spread - 1)
        return torch.stack([torch.ones_like(mu), mu, sigma], dim=1), final_state

    def compute_loss(
        self, parameters: Tensor, batch: InputBatch, remaining_minutes: Tensor, error_scale: float
    ) -> Tensor:
        weights, mu, sigma = parameters.unbind(1)
        return -compute_log_density(weights, mu, sigma, batch.elapsed_minutes + remaining_minutes)


class MixtureNetwork(nn.Module):
    """An ensemble member, which outputs a log-normal mixture. `course` is its main head."""

    def __init__(self, architecture: Architecture, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.architecture = architecture
        self.encoders = CaseEncoder(architecture, vocabulary)
        self.course = MixtureHead(
            architecture, vocabulary, self.encoders.output_size + PROGRESS_FEATURE_COUNT + PRESENCE_FEATURE_COUNT
        )
        self.ending = MixtureHead(
            architecture, vocabulary, architecture.width + PROGRESS_FEATURE_COUNT, initial_logit=INITIAL_ENDING_LOGIT
        )

    def forward(
        self, batch: InputBatch, state: Tensor | None = None, step_counts: IndexArray | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return each forecast's mixture parameters, and the (2, cases, width) LSTM state after `step_counts` steps."""
        booking, lstm_outputs, final_state = self.encoders(batch, batch.step_inputs, state, step_counts)
        progress = batch.progress.clamp(max=3)
        feature_gain = self.architecture.feature_gain
        main_outputs = self.course(
            batch.forecast_inputs, [progress, batch.presence, feature_gain * lstm_outputs, booking], feature_gain
        )
        ending_outputs = self.ending(batch.forecast_inputs, [progress, lstm_outputs])
        parameters = compute_mixture_parameters(main_outputs, ending_outputs, batch.anchor)
        if self.training:
            return parameters, final_state
        elapsed_fraction = batch.elapsed_minutes / self.architecture.max_case_minutes
        return widen_beyond_training_range(
            parameters, self.architecture.component_count, batch.anchor, elapsed_fraction
        ), final_state

    def compute_loss(
        self, parameters: Tensor, batch: InputBatch, remaining_minutes: Tensor, error_scale: float
    ) -> Tensor:
        return compute_mixture_loss(parameters, remaining_minutes, error_scale)


LstmNetwork = MixtureNetwork | PublishedNetwork


def build_lstm_networks(architecture: Architecture, vocabulary: Vocabulary) -> list[LstmNetwork]:
    network_class = PublishedNetwork if architecture.is_published else MixtureNetwork
    return [network_class(architecture, vocabulary) for _ in range(architecture.member_count)]
