"""The published baselines for preoperative duration. All use the same features and fit log minutes."""

from dataclasses import replace

import numpy as np
import torch
from scipy.sparse import csr_array, csr_matrix, hstack
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor

from orcast.models.preop.feature_matrix import FeatureEncoder
from orcast.models.preop.features import extract_features
from orcast.models.preop.network import InputProjection, NetworkInputs
from orcast.models.preop.network_training import TrainingConfig, build_duration_loss, fit_network

PUBLISHED_CONFIG = TrainingConfig(step_count=400, width=256, dropout=0.3, learning_rate=1e-3)


def predict_baselines(training, test, seed, encoder):
    """Return each baseline's predicted minutes for the `test` cases."""
    rows = [extract_features(case.booking) for case in training + test]
    training_count, minutes = len(training), np.array([case.minutes for case in training])
    feature_encoder = FeatureEncoder.fit(rows[:training_count], [case.patient for case in training], {})
    matrix = feature_encoder.transform(rows)
    inputs = InputProjection.fit(feature_encoder, matrix[:training_count], seed).transform(
        matrix, encoder.embed_bookings(rows) if encoder else None
    )
    centre = np.log(minutes).mean()
    target = np.log(minutes) - centre
    terms = matrix.terms[
        :, feature_encoder.mask_views("whole", "part", "word", "label") & (feature_encoder.patient_counts > 1)
    ]
    sparse = csr_matrix(hstack([terms, csr_array(inputs.numbers)]))
    dense = np.hstack([inputs.labels[:, :150].toarray(), inputs.numbers, inputs.text / 4])
    predictions = {"mean": np.full(len(test), np.log(minutes.mean()) - centre)}
    for name, features, regressor in (
        ("ridge", sparse, Ridge(5)),
        ("decision tree", sparse, DecisionTreeRegressor(min_samples_leaf=10, random_state=seed)),
        ("random forest", sparse, RandomForestRegressor(150, min_samples_leaf=2, max_features=0.2, random_state=seed)),
        (
            "boosting",
            dense,
            HistGradientBoostingRegressor(max_iter=200, learning_rate=0.05, max_features=0.3, random_state=seed),
        ),
        ("SVR", sparse, SVR(C=0.5, gamma=0.05)),
    ):
        predictions[name] = regressor.fit(features[:training_count], target).predict(features[training_count:])

    def fit_and_predict(network_inputs, output_count=2, loss=None):
        trained = fit_network(
            network_inputs[:training_count],
            np.ones((training_count, 1)),
            output_count,
            loss or build_duration_loss(target),
            PUBLISHED_CONFIG,
            np.random.default_rng(seed),
        )
        return trained.predict(network_inputs[training_count:])[:, 0]

    no_text = inputs.text[:, :0]
    weights, means, _ = np.split(fit_and_predict(inputs, 9, build_mixture_loss(target)), 3, axis=1)
    predictions["mixture density network"] = (np.exp(weights) * means).sum(axis=1) / np.exp(weights).sum(axis=1)
    for name, network_inputs in (
        ("multi-branch network", inputs),
        ("  tabular branch only", replace(inputs, text=no_text)),
        ("  text branch only", NetworkInputs(inputs.labels * 0, inputs.numbers * 0, inputs.text)),
        ("  one branch for both", NetworkInputs(inputs.labels, np.hstack([inputs.numbers, inputs.text]), no_text)),
    ):
        predictions[name] = fit_and_predict(network_inputs)[:, 0]
    return {name: np.exp(centre + values) for name, values in predictions.items()}


def build_mixture_loss(target):
    target_tensor = torch.tensor(target, dtype=torch.float32)

    def compute_loss(outputs, rows):
        weights, means, spreads = outputs.chunk(3, dim=-1)
        densities = torch.distributions.Normal(means, (spreads - 1).exp() + 0.02).log_prob(
            target_tensor[rows][..., None]
        )
        return -(weights.log_softmax(-1) + densities).logsumexp(-1)

    return compute_loss
