"""Sampling of one case's vital signs, at one-minute intervals."""

from random import Random
from typing import NamedTuple

import numpy as np

from orcast.common.arrays import FloatArray
from orcast.simulator.hospital.catalogue import Anaesthetist, sample_lognormal
from orcast.simulator.hospital.timeline import CaseTimeline

# The expired concentration of each volatile agent at 1 MAC.
MAC_PERCENTAGES = {"sevoflurane": 2.0, "desflurane": 6.0}
NO_FEED_PROBABILITY = 0.03
FEED_DROPOUT_PROBABILITY = 0.06


def sample_vitals(
    rng: Random, timeline: CaseTimeline, anaesthetist: Anaesthetist, age: int
) -> list[tuple[float, dict[str, float]]]:
    """Return (minute, values) frames. A few cases have no feed, and a few have a temporary or permanent dropout."""
    if rng.random() < NO_FEED_PROBABILITY:
        return []
    events = timeline.events
    disconnect_minute = events["anaesthesia_stop"] - rng.uniform(0, 4)
    connect_minute = events["anaesthesia_start"] + rng.uniform(0.5, 3)
    minutes = np.arange(connect_minute, disconnect_minute)
    if not len(minutes):
        return []
    signals = _sample_signals(rng, timeline, anaesthetist, age, minutes)
    is_received = np.ones(len(minutes), dtype=bool)
    if rng.random() < FEED_DROPOUT_PROBABILITY:
        dropout_minute = rng.uniform(minutes[0], minutes[-1])
        is_received = (minutes < dropout_minute) | (minutes > dropout_minute + sample_lognormal(rng, 15, 1.2))
    rows = np.column_stack(list(signals.values()))[is_received].tolist()
    return [
        (minute, dict(zip(signals, row, strict=True)))
        for minute, row in zip(minutes[is_received].tolist(), rows, strict=True)
    ]


class _DoseReduction(NamedTuple):
    """A temporary reduction of the agent, for hypotension or a premature taper."""

    start_minute: float
    duration_minutes: float
    magnitude: float


class _CurveGenerator:
    """Generates the component curves of the signals, on one case's grid of minutes."""

    def __init__(self, rng: Random, timeline: CaseTimeline, minutes: FloatArray) -> None:
        self._timeline = timeline
        self._minutes = minutes
        self._noise_rng = np.random.default_rng(rng.getrandbits(64))
        self._taper_fraction = rng.uniform(0.1, 0.5)
        self._drift = np.exp(self.sample_noise(0.09, correlation_minutes=20))
        reduction_count = self._noise_rng.poisson(max(timeline.taper_minute - timeline.induction_minute, 0) / 150)
        self._reductions = [
            _DoseReduction(
                rng.uniform(timeline.induction_minute, timeline.taper_minute),
                sample_lognormal(rng, 10, 0.5),
                rng.uniform(0.15, 0.45),
            )
            for _ in range(reduction_count)
        ]

    def compute_step_response(self, start_minute: float, lag: float) -> FloatArray:
        """Return the first-order response to a unit step at `start_minute`, with the time constant `lag`."""
        return 1 - np.exp(-np.maximum(self._minutes - start_minute, 0) / lag)

    def compute_pulse_response(self, start_minute: float, end_minute: float, *, rise: float, fall: float) -> FloatArray:
        """Return the response to a unit pulse, with the time constants `rise` and `fall`."""
        return self.compute_step_response(start_minute, rise) - self.compute_step_response(end_minute, fall)

    def sample_noise(self, standard_deviation: float, correlation_minutes: float = 8) -> FloatArray:
        """Return autocorrelated Gaussian noise with `standard_deviation` and a time scale of `correlation_minutes`."""
        kernel = np.exp(-np.arange(4 * correlation_minutes) / correlation_minutes)
        shocks = self._noise_rng.normal(size=len(self._minutes) + len(kernel) - 1)
        return standard_deviation * np.convolve(shocks, kernel / np.linalg.norm(kernel), "valid")

    def compute_agent_level(self, lag: float) -> FloatArray:
        """Return the anaesthetic level relative to this case's maintenance level, with the time constant `lag`."""
        timeline = self._timeline
        level = self.compute_step_response(timeline.induction_minute, lag)
        level -= self._taper_fraction * self.compute_step_response(timeline.taper_minute, lag)
        level -= (1 - self._taper_fraction) * self.compute_step_response(timeline.agent_off_minute, lag)
        for reduction in self._reductions:
            end_minute = min(reduction.start_minute + reduction.duration_minutes, timeline.taper_minute)
            level -= reduction.magnitude * self.compute_pulse_response(
                reduction.start_minute, end_minute, rise=lag, fall=lag
            )
        return np.maximum(level, 0) * self._drift


