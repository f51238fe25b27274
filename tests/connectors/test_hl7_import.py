"""Import of HL7 files with `orcast import hl7`."""

import pytest

from orcast.charts.chart import END_OF_TIME
from tests.connectors.hl7_messages import (
    PATIENT_SEGMENT,
    SENSITIVE_VALUES,
    make_booking_message,
    make_message,
    make_milestone_message,
    make_obx,
    make_oru,
    make_ras,
    make_siu,
)

STARTED_CASE = [make_booking_message(), make_milestone_message("In Room", "0800")]


def test_siu_message_gives_booking(import_hl7):
    booking = import_hl7(make_booking_message()).bookings["c1"]

    assert (booking.room, booking.procedure, booking.procedure_codes) == ("OR 4", "Lap chole", ["47562"])
    assert (booking.surgeon, booking.scheduled_minutes, booking.attributes) == ("s17", 90, {})
    assert booking.documented_at.isoformat() == "2027-03-02T06:00:00-06:00"


def test_import_exposes_no_patient_identifiers(import_hl7):
    result = import_hl7(
        make_booking_message() + "NTE|1||Zelda is nervous\r",
        STARTED_CASE[1],
        make_oru("0810"),
        make_ras("0820"),
        "MSH|^~\\&|\r" + PATIENT_SEGMENT,
    )

    assert len(result.records) == 4
    assert not [value for value in SENSITIVE_VALUES if value in result.text + result.output]


def test_demographics_setting_adds_attributes(import_hl7):
    result = import_hl7(make_booking_message(), settings="[hl7]\nage_and_sex = true")

    assert result.bookings["c1"].attributes == {"age": 65, "sex": "F"}
    assert not [value for value in SENSITIVE_VALUES if value in result.text]


def test_pseudonym_key_adds_patient_key(import_hl7, monkeypatch):
    monkeypatch.setenv("ORCAST_PSEUDONYM_KEY", "a long secret")

    result = import_hl7(make_booking_message())

    assert result.bookings["c1"].patient_key
    assert not [value for value in SENSITIVE_VALUES if value in result.text]


@pytest.mark.parametrize(
    ("schedule", "segments", "start", "minutes"),
    [
        ({"f9": 5, "f10": "min", "f11": "^^^202703021000"}, ["TQ1|||||||202703020800|202703020930"], 8, 90),
        ({"f11": "^^^202703021000^202703021045"}, ["AIS|1||1^Hip|202703021100|||20|min"], 10, 45),
        ({}, ["AIS|1||1^Hip|202703021100|||2|h"], 11, 120),
        ({"f9": 5400, "f10": "s"}, [], None, 90),
        ({"f9": 1.5, "f10": "h^hours"}, [], None, 90),
        ({"f9": "30^MIN"}, [], None, 30),
        ({"f9": 90}, [], None, 90),
        ({"f9": 5400}, [], None, 90),
    ],
)
def test_schedule_comes_from_highest_priority_field(import_hl7, schedule, segments, start, minutes):
    booking = import_hl7(make_siu("S12", "0600", *segments, **schedule)).bookings["c1"]

    assert (booking.scheduled_start and booking.scheduled_start.hour, booking.scheduled_minutes) == (start, minutes)


@pytest.mark.parametrize(
    ("header", "field", "expected"),
    [
        ("202703020600+0100", "20270302080000.1234-0330", "2027-03-02T08:00:00.123400-03:30"),
        ("202703020600+0100", "2027030208", "2027-03-02T08:00:00+01:00"),
        ("20270302", "202707020800", "2027-07-02T08:00:00-05:00"),
    ],
)
def test_utc_offset_priority_is_field_then_header_then_site(import_hl7, header, field, expected):
    result = import_hl7(make_siu("S12", header, f"TQ1|||||||{field}"))

    assert result.bookings["c1"].scheduled_start.isoformat() == expected


def test_file_order_disambiguates_repeated_hour(import_hl7):
    result = import_hl7(make_booking_message(time="202711070150"), make_booking_message("c2", time="202711070105"))

    times = [record.documented_at.isoformat() for record in result.records]
    assert times == ["2027-11-07T01:50:00-05:00", "2027-11-07T01:05:00-06:00"]


def test_updates_with_equal_timestamps_apply_in_file_order(import_hl7):
    room_changes = [make_siu("S14", "0700", f"AIL|1||^OR {number}") for number in range(9)]

    result = import_hl7(*room_changes, make_siu("S14", "0710", 'AIP|1||""'), make_booking_message())

    assert result.charts["c1"].get_booking(result.records[-1].documented_at.timestamp() - 1).room == "OR 8"


def test_updates_merge_in_documentation_order(import_hl7):
    result = import_hl7(
        make_siu("S13", "0630", "TQ1|||||||202703021300"), make_siu("S14", "0710", 'AIP|1||""'), make_booking_message()
    )

    booking = result.bookings["c1"]
    assert (booking.procedure, booking.scheduled_start.hour, booking.scheduled_minutes) == ("Lap chole", 13, 90)
    assert booking.surgeon is None


