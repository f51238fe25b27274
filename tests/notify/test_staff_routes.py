"""Routing of staff alerts to the person concerned."""

import pytest

from orcast.notify.settings import Route
from orcast.schemas.rooms import Alert
from orcast.schemas.staff import compute_staff_key
from tests.site_builders import parse_local_datetime


@pytest.mark.parametrize(("staff", "is_match"), [(["DR TAN"], True), (["Dr Iyer"], False), ([], False)])
def test_relief_alert_goes_only_to_a_route_that_names_its_person(staff, is_match):
    alert = Alert(
        id="a",
        type="relief",
        state="raised",
        site="main",
        as_of=parse_local_datetime("14:40"),
        message="Text",
        staff_keys=[compute_staff_key("main", "Dr Tan")],
    )

    assert Route(to="phone", staff=staff).matches_alert(alert) == is_match
