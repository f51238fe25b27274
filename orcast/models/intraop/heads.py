"""Converts raw network outputs to log-normal mixtures over remaining minutes, and defines their loss.

A head outputs a logit, a shift and a spread per component, with components on the last axis. The main head predicts
relative to the anchor; the ending head models a case that is about to end.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from orcast.models.distributions.lognormals import compute_crps, compute_log_density

HeadOutputs = tuple[Tensor, ...]
INITIAL_ENDING_LOGIT = -2.0  # the ending head starts with a low weight

_LIKELIHOOD_WEIGHT = 0.5
_MAX_ENDING_LOG_MINUTES = math.log(60)
_MIN_SIGMA = 0.08
_MAX_SHIFT = 5
_MAX_EXTRAPOLATION_WEIGHT = 0.9
_EXTRAPOLATION_START_FRACTION = 0.875  # of the longest training case; the weight is maximal at 1
_EXTRAPOLATION_SIGMA = 0.8


def compute_mixture_parameters(main_outputs: HeadOutputs, ending_outputs: HeadOutputs, anchor: Tensor) -> Tensor:
    """Return the weights, mus and sigmas with shape (..., 3, components), the main components first."""
    main_logits, shift, spread = main_outputs
    main_mu = anchor + _MAX_SHIFT * torch.tanh(shift / _MAX_SHIFT)
    main_sigma = 1.4 * torch.sigmoid(spread - 1)

    ending_logits, shift, spread = ending_outputs
    ending_mu = _MAX_ENDING_LOG_MINUTES - functional.softplus(0.7 - shift)
    ending_sigma = 0.9 * torch.sigmoid(spread)

    # The main weights are normalized first, so that only the ending head sets the balance between heads.
    weights = torch.cat([main_logits.log_softmax(-1), ending_logits], dim=-1).softmax(-1)
    mu = torch.cat([main_mu, ending_mu], dim=-1)
    sigma = _MIN_SIGMA + torch.cat([main_sigma, ending_sigma], dim=-1)
    return torch.stack([weights, mu, sigma], dim=-2)


def widen_beyond_training_range(
    parameters: Tensor, main_count: int, anchor: Tensor, elapsed_fraction: Tensor
) -> Tensor:
    """Interpolate towards a wide forecast as the elapsed time approaches the longest training case.

    The longest training cases all end soon, which does not generalize to a longer case.

    Args:
        parameters: The mixture, with shape (rows, 3, components).
        main_count: The number of main components.
        anchor: The baseline log remaining minutes.
        elapsed_fraction: The elapsed time divided by the duration of the longest training case.
    """
    excess = (elapsed_fraction - _EXTRAPOLATION_START_FRACTION) / (1 - _EXTRAPOLATION_START_FRACTION)
    extrapolation_weight = _MAX_EXTRAPOLATION_WEIGHT * excess.clamp(0, 1)
    wide_parameters = parameters.clone()
    weights, mu, sigma = (wide_parameters[:, index] for index in range(3))
    weights[:, :main_count] = 1 / main_count
    weights[:, main_count:] = 0
    mu[:, :main_count] = anchor + torch.linspace(0, 1, main_count)
    sigma[:, :main_count] = _EXTRAPOLATION_SIGMA
    return torch.lerp(parameters, wide_parameters, extrapolation_weight[:, None, None])


def compute_mixture_loss(parameters: Tensor, remaining_minutes: Tensor, error_scale: float) -> Tensor:
    """Return CRPS / `error_scale`, plus a log-likelihood term that keeps short-horizon forecasts sharp."""
    weights, mu, sigma = parameters.unbind(-2)
    score = compute_crps(weights, mu, sigma, remaining_minutes) / error_scale
    return score - _LIKELIHOOD_WEIGHT * compute_log_density(weights, mu, sigma, remaining_minutes + 0.25)
