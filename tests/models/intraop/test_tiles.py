"""Inference in single precision matches the reference layers, and no row depends on the rest of its batch."""

import numpy as np
import pytest
import torch
from torch import nn

from orcast.models.distributions.lognormals import LogNormalMixture
from orcast.models.intraop.tiles import TILE_CASE_COUNT, TILE_ROW_COUNT, apply_linear, apply_lstm
from orcast.models.threads import limit_torch_threads

WIDTH = 32
CASE_COUNT = 2 * TILE_CASE_COUNT + 5
STEP_COUNTS = np.random.default_rng(0).integers(1, 40, CASE_COUNT)


@pytest.fixture(autouse=True)
def inference_mode():
    torch.manual_seed(0)
    with torch.inference_mode(), limit_torch_threads():
        yield


@pytest.fixture
def lstm():
    return nn.LSTM(WIDTH, WIDTH, batch_first=True).double()


@pytest.fixture
def inputs():
    return torch.randn(CASE_COUNT, STEP_COUNTS.max(), WIDTH).tanh()


@pytest.mark.parametrize("row_count", [0, 1, TILE_ROW_COUNT, 3 * TILE_ROW_COUNT + 7])
def test_linear_layer_matches_double_precision(row_count):
    rows, weights, bias = torch.randn(row_count, 200).double(), torch.randn(200, 9).double(), torch.randn(9).double()

    outputs = apply_linear(rows, weights, bias)

    np.testing.assert_allclose(outputs, rows @ weights + bias, atol=1e-4)


@pytest.mark.parametrize("output_size", [6, 9, 48, 64])
def test_linear_row_is_identical_in_any_batch(output_size):
    rows, weights = torch.randn(5 * TILE_ROW_COUNT + 1, 211), torch.randn(211, output_size)

    single_outputs = torch.cat([apply_linear(row[None], weights) for row in rows])

    assert torch.equal(single_outputs, apply_linear(rows, weights))


def test_lstm_matches_double_precision_at_each_last_step(lstm, inputs):
    state = torch.randn(2, CASE_COUNT, WIDTH).double()

    outputs, final_state = apply_lstm(lstm, inputs, state, STEP_COUNTS)

    for case, step_count in enumerate(STEP_COUNTS):
        expected_outputs, expected_state = lstm(inputs[case, :step_count].double(), (state[:1, case], state[1:, case]))
        np.testing.assert_allclose(outputs[case, :step_count], expected_outputs, atol=1e-5)
        np.testing.assert_allclose(final_state[:, case], torch.cat(expected_state), atol=1e-5)


def test_lstm_state_is_identical_when_one_case_runs_a_step_at_a_time(lstm, inputs):
    _, final_state = apply_lstm(lstm, inputs, torch.zeros(2, CASE_COUNT, WIDTH), STEP_COUNTS)

    for case, step_count in enumerate(STEP_COUNTS):
        state = torch.zeros(2, 1, WIDTH)
        for step in range(step_count):
            _, state = apply_lstm(lstm, inputs[None, case, None, step], state, np.array([1]))
        assert torch.equal(state[:, 0], final_state[:, case])


def test_mixture_quantiles_are_identical_in_any_batch():
    rng = np.random.default_rng(0)
    parameters = np.array([rng.dirichlet(np.ones(18), 50), rng.normal(4, 1, (50, 18)), rng.uniform(0.08, 1, (50, 18))])
    levels = np.linspace(0.001, 0.999, 23)

    single_quantiles = [LogNormalMixture(*parameters[:, [row]]).quantiles(levels)[0] for row in range(50)]

    np.testing.assert_allclose(single_quantiles, LogNormalMixture(*parameters).quantiles(levels), rtol=1e-12)