@pytest.mark.parametrize("event", ["S15", "S17", "S26"])
def test_cancellation_persists_until_rebooking(import_hl7, event):
    result = import_hl7(
        make_booking_message(),
        make_siu(event, "0610"),
        make_siu("S14", "0620", "AIL|1||^OR 5"),
        make_siu("S13", "0630"),
    )

    assert [booking.cancelled for booking in result.records] == [False, True, True, False]


def test_either_appointment_id_matches_case(import_hl7):
    both_ids_first = [make_siu("S12", "0600", case="f1", f1="p1"), make_siu("S15", "0610", case="", f1="p1")]
    placer_id_first = [make_siu("S12", "0620", case="", f1="p2"), make_siu("S15", "0630", case="f2", f1="p2")]

    result = import_hl7(*both_ids_first, *placer_id_first)

    assert [record.case_id for record in result.records] == ["f1", "f1", "p2", "p2"]


def test_repeated_milestone_gives_no_record(import_hl7):
    result = import_hl7(*STARTED_CASE, make_milestone_message("In Room", "0800", "0805"))

    assert len(result.filter_records("event")) == 1


def test_new_time_corrects_milestone(import_hl7):
    result = import_hl7(*STARTED_CASE, make_milestone_message("In Room", "0803", "0806"))

    assert len(result.filter_records("event")) == 2
    assert result.charts["c1"].get_milestones(END_OF_TIME)["room_in"].occurred_time % 3600 == 180


def test_deleted_status_retracts_milestone(import_hl7):
    result = import_hl7(
        *STARTED_CASE,
        make_milestone_message("X^Anesthesia Stop", "0807"),
        make_milestone_message("X^Anesthesia Stop", "0807", "0807", status="D"),
    )

    assert len(result.filter_records("event")) == 3
    assert list(result.charts["c1"].get_milestones(END_OF_TIME)) == ["room_in"]


def test_settings_map_sender_codes(import_hl7):
    settings = (
        '[hl7.events]\nGO = "anaesthesia_start"\n[hl7.rooms]\n"GW^17" = "OR 4"\n[hl7.signals]\nX1 = "bis"\n'
        '[hl7.drugs]\n1 = "bridion"\n[hl7.sites]\nhosp = "north"'
    )

    result = import_hl7(
        make_booking_message(),
        make_milestone_message("go", "0800"),
        make_oru("0810", make_obx("X1"), room="GW^17^A"),
        make_ras("0820"),
        settings=settings,
    )

    booking, event, frame, drug = result.records
    assert (booking.site, event.name, frame.values, drug.name) == ("north", "anaesthesia_start", {"bis": 72}, "bridion")


def test_unmapped_event_is_reported_as_skipped(import_hl7):
    result = import_hl7(make_booking_message(), make_milestone_message("Born", "0801"))

    assert not result.filter_records("event")
    assert "'Born' is not in [hl7.events]" in result.output


def test_highest_priority_source_provides_signal(import_hl7):
    pulse_oximeter = make_obx("149530^MDC_PULS_OXIM_PULS_RATE^MDC", 70)
    ecg = make_obx(value=72, unit="264864^MDC_DIM_BEAT_PER_MIN^MDC")

    [frame] = import_hl7(*STARTED_CASE, make_oru("0810", pulse_oximeter, ecg)).filter_records("vitals")

    assert frame.values == {"heart_rate": 72}


def test_readings_are_converted_to_canonical_units(import_hl7):
    readings = [make_obx("8310-5^Body temperature^LN", 98.6, "[degF]^^UCUM"), make_obx("151708^^MDC", 5, "kPa")]

    [frame] = import_hl7(*STARTED_CASE, make_oru("0810", *readings)).filter_records("vitals")

    assert frame.values == {"temperature": 37, "etco2": 37.5}


@pytest.mark.parametrize(
    "reading",
    [
        make_obx("150456^^MDC", 50, f8="INV"),
        make_obx("150035^^MDC", 80, "furlongs"),
        make_obx("150047^MDC_PRESS_BLD_ART_PULM_MEAN^MDC", 14),
    ],
    ids=["invalid flag", "unknown unit", "unknown signal"],
)
def test_unusable_reading_is_skipped(import_hl7, reading):
    [frame] = import_hl7(*STARTED_CASE, make_oru("0810", make_obx(), reading)).filter_records("vitals")

    assert frame.values == {"heart_rate": 72}


def test_reading_inherits_time_from_device_channel(import_hl7):
    channel = "OBX|9||150020^MDC_PRESS_BLD_NONINV^MDC|1.0.1.0|||||||X|||202703020807"
    cuff_reading = make_obx("150023^^MDC", 85, "mm[Hg]", f4="1.0.1.3")

    cuff_frame, _ = import_hl7(*STARTED_CASE, make_oru("0810", make_obx(), channel, cuff_reading)).filter_records(
        "vitals"
    )

    assert (cuff_frame.values, cuff_frame.occurred_at.minute) == ({"mean_arterial_pressure": 85}, 7)


