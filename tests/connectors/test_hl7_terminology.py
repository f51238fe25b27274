"""Interpretation of the codes, statuses, timestamps and character sets that real senders use."""

import pytest

from orcast.charts.chart import END_OF_TIME
from tests.connectors.hl7_messages import (
    make_booking_message,
    make_message,
    make_milestone_message,
    make_obx,
    make_oru,
    make_ras,
    make_siu,
)

STARTED_CASE = make_booking_message() + make_milestone_message("In Room", "0800")


@pytest.mark.parametrize("status", ["Can^Cancelled^LOCAL", "^canceled", "CANC", "7^No Show", "Cancelled by patient"])
def test_cancelled_status_applies_until_booked_status(import_hl7, status):
    result = import_hl7(
        make_booking_message(), make_siu("S14", "0610", f25=status), make_siu("S14", "0620", f25="Sch^Scheduled")
    )

    assert [booking.cancelled for booking in result.records] == [False, True, False]


def test_unknown_status_is_reported_as_skipped(import_hl7):
    result = import_hl7(make_booking_message(), make_siu("S14", "0610", f25="Pp^Postponed"))

    assert not result.bookings["c1"].cancelled
    assert "'Pp^Postponed' is not in [hl7.statuses]" in result.output


def test_mapped_status_cancels_booking(import_hl7):
    messages = make_booking_message(), make_siu("S14", "0610", f25="Pp^Postponed")

    result = import_hl7(*messages, settings='[hl7.statuses]\npp = "cancelled"')

    assert result.bookings["c1"].cancelled


@pytest.mark.parametrize("processing_id", ["T", "D", "t^T", "Training"])
@pytest.mark.parametrize(("settings", "is_applied"), [(None, False), ('[hl7]\nprocessing_ids = ["P", "T", "D"]', True)])
def test_non_production_message_is_applied_only_if_configured(import_hl7, processing_id, settings, is_applied):
    cancellation = make_siu("S15", "0610").replace("|P|", f"|{processing_id}|")

    result = import_hl7(make_booking_message(), cancellation, settings=settings)

    assert result.bookings["c1"].cancelled == is_applied


@pytest.mark.parametrize(
    ("roles", "surgeon", "anaesthetist"),
    [
        (["^Anästhesist", "^Operateur"], "2", "1"),
        (["4.20^Circulator", "2.10^Anesthesiologist", "1.1^Primary"], "3", "2"),
        (["^Assistant Surgeon", "^Surgeon", "^Primary Surgeon"], "3", None),
        (["^Anesthesia Tech", "^Surgical Tech", "^Anästhesiepflege"], None, None),
        (["", "ANES", "SURG"], "3", "2"),
        (["X9^Kantor"], None, None),
        (["X9^Kantor", ""], "2", None),
    ],
)
def test_aip_roles_select_staff_fields(import_hl7, roles, surgeon, anaesthetist):
    result = import_hl7(make_siu("S12", "0600", *(f"AIP|1||{number}|{role}" for number, role in enumerate(roles, 1))))

    assert (result.bookings["c1"].surgeon, result.bookings["c1"].anaesthetist) == (surgeon, anaesthetist)
    assert ("'X9^Kantor' is not in [hl7.roles]" in result.output) == ("X9^Kantor" in roles)


@pytest.mark.parametrize(("settings", "expected"), [(None, "s17"), ('[hl7.roles]\nX9 = "surgeon"', "s18")])
def test_unknown_role_replaces_surgeon_only_if_mapped(import_hl7, settings, expected):
    result = import_hl7(make_booking_message(), make_siu("S14", "0610", "AIP|1||s18|X9"), settings=settings)

    assert result.bookings["c1"].surgeon == expected


def test_login_has_same_pseudonym_as_in_table_import(import_hl7, import_table):
    table_result = import_table(
        "Case,Procedure,Surgeon,Wheels in,Wheels out\nc1,Hip,jsmith2,2027-03-02 08:00,2027-03-02 09:00"
    )
    hl7_result = import_hl7(make_siu("S12", "0600", "AIP|1||jsmith2|Surgeon"))

    assert hl7_result.bookings["c1"].surgeon == table_result.bookings["c1"].surgeon != "jsmith2"


def test_keep_staff_names_preserves_login(import_hl7):
    result = import_hl7(make_siu("S12", "0600", "AIP|1||jsmith2|Surgeon"), settings="[hl7]\nkeep_staff_names = true")

    assert result.bookings["c1"].surgeon == "jsmith2"