def _sample_signals(
    rng: Random, timeline: CaseTimeline, anaesthetist: Anaesthetist, age: int, minutes: FloatArray
) -> dict[str, FloatArray]:
    curves = _CurveGenerator(rng, timeline, minutes)
    depth = curves.compute_agent_level(lag=3)
    if not timeline.is_general:
        depth *= 0.45
    # FiO2 is reduced during maintenance.
    maintenance_level = curves.compute_pulse_response(
        timeline.induction_minute + 5, timeline.agent_off_minute + rng.gauss(-1, 3), rise=2, fall=1.5
    )
    signals = _sample_circulation_signals(rng, timeline, curves, depth)
    if timeline.is_general:
        intubation_level = curves.compute_pulse_response(
            timeline.induction_minute, timeline.emergence_minute, rise=1, fall=0.5
        )
        carbon_dioxide = (
            rng.gauss(36, 2.5)
            + curves.sample_noise(1.5)
            + 7 * curves.compute_step_response(timeline.agent_off_minute, lag=3)
        )
        signals["etco2"] = (intubation_level * carbon_dioxide).round()
        oxygen = 95 - rng.uniform(35, 60) * maintenance_level + curves.sample_noise(1.5)
        signals["fio2"] = oxygen.clip(21, 100).round()
        bis_probability = 0.9 if timeline.agent == "propofol" else anaesthetist.bis_probability
        if rng.random() < bis_probability:
            suppression = rng.gauss(52, 6) * depth.clip(0, 1.3) ** 0.6
            bis = 96 - suppression + curves.sample_noise(4) + curves.sample_noise(2, correlation_minutes=1)
            signals["bis"] = bis.clip(10, 98).round()
    if timeline.agent in MAC_PERCENTAGES:
        target_percentage = sample_lognormal(rng, MAC_PERCENTAGES[timeline.agent] * (1.2 - age / 200), 0.13)
        signals[f"expired_{timeline.agent}"] = (target_percentage * curves.compute_agent_level(lag=2.5)).round(2)
        if rng.random() < 0.12:
            signals["expired_nitrous_oxide"] = (rng.uniform(40, 60) * maintenance_level).clip(0).round()
    return signals


def _sample_circulation_signals(
    rng: Random, timeline: CaseTimeline, curves: _CurveGenerator, depth: FloatArray
) -> dict[str, FloatArray]:
    incision = timeline.events["procedure_start"]
    stress = curves.compute_pulse_response(incision, incision + 5, rise=2, fall=15)
    arousal = curves.compute_pulse_response(
        timeline.emergence_minute - 3, timeline.emergence_minute + 2, rise=2, fall=5
    )
    bleeding = np.zeros_like(depth)
    if timeline.bleeding_minute is not None:
        bleeding = curves.compute_pulse_response(
            timeline.bleeding_minute, timeline.bleeding_minute + 12, rise=3, fall=10
        )

    pulse = rng.gauss(78, 11) - 10 * depth + 7 * stress + 14 * arousal + 22 * bleeding
    pulse = pulse + curves.sample_noise(5) + curves.sample_noise(2, correlation_minutes=1)
    pressure = rng.gauss(92, 9) - 18 * depth + 9 * stress + 12 * arousal - 20 * bleeding
    pressure = pressure + curves.sample_noise(7) + curves.sample_noise(3, correlation_minutes=1)
    saturation = rng.gauss(98.3, 1) + curves.sample_noise(0.8)
    return {
        "heart_rate": pulse.clip(35, 180).round(),
        "mean_arterial_pressure": pressure.clip(35, 160).round(),
        "spo2": saturation.clip(85, 100).round(),
    }
