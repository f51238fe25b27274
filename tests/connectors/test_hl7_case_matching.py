"""Matching of locations to rooms, and of entries to cases."""

import random
from contextlib import closing
from dataclasses import dataclass

import pytest

from orcast.charts.chart import END_OF_TIME, build_charts
from orcast.connectors.hl7.state import Hl7StateStore
from tests.connectors.hl7_intake import make_intake, parse_ack_codes, process_messages
from tests.connectors.hl7_messages import (
    make_booking_message,
    make_milestone_message,
    make_obx,
    make_oru,
    make_oru_milestone,
    make_pid,
    make_ras,
    make_siu,
)

FIRST_PATIENT = make_pid("101")
SECOND_PATIENT = make_pid("202")
NO_PATIENT = "PID|1"


def make_heart_rate_message(value, time="0830", **oru_options):
    return make_oru(time, make_obx(value=value), **oru_options)


def make_started_case(case, room, patient):
    return make_booking_message(case, room, patient=patient) + make_milestone_message("In Room", "0800", case=case)


def test_next_patients_entries_do_not_match_previous_case(import_hl7):
    result = import_hl7(
        make_started_case("c1", "OR^OR 4", FIRST_PATIENT),
        make_booking_message("c2", patient=SECOND_PATIENT),
        make_oru_milestone("Anesthesia Start", "0805", patient=FIRST_PATIENT),
        make_heart_rate_message(104, "0955", patient=SECOND_PATIENT),
        make_oru_milestone("Anesthesia Start", "1000", patient=SECOND_PATIENT),
        make_ras("1001", patient=SECOND_PATIENT),
        make_heart_rate_message(105, "1002", patient=make_pid("303")),
        make_oru_milestone("Anesthesia Stop", "0930", "1010", patient=FIRST_PATIENT),
        make_oru_milestone("Out of Room", "0935", "1011", patient=FIRST_PATIENT),
        make_milestone_message("In Room", "0950", "1015", case="c2"),
    )

    assert result.case_ids_by_heart_rate == {104: "c2"}
    assert [record.case_id for record in result.filter_records("medication")] == ["c2"]
    assert {key: time[11:16] for key, time in result.event_times.items() if key[1] != "room_in"} == {
        ("c1", "anaesthesia_start"): "08:05",
        ("c1", "anaesthesia_stop"): "09:30",
        ("c1", "room_out"): "09:35",
        ("c2", "anaesthesia_start"): "10:00",
    }
    assert "was another patient's" in result.output


def test_second_start_without_patient_is_pending_until_next_case(import_hl7):
    result = import_hl7(
        make_started_case("c1", "OR^OR 4", FIRST_PATIENT),
        make_booking_message("c2", patient=SECOND_PATIENT),
        make_oru_milestone("Anesthesia Start", "0805", patient=NO_PATIENT),
        make_oru_milestone("Anesthesia Start", "1000", patient=NO_PATIENT),
        make_milestone_message("In Room", "0950", "1015", case="c2"),
    )

    assert [result.event_times[case, "anaesthesia_start"][11:16] for case in ("c1", "c2")] == ["08:05", "10:00"]


def test_case_booked_without_patient_takes_patient_of_first_entry(import_hl7):
    result = import_hl7(
        make_started_case("c1", "OR^OR 4", NO_PATIENT),
        make_heart_rate_message(61, patient=FIRST_PATIENT),
        make_heart_rate_message(62, "1000", patient=SECOND_PATIENT),
    )

    assert result.case_ids_by_heart_rate == {61: "c1"}


@pytest.mark.parametrize(
    ("booking_identifiers", "reading_identifiers", "is_match"),
    [
        ("101^^^H^MR", "000101", True),
        ("101^^^H^MR", "77^^^GW^PI~101^^^H^MR", True),
        ("101^^^H^MR", "101^^^MONITORS", True),
        ("101^^^H^MR", "UNKNOWN", True),
        ("101^^^H^MR", "1010", False),
        ("101^^^H^MR~55^^^INSURER^SN", "102^^^H^MR~55^^^INSURER^SN", False),
        ("101~000-00-0000^^^^SS", "102~000-00-0000^^^^SS", False),
    ],
)
def test_patient_identifier_matching(import_hl7, booking_identifiers, reading_identifiers, is_match):
    result = import_hl7(
        make_started_case("c1", "OR^OR 4", f"PID|1||{booking_identifiers}"),
        make_heart_rate_message(61, patient=f"PID|1||{reading_identifiers}"),
    )

    assert bool(result.case_ids_by_heart_rate) == is_match