def test_reading_matches_case_in_room_at_its_time(import_hl7):
    result = import_hl7(
        *STARTED_CASE,
        make_booking_message("c2"),
        make_booking_message("c3", room="OR^5"),
        make_milestone_message("In Room", "0700", case="c3"),
        make_oru("0755"),
        make_oru("0830"),
        make_milestone_message("Anesthesia Stop", "0900"),
        make_oru("0902"),
        make_oru("0915"),
        make_oru("0932"),
        make_milestone_message("In Room", "0930", "0940", case="c2"),
        make_milestone_message("Out of Room", "0905", "0950"),
        make_oru("1000", room="ICU^5"),
        make_oru("1001", room="OR^05"),
    )
    case_ids_by_time = {f"{frame.documented_at:%H%M}": frame.case_id for frame in result.filter_records("vitals")}

    assert case_ids_by_time == {"0830": "c1", "0902": "c1", "0932": "c2", "1001": "c3"}
    assert result.output.count("no case was in room") == 3


def test_ras_messages_give_final_doses_in_chart(import_hl7):
    result = import_hl7(
        *STARTED_CASE,
        make_ras("0700", f5="3^too early"),
        make_ras("0755", order="o0", f5="3^midazolam", f6=2),
        make_ras("0810"),
        make_ras("0820"),
        make_ras("0825", f3="202703020820", f6=100, f21="U"),
        make_ras("0826", f3="202703020810", f21="D"),
        make_ras("0830", room="WARD^12", order="o2", f5="2^propofol", f6=30, f7="mL", f12="H1"),
        make_ras("0840", order="o3", f20="RE"),
    )
    entries = result.charts["c1"].get_valid_entries(0, END_OF_TIME)

    assert [(entry.name, entry.action, entry.amount) for entry in entries if entry.kind == "medication"] == [
        ("midazolam", "given", 2),
        ("sugammadex", "given", 100),
        ("propofol", "started", 30),
    ]


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\r", "\n").encode(),
        lambda text: text.replace("\r", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.replace("MSH", "\x1c\r\x0bMSH")[2:].encode() + b"\x1c\r",
        lambda text: f"FHS|^~\\&\rBHS|^~\\&\r{text}BTS|2\rFTS|1\r".encode(),
        lambda text: text.replace("|", "!").replace("^", "@").encode(),
        lambda text: text.replace("2.5.1", "2.5.1||||||8859/1").encode("latin-1"),
        lambda text: (text + text).encode(),
    ],
)
def test_file_format_variants_give_same_records(run_import, encode):
    text = make_booking_message().replace("Lap chole", r"Ménière \T\ shunt") + STARTED_CASE[1]

    result = run_import("hl7", encode(text))

    assert (result.bookings["c1"].procedure, len(result.records)) == ("Ménière & shunt", 2)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (make_booking_message().replace("chole", "é").encode("latin-1"), "AIS-3 is not utf-8"),
        (make_booking_message(case=""), "the case has no id"),
        (make_booking_message(time="20271302"), "MSH-7 is not a valid date and time"),
        (make_message("MDM^T02", "0600"), "MSH-9 is 'MDM'"),
        ("case,date\n", "contains no HL7 v2 message"),
    ],
)
def test_unreadable_input_fails_with_reason(run_import, content, reason):
    result = run_import("hl7", content, fails=True)

    assert reason in result.output


@pytest.mark.reference
def test_reference_samples_are_imported_or_skipped_with_accurate_reason(run_import, reference_data):
    paths = sorted((reference_data / "hl7").glob("*.hl7"))

    assert len(paths) >= 12
    for path in paths:
        result, text = run_import("hl7", path), path.read_text()
        lines = [line.split("|") for line in text.splitlines()]
        for patient in (line for line in lines if line[0] == "PID"):
            assert patient[5].split("^")[0].split("&")[0] not in result.text + result.output
        if "|SIU^" in text:
            assert len(result.bookings) == 1, path
            continue
        location = next((line[3].split("^") for line in lines if line[0] == "PV1"), None)
        assert (f"no case was in room {location[:2][-1]!r}" if location else "names no room") in result.output
        # The reason is accurate if the message is imported once a matching case exists.
        patient = next("|".join(line) for line in lines if line[0] == "PID")
        starts = sorted(
            {
                start_time
                for start_time in ("200812110000", "200908130000", "200907150000", "202604080000")
                if start_time[:8] in text
            }
        )
        case = make_booking_message(room="^".join(location or ["OR"]), time="20000101", patient=patient)
        cases = [(case + f"OBX|1|DTM|In Room||{start}+0500\r").replace("c1", start) for start in starts]
        assert any(
            record.kind in ("vitals", "medication") for record in run_import("hl7", ["".join(cases), path]).records
        )
