"""User-facing text for rooms, times and alerts. No text contains a procedure or a patient's details."""

import re
from dataclasses import dataclass
from typing import NamedTuple, Self

from orcast.common.time import MINUTE
from orcast.config.sites import Site
from orcast.schemas.rooms import ActionName, Alert, CaseIssue, RoomAction, StaleCause

_WORD_PATTERN = re.compile(r"[^\W\d_]{2}")
# Within this many days, a weekday name identifies one date.
_MAX_WEEKDAY_LABEL_DAYS = 6
_ACTION_TEMPLATES: dict[ActionName, str] = {
    "acknowledge": "alert seen",
    "unacknowledge": "alert marked not seen",
    "decline": "move declined",
    "undecline": "declined move restored",
    "accept": "move accepted",
    "unaccept": "move no longer accepted",
    "relieved": "relieved at {time}",
    "unrelieved": "relief at {time} undone",
    "closed": "closed",
    "reopened": "reopened",
    "estimate": "expects its case to end at {time}",
    "withdraw_estimate": "estimate withdrawn",
}

_ISSUE_NAMES: dict[StaleCause, str] = {
    "dead_feed": "missing vitals",
    "no_stop": "a missing stop",
    "stop_before_start": "a stop before its start",
    "no_start": "a missing start",
    "start_long_ago": "a start dated too early",
    "start_in_future": "a start dated in the future",
    "clock_ahead": "records dated in the future",
    "overlap": "two cases at once",
}


def format_room_label(room: str) -> str:
    """Return `room`, prefixed with "Room" if it has no word: `1` or `4B` alone would read as a count."""
    return room if _WORD_PATTERN.search(room) else f"Room {room}"


def build_natural_sort_key(name: str) -> list[str | int]:
    """Return a sort key under which `OR 2` precedes `OR 10`."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def format_subject_label(room: str | None, case_id: str | None) -> str:
    """Return the label of an alert's subject: `room`, or `case_id` if the case has no room."""
    return format_room_label(room) if room else f"Case {case_id}"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, pluralized with "s" unless `count` is 1."""
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


class AlertText(NamedTuple):
    """An alert's instruction and its reason. Neither has a final full stop, so `headline` can be used as a heading."""

    headline: str
    reason: str = ""

    @property
    def message(self) -> str:
        return " ".join(f"{sentence}." for sentence in self if sentence)

    @classmethod
    def from_message(cls, message: str, subject_label: str) -> Self:
        """Split `message` into its two parts. A full stop inside `subject_label` does not end the headline."""
        label_end = message.find(subject_label) + len(subject_label) if subject_label in message else 0
        headline_suffix, _, reason = message[label_end:].removesuffix(".").partition(". ")
        return cls(message[:label_end] + headline_suffix, reason)