def test_resource_events_update_booking_incrementally(import_hl7):
    result = import_hl7(
        make_booking_message(),
        make_siu("S18", "0610", "AIS|1|A|2^Hernia repair|202703020900|||30|min"),
        make_siu("S19", "0611", "AIS|1|U|2^Hernia repair with mesh"),
        make_siu("S18", "0612", "AIL|1|A|OR^OR 5"),
        make_siu("S22", "0613", "AIL|1|D|OR^OR 4"),
        make_siu("S20", "0614", "AIS|1||47562"),
        make_siu("S21", "0615", "AIP|1||s17|Surgeon||||||||Dc", "AIP|2||a3|Anesthesiologist"),
    )
    assert [(booking.procedure, booking.room, booking.surgeon) for booking in result.records[1:]] == [
        ("Lap chole; Hernia repair", "OR 4", "s17"),
        ("Lap chole; Hernia repair with mesh", "OR 4", "s17"),
        ("Lap chole; Hernia repair with mesh", "OR 5", "s17"),
        ("Hernia repair with mesh", "OR 5", "s17"),
        ("Hernia repair with mesh", "OR 5", None),
    ]
    final_booking = result.bookings["c1"]

    assert (final_booking.procedure_codes, final_booking.scheduled_minutes, final_booking.cancelled) == (
        ["2"],
        90,
        False,
    )


@pytest.mark.parametrize(
    ("amount", "minutes"), [(2, None), (45, 45), (330, 330), (600, None), (900, None), (7200, 120)]
)
def test_unitless_duration_is_used_only_if_unambiguous(import_hl7, amount, minutes):
    result = import_hl7(make_booking_message(), make_siu("S14", "0610", f9=amount))

    assert result.bookings["c1"].scheduled_minutes == minutes
    assert ("duration_unit" in result.output) == (minutes is None)


def test_duration_over_limit_does_not_block_cancellation(import_hl7):
    result = import_hl7(make_booking_message(), make_siu("S15", "0610", f9=5400, f10="min"))

    assert (result.bookings["c1"].cancelled, result.bookings["c1"].scheduled_minutes) == (True, None)
    assert "over 2,880 minutes" in result.output


def test_ambiguous_duration_falls_back_to_next_field(import_hl7):
    result = import_hl7(make_siu("S12", "0600", "AIS|1||1^Hip||||15|^Minutes", f9=900))

    assert result.bookings["c1"].scheduled_minutes == 15


def test_duration_unit_setting_resolves_unitless_duration(import_hl7):
    result = import_hl7(make_siu("S12", "0600", f9=900), settings='[hl7]\nduration_unit = "min"')

    assert result.bookings["c1"].scheduled_minutes == 900


@pytest.mark.parametrize(
    ("header_time", "start", "expected"),
    [("202711011400-0500", "202711090730", "07:30:00-06:00"), ("202703101400-0600", "202703160730", "07:30:00-05:00")],
)
def test_site_offset_in_header_does_not_apply_across_dst_transition(import_hl7, header_time, start, expected):
    result = import_hl7(make_siu("S12", header_time, f"TQ1|||||||{start}"))

    assert result.bookings["c1"].scheduled_start.isoformat()[11:] == expected


@pytest.mark.parametrize("local_time", ["202711062300", "202711070130"])
def test_time_resent_after_dst_ends_is_unchanged(import_hl7, local_time):
    segments = f"TQ1|||||||{local_time}", f"OBX|1|DTM|In Room||{local_time}"

    result = import_hl7(
        make_siu("S14", f"{local_time}-0500", *segments), make_siu("S14", "202711070305-0600", *segments)
    )

    assert [record.kind for record in result.records] == ["case", "event"]


def test_future_dated_message_is_dated_by_file_position(import_hl7):
    result = import_hl7(
        make_booking_message(), make_siu("S14", "212703020610", "AIL|1||^OR 5", f25="Booked"), make_siu("S15", "0620")
    )
    booking = result.charts["c1"].get_booking(END_OF_TIME)

    assert (booking.room, booking.cancelled) == ("OR 5", True)
    assert "MSH-7 is in the future" in result.output


def test_undated_message_uses_time_of_its_readings(import_hl7):
    [frame] = import_hl7(STARTED_CASE, make_oru("0830").replace("202703020830", "", 1)).filter_records("vitals")

    assert f"{frame.documented_at:%H%M}" == f"{frame.occurred_at:%H%M}" == "0830"


