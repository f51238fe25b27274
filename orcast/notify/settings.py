"""The `[notify]` section of the settings: destinations, and the routes that select alerts for them."""

from collections.abc import Mapping
from datetime import datetime, time
from pathlib import Path
from typing import Annotated, Self, get_args

from pydantic import BeforeValidator, Field, HttpUrl, model_validator

from orcast.common.errors import OrcastError
from orcast.config.secrets import Secret
from orcast.config.settings_file import load_section
from orcast.config.sites import WEEKDAYS, Minutes, Settings, Site, TimeOfDay, WeekdayInput
from orcast.schemas.rooms import Alert, AlertType
from orcast.schemas.staff import compute_staff_key

MAX_DESTINATIONS = 200
MAX_ROUTES = 1_000
# The `site` of an alert about the whole deployment, which matches every route.
ALL_SITES = ""

# Every case raises `finishing_soon`, so it would outnumber the other alerts. `relief` is for those concerned.
_DEFAULT_ALERT_TYPES = tuple(name for name in get_args(AlertType) if name not in ("finishing_soon", "relief"))


def _wrap_string_in_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


Names = Annotated[tuple[str, ...], BeforeValidator(_wrap_string_in_list)]


class Route(Settings):
    """A rule that sends matching alerts to destinations. Each list can also be given as a single string.

    Attributes:
        to: The names of the destinations to notify when an alert is raised. At least one is required.
        sites: The sites to match. Empty matches all.
        rooms: The rooms to match, ignoring case. Empty matches all, and an alert with no room always matches. If
            each of its sites has room tables, every name needs one.
        types: The alert types to match. The default is every type except `finishing_soon` and, unless the route has
            `staff`, `relief`.
        staff: The roster ids of people. If set, only `relief` and `call_in` alerts about one of them match.
        weekdays: The weekdays on which the duty period starts. Empty matches all.
        hours: The start and end of the duty period in the site's time, such as `["19:00", "07:00"]`. It can cross
            midnight. The default is the whole day.
        escalate_to: The names of the destinations to notify if nobody has marked the alert as seen.
        escalate_after_minutes: The delay before escalation, in minutes.
        all_clear: Whether to send another message, to those who were notified, when the alert clears.
    """

    to: Names = Field(min_length=1)
    sites: Names = ()
    rooms: Names = ()
    types: Annotated[tuple[AlertType, ...], BeforeValidator(_wrap_string_in_list)] = Field(
        _DEFAULT_ALERT_TYPES, min_length=1
    )
    staff: Names = ()
    weekdays: Annotated[tuple[WeekdayInput, ...], BeforeValidator(_wrap_string_in_list)] = ()
    hours: tuple[TimeOfDay, TimeOfDay] | None = None
    escalate_to: Names = ()
    escalate_after_minutes: Minutes = 10
    all_clear: bool = False

    def matches_alert(self, alert: Alert) -> bool:
        """Return whether the type, site and room of `alert` match this route."""
        if alert.site == ALL_SITES:
            return True
        if self.staff and not any(compute_staff_key(alert.site, name) in alert.staff_keys for name in self.staff):
            return False
        is_any_type = bool(self.staff) and "types" not in self.model_fields_set
        if not (is_any_type or alert.type in self.types) or (self.sites and alert.site not in self.sites):
            return False
        route_rooms = {room.casefold() for room in self.rooms}
        alert_rooms = {room.casefold() for room in (alert.room, alert.to_room) if room}
        # An alert with no room, such as `stale_feed`, matches every room.
        return not route_rooms or not alert_rooms or bool(route_rooms & alert_rooms)

    def is_on_duty(self, local_time: datetime) -> bool:
        """Return whether `local_time` is within this route's `hours` and `weekdays`."""
        start, end = self.hours or (time(0), time(0))
        crosses_midnight = end <= start
        weekday = local_time.weekday()
        if crosses_midnight and local_time.time() < end:
            # A time after midnight belongs to the duty period that started on the previous day.
            weekday -= 1
        elif local_time.time() < start or (not crosses_midnight and local_time.time() >= end):
            return False
        return not self.weekdays or WEEKDAYS[weekday] in self.weekdays


class NotifySettings(Settings):
    """The `[notify]` section.

    Attributes:
        destinations: The source of each destination's Apprise URL by name, as `{ env = "NAME" }` or `{ file = "PATH"
            }`. At most 200.
        routes: The routing rules. At most 1,000.
        board_url: A link to add to each message about an open alert.
    """

    destinations: dict[str, Secret] = Field(default_factory=dict, max_length=MAX_DESTINATIONS)
    routes: list[Route] = Field(default_factory=list, max_length=MAX_ROUTES)
    board_url: HttpUrl | None = None

    @model_validator(mode="after")
    def _validate_route_destinations(self) -> Self:
        for route_number, route in enumerate(self.routes, 1):
            for name in (*route.to, *route.escalate_to):
                if name not in self.destinations:
                    raise ValueError(f"route {route_number} names {name!r}, which is not under [notify.destinations]")
        return self


def load_notify_settings(path: Path, sites: Mapping[str, Site]) -> NotifySettings:
    """Read the `[notify]` section of the settings file at `path`.

    Raises:
        OrcastError: If the section is invalid, has no routes, or names a site or room that is not in `sites`.
    """
    settings = load_section(path, "notify", NotifySettings)
    if not settings.routes:
        raise OrcastError(f"{path} has no [[notify.routes]]; expected at least one route")
    for route_number, route in enumerate(settings.routes, 1):
        for site in route.sites:
            if site not in sites:
                raise OrcastError(
                    f"{path}, in [notify]: route {route_number} names the site {site!r}; expected one of {list(sites)}"
                )
        _validate_route_rooms(route, sites, f"{path}, in [notify]: route {route_number}")
    return settings


def _validate_route_rooms(route: Route, sites: Mapping[str, Site], location: str) -> None:
    """Reject a room that has no table. A site with no room tables can have any room, so the notifier warns instead."""
    rooms_by_site = [sites[name].rooms for name in route.sites or sites]
    known_rooms = {room.casefold(): room for rooms in rooms_by_site for room in rooms}
    for room in route.rooms:
        if all(rooms_by_site) and room.casefold() not in known_rooms:
            raise OrcastError(
                f"{location} names the room {room!r}, which has no [sites.NAME.rooms] table; "
                f"expected one of {list(known_rooms.values())}"
            )
