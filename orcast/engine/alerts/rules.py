"""The rules that raise and clear `shift_overrun`, `finishing_soon` and `stale_case` alerts."""

from bisect import bisect_right
from functools import lru_cache
from typing import NamedTuple

from orcast.common.time import MINUTE, to_utc_datetime
from orcast.config.sites import AlertThresholds, Site
from orcast.engine.alerts.manager import AlertDetails, AlertManager, build_case_subject, build_room_subject
from orcast.engine.rooms.case_status import CaseStatus
from orcast.engine.rooms.end_distribution import RoomEndForecast
from orcast.engine.rooms.schedule import RoomSchedule, is_shift_end_relieved
from orcast.presentation.text import TextFormatter, format_room_label, format_subject_label
from orcast.schemas.forecasts import QUANTILE_LEVELS
from orcast.schemas.rooms import Alert, CaseIssue, ClearReason

# The issues that a stale feed would cause in every case.
_STALE_FEED_ISSUES = ("dead_feed", "no_stop")
_FINISHING_TOPIC = "finishing"
# Alert text says "will" or "should", so the probability must exceed this whatever the settings are.
_MIN_RAISE_PROBABILITY = 0.5
# How long an alert can stay open with a probability below 0.5.
_OVERRUN_LOW_PROBABILITY_TIMEOUT_SECONDS = 20 * MINUTE
_FINISHING_LOW_PROBABILITY_TIMEOUT_SECONDS = 10 * MINUTE
# `finishing_soon` expires after this multiple of its `lead_minutes`.
_FINISHING_MAX_LEAD_MULTIPLE = 2.5
_QUANTILE_STEP = QUANTILE_LEVELS[1] - QUANTILE_LEVELS[0]


class _AlertForecast(NamedTuple):
    """The probability of an alert's event, and the median end time of its room or case."""

    probability: float
    median_end_time: float

    @property
    def details(self) -> AlertDetails:
        return AlertDetails(probability=self.probability, expected_end=to_utc_datetime(round(self.median_end_time)))