@pytest.mark.parametrize("line_ending", ["\r", "\n", "\r\n"], ids=repr)
@pytest.mark.parametrize(
    ("raw_text", "expected"),
    [
        ("Hysteroscopy D&C", "Hysteroscopy D&C"),
        ("Excision ~2 cm^LOCAL", "Excision ~2 cm"),
        ("Lap chole\nwith cholangiogram", "Lap chole with cholangiogram"),
        ("Revision of\nBTS shunt", "Revision of BTS shunt"),
    ],
)
def test_unescaped_delimiters_in_text_are_preserved(import_hl7, line_ending, raw_text, expected):
    booking = import_hl7(make_booking_message().replace("\r", line_ending).replace("Lap chole", raw_text)).bookings[
        "c1"
    ]

    assert (booking.procedure, booking.room) == (expected, "OR 4")


@pytest.mark.parametrize(
    ("name", "encoding", "text"),
    [
        ("ISO-8859-1", "latin-1", "Hüft-TEP"),
        ("windows-1250", "cp1250", "Usunięcie"),
        ("utf8", "utf-8", "Hüft-TEP"),
        ("~ISO IR87||ISO 2022-1994", "iso2022_jp", "マボ切除術"),
        ("Shift_JIS", "cp932", "ポート表"),
        ("BIG-5", "big5", "四會"),
    ],
)
def test_declared_character_set_is_decoded(run_import, name, encoding, text):
    message = make_booking_message().replace("2.5.1", f"2.5.1||||||{name}").replace("Lap chole", text)

    result = run_import("hl7", message.encode(encoding))

    assert result.bookings["c1"].procedure == text


@pytest.mark.parametrize(
    ("name", "encoding", "reason"),
    [
        ("EBCDIC", "shift_jis", "'EBCDIC' is unknown"),
        ("UTF-8", "shift_jis", "MSH-18 declares"),
        ("", "iso2022_jp", "declare the character set"),
    ],
)
def test_undecodable_text_is_rejected(run_import, name, encoding, reason):
    message = make_booking_message().replace("2.5.1", f"2.5.1||||||{name}").replace("Lap chole", "切除術")

    result = run_import("hl7", message.encode(encoding), fails=True)

    assert reason in result.output


def test_header_may_omit_escape_character(import_hl7):
    result = import_hl7(make_booking_message().replace("^~\\&", "^~&").replace("Lap chole", r"R\T\L"))

    assert result.bookings["c1"].procedure == r"R\T\L"


def test_header_with_repeated_delimiter_is_rejected(import_hl7):
    result = import_hl7(make_booking_message().replace("^~\\&", "^~\\\\&"), fails=True)

    assert "MSH-2 must list" in result.output


def test_philips_mdil_codes_are_resolved(import_hl7):
    pulse = make_obx("0002-480A^Pulse^MDIL", 68, "0004-0aa0^^MDIL")
    pressure = make_obx("0002-4a17^ABPm^MDIL", 10, "0004-0f03^^MDIL")

    [frame] = import_hl7(STARTED_CASE, make_oru("0810", pulse, pressure)).filter_records("vitals")

    assert frame.values == {"heart_rate": 68, "mean_arterial_pressure": 75.01}


def test_sentinel_readings_are_skipped(import_hl7):
    sentinels = [make_obx(value=-999), make_obx("150456", 8388607), make_obx("150344", -99.9, "Cel")]
    valid_readings = [make_obx("149514", 68), make_obx("151562", 12, "{resp}/min")]

    result = import_hl7(STARTED_CASE, make_oru("0810", *sentinels, *valid_readings))

    assert result.filter_records("vitals")[0].values == {"heart_rate": 68, "respiratory_rate": 12}
    assert "outside the physically possible range" in result.output


PUMP_SETTINGS = '[hl7.signals]\nP1 = "propofol_rate"\n'
PUMP_MESSAGES = [make_oru("0810", make_obx("P1", 60, "mL/h")), make_oru("0811", make_obx("P1", 600, "mg/h"))]


def test_pump_rate_is_scaled_by_concentration(import_hl7):
    settings = PUMP_SETTINGS + "[hl7.mg_per_ml]\npropofol_rate = 10"

    result = import_hl7(STARTED_CASE, *PUMP_MESSAGES, settings=settings)

    assert [frame.values["propofol_rate"] for frame in result.filter_records("vitals")] == [30, 30]


def test_missing_pump_concentration_gives_warning(import_hl7):
    result = import_hl7(STARTED_CASE, *PUMP_MESSAGES, settings=PUMP_SETTINGS)

    assert "[hl7.mg_per_ml]" in result.output