def test_same_number_from_different_authorities_does_not_match(import_hl7):
    other_patient = make_pid("101^^^OTHER^MR")

    result = import_hl7(
        make_started_case("c1", "OR^OR 4", FIRST_PATIENT),
        make_booking_message("c2", patient=other_patient),
        make_heart_rate_message(61, patient=other_patient),
    )

    assert not result.case_ids_by_heart_rate


def test_sender_in_ignore_patient_from_is_matched_by_room(import_hl7):
    from_monitor = make_heart_rate_message(61, patient=SECOND_PATIENT).replace("|OPS|", "|MONGW|")

    result = import_hl7(
        make_started_case("c1", "OR^OR 4", FIRST_PATIENT),
        from_monitor,
        settings='[hl7]\nignore_patient_from = ["mongw"]',
    )

    assert result.case_ids_by_heart_rate == {61: "c1"}


@pytest.mark.parametrize(
    "patients", [(FIRST_PATIENT, SECOND_PATIENT), (NO_PATIENT, NO_PATIENT)], ids=["by patient", "by room"]
)
@pytest.mark.parametrize(
    ("booked_locations", "monitor_locations", "expected_names"),
    [
        (["T^^OR 3", "T^^OR 4"], None, ["OR 3", "OR 4"]),
        (["T^^3", "T^^4"], ["T^3", "T^04^A"], ["3", "4"]),
        (["^OR 1^^MAIN", "^OR 1^^DAY"], ["T^OR 1^^MAIN&1.2.3&ISO", "^or1^^day"], ["OR 1", "OR 1 (DAY)"]),
        (["MAIN^OR 1", "DAY^OR 1"], None, ["OR 1", "OR 1 (DAY)"]),
        (["MAIN^1", "DAY^1"], None, ["1", "1 (DAY)"]),
        (["T^ENDO^A", "T^ENDO^B"], None, ["ENDO", "ENDO (B)"]),
        (["T^OR 1^^H^^^EAST", "T^OR 1^^H^^^WEST"], None, ["OR 1", "OR 1 (WEST)"]),
        (["T^OR 3", "T^OR 4"], ["^^T&OR 3&0&0", "^^OR4&2&1"], ["OR 3", "OR 4"]),
        (["^OR 1-1", "^OR 11"], None, ["OR 1-1", "OR 11"]),
        (["^L&D 1", "^L&D 2"], None, ["L&D 1", "L&D 2"]),
    ],
)
def test_any_location_component_distinguishes_rooms(
    import_hl7, patients, booked_locations, monitor_locations, expected_names
):
    monitor_locations = monitor_locations or booked_locations

    result = import_hl7(
        make_started_case("c1", booked_locations[0], FIRST_PATIENT),
        make_started_case("c2", booked_locations[1], SECOND_PATIENT),
        make_heart_rate_message(61, room=monitor_locations[0], patient=patients[0]),
        make_heart_rate_message(62, room=monitor_locations[1], patient=patients[1]),
    )

    assert [booking.room for booking in result.bookings.values()] == expected_names
    assert result.case_ids_by_heart_rate == {61: "c1", 62: "c2"}


def test_ambiguous_location_matches_no_room(import_hl7):
    cases = make_started_case("c1", "^OR 1^^MAIN", FIRST_PATIENT), make_started_case("c2", "^OR 1^^DAY", SECOND_PATIENT)

    result = import_hl7(*cases, make_heart_rate_message(61, room="^OR 1", patient=NO_PATIENT))

    assert not result.case_ids_by_heart_rate
    assert "matches several rooms" in result.output


@pytest.mark.parametrize("key", ["^^GW&17&0&0", "^^GW&17", "17", "^^gw&17^north", "^^^NORTH"])
def test_any_location_component_can_be_mapped(import_hl7, key):
    settings = f'[hl7.rooms]\n"{key}" = "Day 1"\n"^OR 1^^DAY" = "Day 1"'
    cases = (
        make_started_case("c1", "^OR 1^^MAIN", FIRST_PATIENT),
        make_started_case("c2", "U^OR 1^^DAY", SECOND_PATIENT),
    )

    result = import_hl7(
        *cases, make_heart_rate_message(61, room="^^GW&17&0&0^NORTH", patient=NO_PATIENT), settings=settings
    )

    assert (result.bookings["c2"].room, result.case_ids_by_heart_rate) == ("Day 1", {61: "c2"})


@dataclass
class SimulatedCase:
    """A case whose `number` is also its heart rate and dose, to expose mismatches. Times are minutes of the day."""

    number: int
    patient: str
    booked_room: str
    room: str
    start: int
    stop: int


