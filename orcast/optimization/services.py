"""The services that each room accepts: from the settings, or else from history, or else from its list for the day."""

from collections.abc import Iterable, Mapping

from orcast.config.sites import Site, normalize_label
from orcast.models.rooms.site_parameters import RoomProfile
from orcast.optimization.room_queue import RoomQueue


class ServiceRules:
    """Decides whether a room accepts a service.

    Args:
        site: The site's settings.
        profiles: The learned profiles, by room name.
        rooms: The rooms as booked, so that a recommended move does not make a room accept a new service.
        timestamp: A time in the working day, in seconds since the epoch.
    """

    def __init__(
        self, site: Site, profiles: Mapping[str, RoomProfile], rooms: Iterable[RoomQueue], timestamp: float
    ) -> None:
        self._site = site
        self._profiles = profiles
        self._known_services = {normalize_label(name) for profile in profiles.values() for name in profile.services}
        day_start = site.to_timestamp(site.get_working_day(timestamp), site.day_starts)
        self._listed_services = {room.name: _list_services(room, day_start) for room in rooms}

    def find_violation(self, room: str, service: str | None, *, is_service_unknown: bool = False) -> str | None:
        """Return why `room` does not accept `service`, as a phrase that follows the room's label, or None if it does.

        A case with no service matches rooms that have had such cases. If `is_service_unknown`, as for an add-on whose
        service was not entered, only the settings apply.
        """
        if not self._site.advice.match_services:
            return None
        key = normalize_label(service)
        settings = self._site.rooms.get(room)
        profile = self._profiles.get(room)
        if settings and settings.services:
            services, phrase = settings.services, "takes only {}"
        elif is_service_unknown:
            return None
        # History says nothing about a service that no room had in training, such as one that has been renamed.
        elif profile and profile.services and key in self._known_services:
            services, phrase = profile.services, "usually takes only {}"
        else:
            services, phrase = self._listed_services[room], "has only {} on its list"
            services = services or (profile.services if profile else ())
        if not any(services) or key in map(normalize_label, services):
            return None
        return phrase.format(", ".join(name or "cases with no service" for name in services))


def _list_services(room: RoomQueue, day_start: float) -> tuple[str, ...]:
    started_cases = [case for case in room.other_cases if case.has_started and case.effective_start >= day_start]
    return tuple(sorted({case.service or "" for case in (*started_cases, *room.schedule.waiting)}))