def get_charted_frames(result, minutes_later=60):
    timestamp = result.records[1].occurred_at.timestamp() + 60 * minutes_later
    return [entry.values for entry in result.charts["c1"].get_valid_entries(0, timestamp) if entry.values]


@pytest.mark.parametrize("start_documented_at", ["0800", "0850"], ids=["matched", "pending"])
@pytest.mark.parametrize("withdrawal", [{"f11": "W"}, {"f11": "d^Deleted", "value": ""}, {"f11": "C", "value": '""'}])
def test_withdrawn_reading_is_removed_from_chart(import_hl7, start_documented_at, withdrawal):
    result = import_hl7(
        make_booking_message(),
        make_milestone_message("In Room", "0800", start_documented_at),
        make_oru("0810", make_obx(value=250), make_obx("150456", 97)),
        make_oru("0811", make_obx(value=251)),
        *(make_oru("0820", make_obx(f14=f"20270302{time}", **withdrawal)) for time in ("0810", "0811")),
    )

    assert get_charted_frames(result) == [{"spo2": 97}]
    assert get_charted_frames(result, minutes_later=15) == [{"heart_rate": 250, "spo2": 97}, {"heart_rate": 251}]


def test_reading_of_high_frequency_monitor_can_be_withdrawn(import_hl7):
    messages = (make_oru(f"0810{second:02}", make_obx(value=60 + second)) for second in range(20))

    result = import_hl7(STARTED_CASE, *messages, make_oru("0820", make_obx(f14="20270302081019", f11="W")))

    assert get_charted_frames(result) == [{"heart_rate": 60 + second} for second in range(19)]


def test_correction_replaces_only_reading_of_same_source(import_hl7):
    original_message = make_oru("0810", make_obx(value=250), make_obx("150035", 80))
    cuff_withdrawal = make_obx("150023", 60, f11="W", f14="202703020810")

    result = import_hl7(
        STARTED_CASE,
        original_message,
        make_oru("0820", make_obx(value=75, f11="C", f14="202703020810"), cuff_withdrawal),
    )

    assert sorted(get_charted_frames(result), key=str) == [{"heart_rate": 75}, {"mean_arterial_pressure": 80}]


def test_high_frequency_frames_are_downsampled_and_all_have_ids(import_hl7):
    messages = (make_oru(f"08{10 + second // 60}{second % 60:02}") for second in range(120))

    frames = import_hl7(STARTED_CASE, *messages).filter_records("vitals")

    assert [frame.occurred_at.second for frame in frames[60:]] == [0, 1, 2, 3, 15, 30, 45]
    assert all(frame.id for frame in frames)


@pytest.mark.parametrize(
    ("fields", "action"),
    [
        ({"f20": "New Bag"}, "started"),
        ({"f20": "Stopped"}, "stopped"),
        ({"f20": "9^Rate/Dose Change"}, "rate_change"),
        ({"f20": "CP^Complete", "f9": "^Paused"}, "stopped"),
        ({"f20": "PA"}, "started"),
        ({"f20": "Not Given"}, None),
        ({"f20": "^Refused", "f9": "New Bag"}, None),
        ({"f20": "Rate Verify"}, None),
        ({"f20": "Weaned"}, None),
    ],
)
def test_rxa_status_determines_dose_action(import_hl7, fields, action):
    result = import_hl7(STARTED_CASE, make_ras("0810", f6=999, f7="mL/h", **fields).replace("O17", "O01"))

    assert [(dose.action, dose.dose) for dose in result.filter_records("medication")] == (
        [(action, 999)] if action else []
    )
    assert ("'Weaned' is not in [hl7.actions]" in result.output) == (fields["f20"] == "Weaned")


def test_not_given_status_retracts_dose(import_hl7):
    result = import_hl7(
        STARTED_CASE, make_ras("0810", f6=999, f7=""), make_ras("0820", f3="202703020810", f20="Not Given")
    )

    assert [(dose.dose, dose.retracted) for dose in result.filter_records("medication")] == [(None, False), (200, True)]
    assert [entry.kind for entry in result.entries["c1"]] == ["event"]


def test_log_text_between_messages_is_ignored(import_hl7):
    message = make_message("SIU^S12", "0600", "SCH||c1", "AIL|1||^OR 4").replace("\r", "\n")

    result = import_hl7(message, "---- received ----\n", make_booking_message("c2"))

    assert result.bookings["c1"].room == "OR 4"
