"""The alert rows, move cards and plan sheet that the pages display, without a browser."""

import pytest

from orcast.board.move_cards import iter_move_cards
from orcast.board.page_sections import _build_panel_sections, list_timeline_hours
from orcast.board.planning.rendering import render_plan_fragment
from orcast.board.state import SiteState
from orcast.schemas.forecasts import EntryEffect
from tests.board.browser_helpers import BoardScenario, make_waiting_update
from tests.board.servers import add_engine_outputs
from tests.optimization.builders import make_plan, make_room_bookings
from tests.site_builders import SITE, make_action, make_running_updates, make_update, parse_local_time


def build_state(messages):
    state = SiteState("main", SITE)
    for message in messages:
        state.apply_message(message)
    return state


def build_sections(messages):
    state = build_state(messages)
    return _build_panel_sections(state, list_timeline_hours(state))


def build_overtime_sections(until):
    """Return the sections at `until`, for a room that runs until 18:30."""
    updates = make_running_updates("a", parse_local_time("14:50"), parse_local_time(until), parse_local_time("18:30"))
    return build_sections(add_engine_outputs(updates, until))


def test_room_without_alert_has_relief_row():
    [row] = build_sections(BoardScenario({"OR 1": "16:00"}).build_messages("12:30")).alert_rows

    assert (row.headline, row.unacknowledged_ids) == ("OR 1 will need relief at 15:00", [])


def test_acknowledged_likely_room_precedes_unlikely_room():
    messages = BoardScenario({"OR 1": "15:00", "OR 2": "16:00"}).build_messages("13:30")
    [alert] = build_state(messages).list_open_alerts()

    rows = build_sections([*messages, make_action("acknowledge", "13:30", alert_id=alert.id)]).alert_rows

    assert [(row.room, row.is_likely) for row in rows] == [("OR 2", True), ("OR 1", False)]


def test_overtime_counts_from_first_unrelieved_shift_end():
    sections = build_overtime_sections("17:04")

    [row] = sections.alert_rows
    [relief] = sections.relief
    assert row.headline == "OR 4 has needed relief since 15:00"
    assert relief.shift_end.timestamp() == parse_local_time("15:00")
    assert row.overtime_minutes == relief.rooms[0].overtime_minutes == pytest.approx(210, abs=5)


def test_row_displays_every_alert_that_it_acknowledges():
    [row] = build_overtime_sections("15:10").alert_rows

    assert len(row.unacknowledged_ids) == 2
    assert row.other_messages == ["It should also run past 17:00."]


def test_accepted_move_that_never_happens_is_reported():
    scenario = BoardScenario({"OR 1": "15:00", "OR 2": "13:40"})
    messages = scenario.build_messages("13:30", make_waiting_update("next", "OR 1", "14:00"))
    [card] = iter_move_cards(build_state(messages))
    accept = make_action("accept", "13:30:30", alert_id=card.id, case_id="next")
    now = parse_local_time("13:31")
    started = make_update("next", "running", now, "OR 1", started_at=now, quantiles=[60.0] * 19)
    scenario._engine.accept_message(accept)

    [card] = iter_move_cards(build_state([*messages, accept, *scenario.build_messages("13:31", started)]))

    assert card.status == "failed"
    assert "its booking never changed" in card.message


def test_history_without_names_omits_drugs():
    now = parse_local_time("13:00")
    update = make_update(
        "a", "running", now, started_at=now, quantiles=[60.0] * 19, entries=["propofol"], ignored=["x"]
    )

    update = update.model_copy(update={"entry_effects": [EntryEffect(name="propofol", minutes=4)]})
    history = build_state([update]).cases["a"].build_history(include_names=False)

    assert (history.steps[0].entries, history.steps[0].entry_effects, history.ignored) == ([], [], [])


def test_sheet_names_surgeon_and_side_of_moved_case():
    procedure = "Revision of total knee replacement with cemented stemmed components, left"
    bookings = make_room_bookings("A", 200, 200, 120, procedure=procedure, surgeon="Dr Okafor")

    sheet = render_plan_fragment(make_plan([*bookings, *make_room_bookings("B", 200)]))

    moves = sheet[sheet.index('<ol class="moves">') : sheet.index("</ol>")]
    assert "(Left: Revision of" in moves
    assert "surgeon Dr Okafor" in moves