class AlertEvaluator:
    """Evaluates one site's rooms and cases, and raises and clears their alerts through `alert_manager`.

    Each `evaluate_*` method handles one subject at one timestamp.

    Attributes:
        is_feed_stale: While true, alerts that depend on a forecast or on missing records are not raised, and
            no forecast clears an overrun.
    """

    def __init__(self, site: Site, alert_manager: AlertManager, tick_seconds: float) -> None:
        self.is_feed_stale = False
        self._site = site
        self._alert_manager = alert_manager
        self._tick_seconds = tick_seconds
        # Within a tick, all rooms with no settings of their own share one cache entry.
        self._get_upcoming_shift_ends = lru_cache(maxsize=1 + len(site.rooms))(self._list_upcoming_shift_ends)

    def get_monitored_shift_ends(self, subject: str, room: str | None, timestamp: float) -> list[float]:
        """Return the shift ends within `lead_minutes`, and any later one with an open alert from earlier settings."""
        shift_ends = self._get_upcoming_shift_ends(room if room in self._site.rooms else None, timestamp)
        for _, alert in self._alert_manager.get_open_alerts(subject):
            if alert.shift_end and (end := alert.shift_end.timestamp()) > timestamp and end not in shift_ends:
                shift_ends = sorted([*shift_ends, end])
        return shift_ends

    def has_upcoming_shift_end(self, timestamp: float) -> bool:
        """Return whether any room has a shift end within `lead_minutes`."""
        return any(self._get_upcoming_shift_ends(room, timestamp) for room in (None, *self._site.rooms))

    def _list_upcoming_shift_ends(self, room: str | None, timestamp: float) -> list[float]:
        settings = self._site.alerts.shift_overrun
        until = timestamp + settings.lead_minutes * MINUTE
        return self._site.get_shift_ends_between(room, timestamp, until) if settings.enabled else []

    def is_alert_determined(self, schedule: RoomSchedule, shift_end: float) -> bool:
        """Return whether the room's alert for `shift_end` is unchanged under any forecast, so none is needed."""
        if shift_end in schedule.relieved_shift_ends:
            return True
        alert = self._alert_manager.find_alert(build_room_subject(schedule.room), _build_shift_topic(shift_end))
        if alert is None:
            return self.is_feed_stale or schedule.start_time >= shift_end
        if schedule.running is None or alert.id in self._alert_manager.state.low_probability_seconds:
            return False
        # A room cannot finish before its running case does, which gives a lower bound.
        min_probability = 1 - compute_end_probability(schedule.running, shift_end) - _QUANTILE_STEP
        return min_probability > max(self._site.alerts.shift_overrun.clear_at, _MIN_RAISE_PROBABILITY)

    def has_relieved_alert(self, schedule: RoomSchedule, timestamp: float) -> bool:
        """Return whether relief is about to clear an alert of the room. The cleared alert needs a current forecast."""
        return bool(schedule.relieved_shift_ends) and any(
            alert.shift_end
            and is_shift_end_relieved(alert.shift_end.timestamp(), schedule.relieved_shift_ends, timestamp)
            for _, alert in self._alert_manager.get_open_alerts(build_room_subject(schedule.room))
        )

    def evaluate_room(
        self,
        schedule: RoomSchedule,
        end_forecast: RoomEndForecast | None,
        monitored_shift_ends: list[float],
        timestamp: float,
    ) -> None:
        """Clear the alerts of a finished or relieved room, then evaluate `monitored_shift_ends` on the forecast."""
        room = schedule.room
        subject = build_room_subject(room)
        for topic, alert in self._alert_manager.get_open_alerts(subject):
            shift_end = (alert.shift_end or alert.as_of).timestamp()
            if not schedule.has_work:
                alert_text = self._create_formatter(timestamp).format_no_more_cases(format_room_label(room), shift_end)
                reason: ClearReason = "room_closed" if schedule.is_closed else "no_more_cases"
                self._alert_manager.clear_alert(subject, topic, timestamp, alert_text, reason)
            elif end_forecast and is_shift_end_relieved(shift_end, schedule.relieved_shift_ends, timestamp):
                alert_text = self._create_formatter(timestamp).format_relieved(format_room_label(room), shift_end)
                probability = end_forecast.compute_overrun_probability(shift_end) if shift_end > timestamp else 1.0
                details = _AlertForecast(probability, end_forecast.median_end_time).details
                self._alert_manager.clear_alert(subject, topic, timestamp, alert_text, "relieved", **details)
        if end_forecast is None:
            return
        first_case = _get_first_case(schedule)
        for shift_end in monitored_shift_ends:
            if shift_end in schedule.relieved_shift_ends:
                continue
            forecast = _AlertForecast(end_forecast.compute_overrun_probability(shift_end), end_forecast.median_end_time)
            if open_alert := self._alert_manager.find_alert(subject, _build_shift_topic(shift_end)):
                self._evaluate_open_overrun(
                    subject, format_room_label(room), open_alert, shift_end, forecast, timestamp
                )
            # A room that starts after a shift end does not overrun it.
            elif (
                first_case
                and schedule.start_time < shift_end
                and self._should_raise_overrun(
                    end_forecast.compute_overrun_probability(shift_end + self._min_overrun_seconds)
                )
            ):
                self._raise_overrun(subject, first_case, shift_end, forecast, timestamp)

    def evaluate_past_shift_ends(
        self, schedule: RoomSchedule, end_forecast: RoomEndForecast, until: float, timestamp: float
    ) -> None:
        """Raise the missing alerts of a room in overtime, for past shift ends up to `until`.

        An alert is missing if relief was revoked, or if the engine skipped over the shift end.
        """
        subject = build_room_subject(schedule.room)
        first_case = _get_first_case(schedule)
        if first_case is None:
            return
        cases = [first_case, *schedule.waiting]
        first_work_time = min(min(case.booked_at, case.effective_start) for case in cases)
        for shift_end in self._site.get_shift_ends_between(
            schedule.room, max(schedule.start_time, first_work_time), until
        ):
            if is_shift_end_relieved(
                shift_end, schedule.relieved_shift_ends, timestamp
            ) or self._alert_manager.find_alert(subject, _build_shift_topic(shift_end)):
                continue
            if (
                self._site.alerts.shift_overrun.enabled
                and end_forecast.median_end_time >= shift_end + self._min_overrun_seconds
            ):
                self._raise_overrun(
                    subject, first_case, shift_end, _AlertForecast(1.0, end_forecast.median_end_time), timestamp
                )

    def evaluate_case(
        self, case: CaseStatus, issue: CaseIssue | None, timestamp: float, *, has_ended: bool, is_tick: bool
    ) -> None:
        """Update the alerts of `case`, whose data issue is `issue`. Unless `is_tick`, only issues are raised."""
        subject = build_case_subject(case.case_id)
        for topic, alert in self._alert_manager.get_open_alerts(subject):
            if alert.type == "stale_case" and alert.cause == issue:
                continue
            if alert.type == "stale_case" and issue:
                self._close_alert(subject, topic, timestamp, "replaced", "Its record now has a different fault")
            elif alert.type == "stale_case" and not has_ended:
                self._close_alert(subject, topic, timestamp, "corrected", "Its record no longer has this fault")
            elif alert.cause == "stop_before_start" and case.has_stop_before_start:
                self._close_alert(subject, topic, timestamp, "expired", "The chart has not been corrected")
            elif alert.cause in ("no_stop", "stop_before_start") and case.state == "finished":
                self._close_alert(subject, topic, timestamp, "corrected", "Its stop is now charted")
            elif has_ended:
                self._close_alert(subject, topic, timestamp, "case_ended", "The case is no longer running")
            elif alert.type == "shift_overrun" and case.room:
                explanation = f"The case now counts in the list of {format_room_label(case.room)}"
                self._close_alert(subject, topic, timestamp, "case_moved", explanation)
        if issue and not (self.is_feed_stale and issue in _STALE_FEED_ISSUES):
            since = case.last_vitals_at if issue == "dead_feed" and case.last_vitals_at else case.effective_start
            self._raise_issue(subject, case, issue, since, timestamp)
        if has_ended:
            self._alert_manager.state.expired_finishing_case_ids.discard(case.case_id)
        elif is_tick:
            self._evaluate_finishing(subject, case, timestamp)
            if case.room is None:
                self._evaluate_case_overruns(subject, case, timestamp)

    def evaluate_future_record_notice(self, notice: CaseStatus, timestamp: float, *, has_ended: bool) -> None:
        """Raise or clear `clock_ahead` for a case with future-dated records. The case need not be in any schedule."""
        subject = f"clock of {build_case_subject(notice.case_id)}"
        if not has_ended:
            self._raise_issue(subject, notice, "clock_ahead", notice.future_record_time or timestamp, timestamp)
        elif self._alert_manager.find_alert(subject, "clock_ahead"):
            self._close_alert(subject, "clock_ahead", timestamp, "expired", "Their time has passed")

    def clear_case_alerts(self, case_id: str, timestamp: float) -> None:
        """Clear every open alert of the expired case `case_id`."""
        subject = build_case_subject(case_id)
        self._alert_manager.state.expired_finishing_case_ids.discard(case_id)
        for topic, _ in self._alert_manager.get_open_alerts(subject):
            self._close_alert(subject, topic, timestamp, "expired", f"Nothing more has been heard of case {case_id}")

    def _close_alert(self, subject: str, topic: str, timestamp: float, reason: ClearReason, explanation: str) -> None:
        """Clear an open alert with a message that names it, followed by `explanation`."""
        if alert := self._alert_manager.find_alert(subject, topic):
            alert_text = self._create_formatter(timestamp).format_alert_closed(alert, explanation)
            self._alert_manager.clear_alert(subject, topic, timestamp, alert_text, reason)

    def _raise_issue(
        self, subject: str, case: CaseStatus, issue: CaseIssue, issue_time: float, timestamp: float
    ) -> None:
        if not self._site.alerts.stale_case.enabled or self._alert_manager.find_alert(subject, issue):
            return
        alert_text = self._create_formatter(timestamp).format_case_issue(_format_case_label(case), issue, issue_time)
        details = AlertDetails(room=case.room, case_id=case.case_id, cause=issue)
        self._alert_manager.raise_alert(subject, issue, "stale_case", timestamp, alert_text, **details)

    def _evaluate_case_overruns(self, subject: str, case: CaseStatus, timestamp: float) -> None:
        """Evaluate overruns from the case's own forecast, for a case that has no room."""
        probabilities = dict(case.overruns)
        for shift_end in self.get_monitored_shift_ends(subject, None, timestamp):
            if shift_end not in probabilities:
                continue
            forecast = _AlertForecast(probabilities[shift_end], case.median_end_time)
            if alert := self._alert_manager.find_alert(subject, _build_shift_topic(shift_end)):
                self._evaluate_open_overrun(subject, _format_case_label(case), alert, shift_end, forecast, timestamp)
                continue
            probability = (
                1 - compute_end_probability(case, shift_end + self._min_overrun_seconds)
                if self._min_overrun_seconds
                else forecast.probability
            )
            if self._should_raise_overrun(min(probability, forecast.probability)):
                self._raise_overrun(subject, case, shift_end, forecast, timestamp)

    @property
    def _min_overrun_seconds(self) -> float:
        return self._site.alerts.shift_overrun.least_minutes * MINUTE

    def _should_raise_overrun(self, overrun_probability: float) -> bool:
        return not self.is_feed_stale and _exceeds_raise_threshold(overrun_probability, self._site.alerts.shift_overrun)

    def _raise_overrun(
        self, subject: str, case: CaseStatus, shift_end: float, forecast: _AlertForecast, timestamp: float
    ) -> None:
        alert_text = self._create_formatter(timestamp).format_relief_needed(
            _format_case_label(case), shift_end, forecast.median_end_time
        )
        details = forecast.details | AlertDetails(
            room=case.room, case_id=case.case_id, shift_end=to_utc_datetime(shift_end)
        )
        self._alert_manager.raise_alert(
            subject, _build_shift_topic(shift_end), "shift_overrun", timestamp, alert_text, **details
        )

    def _evaluate_open_overrun(
        self,
        subject: str,
        subject_label: str,
        alert: Alert,
        shift_end: float,
        forecast: _AlertForecast,
        timestamp: float,
    ) -> None:
        # A forecast from a stale feed is no evidence that the room will finish in time.
        if not self.is_feed_stale and self._should_clear(
            alert, forecast.probability, self._site.alerts.shift_overrun, _OVERRUN_LOW_PROBABILITY_TIMEOUT_SECONDS
        ):
            alert_text = self._create_formatter(timestamp).format_relief_not_needed(
                subject_label, shift_end, forecast.median_end_time
            )
            self._alert_manager.clear_alert(
                subject, _build_shift_topic(shift_end), timestamp, alert_text, "unlikely", **forecast.details
            )

    def _evaluate_finishing(self, subject: str, case: CaseStatus, timestamp: float) -> None:
        settings = self._site.alerts.finishing_soon
        lead_seconds = settings.lead_minutes * MINUTE
        probability = compute_end_probability(case, timestamp + lead_seconds)
        expired_case_ids = self._alert_manager.state.expired_finishing_case_ids
        alert = self._alert_manager.find_alert(subject, _FINISHING_TOPIC)
        if alert is None and probability < _MIN_RAISE_PROBABILITY:
            expired_case_ids.discard(case.case_id)
            return
        forecast = _AlertForecast(probability, case.median_end_time)
        if alert:
            if timestamp - alert.as_of.timestamp() >= _FINISHING_MAX_LEAD_MULTIPLE * lead_seconds:
                expired_case_ids.add(case.case_id)
                alert_text = self._create_formatter(timestamp).format_finishing_expired(_format_case_label(case))
                self._alert_manager.clear_alert(
                    subject, _FINISHING_TOPIC, timestamp, alert_text, "expired", **forecast.details
                )
            elif self._should_clear(alert, forecast.probability, settings, _FINISHING_LOW_PROBABILITY_TIMEOUT_SECONDS):
                alert_text = self._create_formatter(timestamp).format_finish_delayed(
                    _format_case_label(case), case.median_end_time
                )
                self._alert_manager.clear_alert(
                    subject, _FINISHING_TOPIC, timestamp, alert_text, "unlikely", **forecast.details
                )
        elif (
            settings.enabled
            and _exceeds_raise_threshold(forecast.probability, settings)
            and case.case_id not in expired_case_ids
            and not self.is_feed_stale
        ):
            alert_text = self._create_formatter(timestamp).format_finishing_soon(
                _format_case_label(case), case.median_end_time
            )
            details = forecast.details | AlertDetails(room=case.room, case_id=case.case_id)
            self._alert_manager.raise_alert(
                subject, _FINISHING_TOPIC, "finishing_soon", timestamp, alert_text, **details
            )

    def _should_clear(
        self, alert: Alert, probability: float, settings: AlertThresholds, timeout_seconds: float
    ) -> bool:
        """Return whether `probability` is below `clear_at`, or has been below 0.5 for a total of `timeout_seconds`.

        Call it once per tick: it also updates that total.
        """
        low_probability_seconds = self._alert_manager.state.low_probability_seconds
        if probability >= settings.raise_at:
            low_probability_seconds.pop(alert.id, None)
        if probability >= _MIN_RAISE_PROBABILITY:
            return probability < settings.clear_at
        low_probability_seconds[alert.id] = low_probability_seconds.get(alert.id, 0.0) + self._tick_seconds
        return probability < settings.clear_at or low_probability_seconds[alert.id] >= timeout_seconds

    def _create_formatter(self, timestamp: float) -> TextFormatter:
        return TextFormatter(self._site, timestamp)


def _build_shift_topic(shift_end: float) -> str:
    return f"{shift_end:.0f}"


def _exceeds_raise_threshold(probability: float, settings: AlertThresholds) -> bool:
    return probability >= settings.raise_at and probability > _MIN_RAISE_PROBABILITY


def compute_end_probability(case: CaseStatus, deadline: float) -> float:
    """Return the probability that the running `case` ends by `deadline`, rounded down to a quantile level."""
    quantile_count = bisect_right(case.quantiles, (deadline - case.as_of) / MINUTE)
    return QUANTILE_LEVELS[quantile_count - 1] if quantile_count else 0.0


def _get_first_case(schedule: RoomSchedule) -> CaseStatus | None:
    """Return the running or next case. A room that only expects an add-on has none, and raises no alert."""
    return schedule.running or next(iter(schedule.waiting), None)


def _format_case_label(case: CaseStatus) -> str:
    return format_subject_label(case.room, case.case_id)