def format_hhmm(minute):
    return f"{minute // 60:02}{minute % 60:02}"


def generate_cases(rng):
    """Return the cases and rooms of two suites that share room names. A quarter of the cases change rooms."""
    rooms = [f"^OR {number}^^{suite}" for suite in ("MAIN", "DAY") for number in (1, 2)]
    simulated_cases = []
    for room in rooms:
        start = rng.randint(420, 480)
        for _ in range(3):
            number = 50 + len(simulated_cases)
            booked_room = rng.choice(rooms) if rng.random() < 0.25 else room
            stop = start + rng.randint(40, 150)
            simulated_cases.append(SimulatedCase(number, make_pid(f"7{number}"), booked_room, room, start, stop))
            start = stop + rng.randint(5, 40)
    # One patient has a second case that evening.
    first = simulated_cases[0]
    return [*simulated_cases, SimulatedCase(99, first.patient, first.room, first.room, 1150, 1200)], rooms


def generate_messages(case, rng):
    """Yield each message of `case` with its send minute. Starts are charted late, and stops hours late or never."""
    case_id = f"c{case.number}"
    oru_options = {"room": case.room, "patient": case.patient}
    booking = make_booking_message(case_id, case.booked_room, time="0500", patient=case.patient)
    yield 300, booking.replace("202703020800|202703020930", f"20270302{format_hhmm(case.start)}")
    # Only milestones distinguish one patient's two cases, so those of the second case are not delayed.
    minute = case.start + (0 if case.number == 99 else rng.randint(0, 45))
    yield minute, make_milestone_message("In Room", format_hhmm(case.start), format_hhmm(minute), case=case_id)
    minute = case.start + 5 + rng.randint(0, 30)
    yield (
        minute,
        make_oru_milestone("Anesthesia Start", format_hhmm(case.start + 5), format_hhmm(minute), **oru_options),
    )
    if rng.random() < 0.8:
        minute = case.stop + rng.randint(0, 200)
        yield minute, make_oru_milestone("Anesthesia Stop", format_hhmm(case.stop), format_hhmm(minute), **oru_options)
    if case.room != case.booked_room and rng.random() < 0.5:
        minute = case.start + rng.randint(0, 200)
        yield minute, make_siu("S14", format_hhmm(minute), f"AIL|1||{case.room}", case=case_id)
    for minute in range(case.start + 1, case.stop, 10):
        yield minute, make_heart_rate_message(case.number, format_hhmm(minute), **oru_options)
    yield case.start + 8, make_ras(format_hhmm(case.start + 8), order=case_id, f6=case.number, **oru_options)


@pytest.mark.parametrize("seed", range(5, 20))
def test_every_entry_of_simulated_day_matches_its_own_case(seed):
    rng = random.Random(seed)
    simulated_cases, rooms = generate_cases(rng)
    timed_messages = [
        timed_message for simulated_case in simulated_cases for timed_message in generate_messages(simulated_case, rng)
    ]
    # Extra bookings register every room, and a patient with no booking is monitored in each.
    timed_messages += [
        (0, make_booking_message(f"other {room}", room, time="0000", patient=NO_PATIENT)) for room in rooms
    ]
    timed_messages += [(600, make_heart_rate_message(200, "1000", room=room, patient=make_pid("9"))) for room in rooms]
    messages = [text for _, text in sorted(timed_messages, key=lambda timed_message: timed_message[0])]
    messages += rng.sample(messages, 20)

    sent_records = []
    with closing(Hl7StateStore()) as state:
        acks = process_messages(make_intake(state, sent_records.extend), *messages)

    assert set(parse_ack_codes(acks)) == {"AA"}
    charts = build_charts(sent_records)
    for simulated_case in simulated_cases:
        entries = charts[f"c{simulated_case.number}"].get_valid_entries(0, END_OF_TIME)
        heart_rates = [entry.values["heart_rate"] for entry in entries if entry.values]
        assert heart_rates == [simulated_case.number] * len(range(simulated_case.start + 1, simulated_case.stop, 10))
        assert [entry.amount for entry in entries if entry.kind == "medication"] == [simulated_case.number]
        # The messages' day is six hours behind UTC.
        minutes = {entry.name: (entry.occurred_time / 60 - 360) % 1440 for entry in entries if entry.kind == "event"}
        assert minutes["anaesthesia_start"] == simulated_case.start + 5
        assert minutes.get("anaesthesia_stop", simulated_case.stop) == simulated_case.stop