@dataclass(frozen=True, slots=True)
class TextFormatter:
    """Builds alert text in a site's local time.

    In every method, `subject_label` comes from `format_subject_label` and times are seconds since the epoch.

    Attributes:
        site: Supplies the time zone.
        now: The current time, which determines whether a formatted time includes its day.
    """

    site: Site
    now: float

    def format_time(self, timestamp: float) -> str:
        """Format `timestamp` as local time, with its weekday or date unless it is today."""
        local_time = self.site.to_local_datetime(timestamp)
        days_away = abs(local_time.toordinal() - self.site.to_local_datetime(self.now).toordinal())
        if days_away == 0:
            return f"{local_time:%H:%M}"
        if days_away <= _MAX_WEEKDAY_LABEL_DAYS:
            return f"{local_time:%a %H:%M}"
        return f"{local_time.day} {local_time:%b %H:%M}"

    def format_action(self, action: RoomAction) -> str:
        """Describe a coordinator's `action`, as a phrase that follows the room's label."""
        timestamp = (action.shift_end or action.as_of).timestamp() + (action.minutes or 0) * MINUTE
        return _ACTION_TEMPLATES[action.action].format(time=self.format_time(timestamp))

    def format_relief_needed(self, subject_label: str, shift_end: float, expected_end: float) -> AlertText:
        reason = f"It should finish at about {self.format_time(expected_end)}"
        if shift_end <= self.now:
            return AlertText(f"{subject_label} has needed relief since {self.format_time(shift_end)}", reason)
        if expected_end <= shift_end:
            return AlertText(f"{subject_label} may not need relief at {self.format_time(shift_end)}", reason)
        return AlertText(f"{subject_label} will need relief at {self.format_time(shift_end)}", reason)

    def format_relief_not_needed(self, subject_label: str, shift_end: float, expected_end: float) -> AlertText:
        reason = f"It should now finish at about {self.format_time(expected_end)}"
        return AlertText(self._format_relief_cancelled(subject_label, shift_end), reason)

    def format_relieved(self, subject_label: str, shift_end: float) -> AlertText:
        return AlertText(f"{subject_label} has its relief for {self.format_time(shift_end)}")

    def format_no_more_cases(self, subject_label: str, shift_end: float) -> AlertText:
        return AlertText(self._format_relief_cancelled(subject_label, shift_end), "It has no more cases")

    def _format_relief_cancelled(self, subject_label: str, shift_end: float) -> str:
        return f"{subject_label} no longer needs relief at {self.format_time(shift_end)}"

    def format_finishing_soon(self, subject_label: str, expected_end: float) -> AlertText:
        return AlertText(f"{subject_label} should finish its case at about {self.format_time(expected_end)}")

    def format_finish_delayed(self, subject_label: str, expected_end: float) -> AlertText:
        return AlertText(f"{subject_label} will take longer after all, until about {self.format_time(expected_end)}")

    def format_finishing_expired(self, subject_label: str) -> AlertText:
        return AlertText(f"{subject_label} is taking longer to finish than its record suggested")

    def format_case_issue(self, subject_label: str, cause: CaseIssue, since: float) -> AlertText:
        """Describe the data issue `cause`.

        `since` is the time of the last vitals for `dead_feed`, of the latest future-dated record for `clock_ahead`, and
        of the case's start otherwise.
        """
        time_text = self.format_time(since)
        text_by_cause: dict[CaseIssue, AlertText] = {
            "dead_feed": AlertText(
                f"Check the monitor in {subject_label}",
                f"It has sent no vitals since {time_text}, so its forecast may be wrong",
            ),
            "no_stop": AlertText(
                f"Ask {subject_label} to chart its stop",
                f"The case begun at {time_text} seems to be over, but has no stop",
            ),
            "stop_before_start": AlertText(
                f"Ask {subject_label} to correct its chart",
                f"The case begun at {time_text} has a stop charted before its start",
            ),
            "no_start": AlertText(
                f"Ask {subject_label} to chart its start",
                f"A case is under way with none, and is taken to have begun at {time_text}",
            ),
            "start_long_ago": AlertText(
                f"Ask {subject_label} to correct its start",
                f"It is dated over 12 hours before it was charted, so the case is taken to have begun at {time_text}",
            ),
            "start_in_future": AlertText(
                f"Check the start in {subject_label}, and the sender's clock",
                f"It is dated later than it was charted, so the case is taken to have begun at {time_text}",
            ),
            "clock_ahead": AlertText(
                f"Check the clock of the system that sends records for {subject_label}",
                f"It has dated one {time_text}, in the future, and no record counts before its time",
            ),
            "overlap": AlertText(
                f"Check which case is in {subject_label}",
                f"Another case is charted there while the case begun at {time_text} is still sending vitals",
            ),
        }
        return text_by_cause[cause]

    def format_feed_stopped(self, cause: StaleCause, since: float) -> AlertText:
        record_kind = cause.removeprefix("no_")
        return AlertText(
            f"No {record_kind} since {self.format_time(since)}",
            "Phone the rooms: forecasts may be wrong, and no new overrun is raised",
        )

    def format_feed_resumed(self, cause: StaleCause, since: float) -> AlertText:
        record_kind = cause.removeprefix("no_").capitalize()
        return AlertText(f"{record_kind} are arriving again", f"There had been none since {self.format_time(since)}")

    def format_alert_closed(self, alert: Alert, explanation: str) -> AlertText:
        """Name the cleared `alert`, and give `explanation` as the reason."""
        return AlertText(f"The alert about {self._format_alert_name(alert)} is closed", explanation)

    def _format_alert_name(self, alert: Alert) -> str:
        subject_label = format_subject_label(alert.room, alert.case_id)
        if alert.shift_end:
            return f"relief for {subject_label} at {self.format_time(alert.shift_end.timestamp())}"
        if alert.cause in _ISSUE_NAMES:
            return f"{_ISSUE_NAMES[alert.cause]} in {subject_label}"
        if alert.cause:
            return f"missing {alert.cause.removeprefix('no_')}"
        return f"{subject_label} finishing soon"

    def format_rooms_needed(self, subject_label: str, case_count: int) -> AlertText:
        verb = "needs" if case_count == 1 else "need"
        return AlertText(f"{format_count(case_count, 'case')} {verb} another room", f"{subject_label} is closed")
