"""Import of tables with a row per case."""

from datetime import timedelta

import pytest

from orcast.connectors.table.headings import infer_heading_role

QUARTERLY_EXPORT = """\
index,Encounter ID,Date,OR Suite,Service,CPT Code,CPT Description,Booked Time (min),OR Schedule,\
Wheels In,Start Time,End Time,Wheels Out
0,501,02/07/23,1,Urology,52000,"Cystoscopy, flexible",45,02/07/23 07:30 AM,\
02/07/23 07:36 AM,02/07/23 07:50 AM,02/07/23 08:11 AM,02/07/23 08:20 AM
1,502,02/21/23,2,ENT,42826,Tonsillectomy,60,02/21/23 11:45 AM,\
02/21/23 12:05 PM,02/21/23 12:20 PM,02/21/23 01:02 PM,02/21/23 01:14 PM
"""
CLOCK_HEADER = "case,date,wheels in,wheels out\n"


def test_quarterly_export_gives_booking_without_mapping(import_table):
    booking = import_table(QUARTERLY_EXPORT).bookings["501"]

    assert (booking.room, booking.service, booking.procedure) == ("1", "Urology", "Cystoscopy, flexible")
    assert (booking.procedure_codes, booking.scheduled_minutes) == (["52000"], 45)
    assert booking.scheduled_start.isoformat() == "2023-02-07T07:30:00-06:00"
    assert booking.documented_at.isoformat() == "2023-02-07T00:00:00-06:00"


def test_quarterly_export_gives_milestones_without_mapping(import_table):
    result = import_table(QUARTERLY_EXPORT)

    assert {name: time[11:16] for (case, name), time in result.event_times.items() if case == "502"} == {
        "room_in": "12:05",
        "procedure_start": "12:20",
        "procedure_finish": "13:02",
        "room_out": "13:14",
    }


def test_import_reports_what_it_inferred(import_table):
    result = import_table(QUARTERLY_EXPORT)

    assert "Start Time         ->  procedure_start" in result.output
    assert "assumed that none were late" in result.output


@pytest.mark.parametrize(
    ("role", "headings"),
    [
        ("case_id", "LOG_ID, Case #, caseid, Encounter Number, PAT_ENC_CSN_ID, Fallnummer, OR_CASE_ID"),
        ("room", "OR, Operating Room, Theatre, ROOM_NAME, OP-Saal, Salle"),
        ("procedure", "Primary Procedure, PROC_NAME, Procedure description, Planned procedure, Eingriff"),
        ("room_in", "WHEELS_IN_DTTM, wheelsIn, Patient In Room, In OR, Into theatre, Entrée salle, room_in"),
        ("room_out", "Out of Room, PATIENT_OUT_ROOM_TIME, Wheels-Out Time"),
        ("anaesthetist", "Anesthesioloog, Anestesiólogo"),
        ("attributes.sex", "Geslacht"),
        ("urgency", "Casustype, Case Type"),
        ("room_in_date", "Wheels In Date"),
        ("anaesthesia_start", "Anesthesia Start, ANES_START_TIME, anestart, Narkosebeginn"),
        ("anaesthesia_stop", "Anaesthesia Finish, AN_STOP_DATETIME, anesthesia_end"),
        ("procedure_start", "Incision, Incision Time, Schnitt, procedure_start"),
        ("procedure_finish", "Close, Incision Close, Procedure End, Naht"),
        ("scheduled_start", "Scheduled Start, SCHED_START_TIME, Planned start date/time, Scheduled In Room"),
        (
            "scheduled_minutes",
            "Booked minutes, Scheduled Duration, Estimated case length, Geplante Dauer, Durée prévue",
        ),
        ("events.recovery_in", "PACU In, PACU Arrival, Recovery In, In Recovery"),
        ("events.recovery_out", "PACU Out, PACU Discharge, Recovery Out, Out of Recovery"),
        ("attributes.destination", "Destination, Post-op Destination, Planned Destination"),
        ("scheduled_hours", "Booked time (hrs)"),
        ("date", "Surgery Date, Date of Service, OP-Datum, CASE_DT"),
        (
            None,
            "Patient, Patient Name, Patient ID, Patient code, MRN, DOB, Date of Birth, ID, Actual Procedure, "
            "Post-op Diagnosis, Turnover time, Discharge Date, Length of stay, Delay minutes, Site, Notes, "
            "Start On Time",
        ),
    ],
)
def test_role_is_inferred_from_heading(role, headings):
    for heading in headings.split(", "):
        assert (infer_heading_role(heading) or [None])[0] == role, heading


def test_sensitive_columns_are_excluded(import_table):
    result = import_table(
        "Log ID,Name,MRN,DOB,Surgeon,Post-op Diagnosis,EBL,Surgery Date,In Room,Out of Room\n"
        '7,Zelda Quux,998877,1961-04-05,"Blarg, Ida",Perforation,4321,2023-02-07,0736,0820\n'
    )

    for value in ("Quux", "998877", "1961", "Blarg", "Perforation", "4321"):
        assert value not in result.text + result.output
    assert result.bookings["7"].surgeon.startswith("staff-")
    assert result.event_times["7", "room_out"] == "2023-02-07T08:20:00-06:00"


def test_unedited_mapping_template_gives_same_records(import_table):
    expected = import_table(QUARTERLY_EXPORT)

    actual = import_table(QUARTERLY_EXPORT, "--mapping", expected.path.with_suffix(".mapping.toml"))

    assert actual.text == expected.text


def test_edited_mapping_template_adds_attribute(import_table):
    template_path = import_table(QUARTERLY_EXPORT).path.with_suffix(".mapping.toml")
    template = template_path.read_text()
    template_path.write_text(template.replace('# "index" = "attributes.index"', '"INDEX" = "attributes.position"'))

    result = import_table(QUARTERLY_EXPORT, "--mapping", template_path)

    assert result.bookings["502"].attributes == {"position": 1}


@pytest.mark.parametrize(
    ("mapping", "message"), [('Date = "dates"', "'dates' is not a role"), ('Dat = "date"', "the column 'dat'")]
)
def test_invalid_mapping_is_rejected(import_table, write_toml, mapping, message):
    result = import_table(QUARTERLY_EXPORT, "--mapping", write_toml(f"[columns]\n{mapping}"), fails=True)

    assert message in result.output


@pytest.mark.parametrize("key", ["", "a long secret"])
def test_mapped_patient_column_is_pseudonymized(import_table, write_toml, monkeypatch, key):
    monkeypatch.setenv("ORCAST_PSEUDONYM_KEY", key)
    rows = "".join(
        f"{case},2023-02-07,07:00,08:00,{mrn}\n" for case, mrn in (("a", "X111"), ("b", "X222"), ("c", "X111"))
    )

    result = import_table(
        CLOCK_HEADER.replace("\n", ",MRN\n") + rows, "--mapping", write_toml('[columns]\nMRN = "patient"')
    )
    first_key, second_key, third_key = (booking.patient_key for booking in result.bookings.values())

    assert first_key == third_key != second_key
    assert "X111" not in result.text


def test_german_locale_export_is_imported(import_table):
    text = "Fallnummer;OP-Datum;Saal;Eingriff;Geplante Dauer;Einschleusung;Ausschleusung;BMI\n"

    result = import_table(
        (text + "9;07.02.23;3;Hüft-TEP;92,5;07.30;09.10;27,125\n").encode("cp1252"), zone="Europe/Berlin"
    )
    booking = result.bookings["9"]

    assert (booking.procedure, booking.scheduled_minutes, booking.attributes) == ("Hüft-TEP", 92.5, {"bmi": 27.125})
    assert result.event_times["9", "room_in"] == "2023-02-07T07:30:00+01:00"


OVERNIGHT_HEADER = "case,date,scheduled start,anesthesia start,wheels in,wheels out\n"
OVERNIGHT_ROWS = "late,2023-02-07,22:00,23:10,23:15,01:05\ndelayed,2023-02-07,23:30,23:58,00:04,01:30\n"


def test_times_after_midnight_are_on_next_day(import_table):
    result = import_table(OVERNIGHT_HEADER + OVERNIGHT_ROWS)

    assert result.event_times["late", "room_out"] == "2023-02-08T01:05:00-06:00"
    assert result.event_times["delayed", "anaesthesia_start"] == "2023-02-07T23:58:00-06:00"
    assert result.event_times["delayed", "room_in"] == "2023-02-08T00:04:00-06:00"


def test_small_backward_step_rejects_row(import_table):
    result = import_table(OVERNIGHT_HEADER + OVERNIGHT_ROWS + "typo,2023-02-07,08:00,08:00,08:05,07:55\n")

    assert "row 4: 'wheels out' is not after 'wheels in'" in result.output


def test_time_column_is_combined_with_its_date_column(import_table):
    result = import_table(
        "case,In Room Date,In Room Time,Out Room Date,Out Room Time\nx,2/17/23,7:05 AM,2/18/23,9:00 AM\n"
    )

    assert list(result.event_times.values()) == ["2023-02-17T07:05:00-06:00", "2023-02-18T09:00:00-06:00"]


@pytest.mark.parametrize(
    ("heading", "cell"),
    [("Duration", "90"), ("Actual duration", "1:30"), ("Duration (hours)", "1.5"), ("OR time", "1h 30m")],
)
def test_duration_only_table_gets_synthetic_times(import_table, heading, cell):
    result = import_table(f"Procedure,Room,{heading}\nHip,1,{cell}\nHip,1,{cell}\nTotal,,180\n")

    assert len(result.bookings) == 2
    for case, booking in result.bookings.items():
        start, stop = (
            record.occurred_at for record in result.records if record.case_id == case and record.kind == "event"
        )
        assert stop - start == timedelta(minutes=90)
        assert booking.documented_at < start
        assert (booking.room, booking.scheduled_minutes) == (None, None)
    assert "synthetic" in result.output


AMBIGUOUS_TABLES = [
    (CLOCK_HEADER + "x,01/03/22,07:00,08:00", "--dates", "day-first", "2022-03-01T07:00:00-06:00"),
    (CLOCK_HEADER + "x,01/03/22,07:00,08:00", "--dates", "month-first", "2022-01-03T07:00:00-06:00"),
    (CLOCK_HEADER + "x,22-01-03,07:00,08:00\ny,22-01-14,07:00,08:00", "--dates", "year-first", "2022-01-03T07:00"),
    (CLOCK_HEADER + "x,13/01/22,07:00,08:00\ny,01/13/22,07:00,08:00", "--dates", "day-first", "2022-01-13T07:00"),
    (CLOCK_HEADER + "x,2022-11-06,01:30,03:00", "--repeated-hour", "first", "2022-11-06T01:30:00-05:00"),
    (CLOCK_HEADER + "x,2022-11-06,01:30,03:00", "--repeated-hour", "second", "2022-11-06T01:30:00-06:00"),
    ("case;date;wheels in;booked minutes\nx;2022-01-03;07:00;1.200", "--decimal", "comma", ":1200.0"),
]


@pytest.mark.parametrize(("text", "option"), [(text, option) for text, option, _, _ in AMBIGUOUS_TABLES])
def test_ambiguous_value_error_names_option(import_table, text, option):
    result = import_table(text, fails=True)

    assert option in result.output


@pytest.mark.parametrize(("text", "option", "choice", "expected"), AMBIGUOUS_TABLES)
def test_option_resolves_ambiguous_value(import_table, text, option, choice, expected):
    result = import_table(text, option, choice)

    assert expected in result.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("procedure,duration\nHip,1.5\nKnee,2", "room_hours"),
        ("case,scheduled start,duration\nx,2022-01-03 07:00,90", "the booked or the actual duration"),
        (CLOCK_HEADER + "x,2022-01-03,11:30,1:15\ny,2022-01-03,8:00,9:00", "AM and PM"),
        ("case,wheels in,wheels in\nx,2022-01-03 07:00,2022-01-03 08:00", "could both be room_in"),
        (CLOCK_HEADER + "x,2022-01-03,7.25,9.25\ny,2022-01-03,7.5,9.25\nz,2022-01-03,7.75,9.25", "not times of day"),
        ("apples,pears\n1,2", "--mapping"),
    ],
)
def test_ambiguous_column_fails_with_reason(import_table, text, message):
    result = import_table(text, fails=True)

    assert message in result.output


def test_milestone_order_disambiguates_repeated_hour(import_table):
    result = import_table(CLOCK_HEADER + "x,2022-11-06,01:40,01:10")

    assert list(result.event_times.values()) == ["2022-11-06T01:40:00-05:00", "2022-11-06T01:10:00-06:00"]


def test_zone_abbreviation_disambiguates_repeated_hour(import_table):
    result = import_table(CLOCK_HEADER + "x,2022-11-06,1:30 AM CST,3:00 AM CST")

    assert result.event_times["x", "room_in"].endswith("01:30:00-06:00")


def test_bare_duration_with_procedure_times_does_not_set_room_out(import_table):
    result = import_table("case,date,wheels in,incision,close,surgery duration\nx,2022-01-14,07:00,07:30,08:30,60")

    assert ("x", "room_out") not in result.event_times


def test_unusable_rows_are_reported_with_reasons(import_table):
    rows = {
        "good,2022-03-14,07:00,08:00": None,
        ",2022-03-14,07:00,08:00": "'case' is empty",
        "a,2022-02-30,07:00,08:00": "'date' has a date that doesn't exist",
        "b,2022-03-14,soon,08:00": "'wheels in' is not a date or time",
        "c,2022-03-13,02:30,04:00": "'wheels in' is in the hour that America/Chicago skips",
        "d,NULL,07:00,08:00": "the row has no date",
        "e,2022-03-14,,": "the row has no times",
        "f,g,2022-03-14,07:00,08:00": "the row has more cells than there are headings",
        "good,2022-03-15,07:00,08:00": "row 3 has the same case id",
        "h,2022-03-14,14:00,09:00": "'wheels out' is earlier",
    }

    result = import_table("Theatre log\n" + CLOCK_HEADER + "\n".join(rows))

    assert list(result.bookings) == ["good"]
    for number, reason in enumerate(list(rows.values())[1:], 4):
        assert f"row {number}: {reason}" in result.output


def test_long_list_of_unusable_rows_is_written_to_file(import_table):
    result = import_table(CLOCK_HEADER + "ok,2022-03-14,07:00,08:00\n" + ",2022-03-14,07:00,08:00\n" * 30)

    assert len(result.path.with_suffix(".unusable.csv").read_text().splitlines()) == 31


def test_rows_per_procedure_merge_into_one_case(import_table):
    rows = "x,Hernia,49505,2022-03-14 07:00,2022-03-14 08:00\nx,Orchiopexy,54640,2022-03-14 07:00,2022-03-14 08:00"

    booking, _, _ = import_table("case,procedure,cpt,wheels in,wheels out\n" + rows).records

    assert (booking.procedure, booking.procedure_codes) == ("Hernia; Orchiopexy", ["49505", "54640"])


def test_booking_time_is_estimated_unless_stated_before_start(import_table):
    result = import_table(
        "case,priority,status,booked at,scheduled start,wheels in\n"
        "night,Elective,Done,,,2022-03-15 00:20\n"
        "emergency,Emergent,Done,,,2022-03-15 14:00\n"
        "stated,Elective,Done,2022-03-01 10:00,,2022-03-15 14:00\n"
        "retrospective,Non-emergent,Done,2022-03-16 10:00,,2022-03-15 14:00\n"
        "cancelled,Elective,Cancelled,,2022-03-15 14:00,\n"
    )

    booking_times = [f"{booking.documented_at:%d %H:%M}" for booking in result.bookings.values()]
    assert booking_times == ["14 23:20", "15 13:00", "01 10:00", "15 00:00", "15 00:00"]


def test_status_column_marks_cancellation(import_table):
    result = import_table(
        "case,status,scheduled start,wheels in\na,Done,,2022-03-15 14:00\nb,Cancelled,2022-03-15 14:00,\n"
    )

    assert [case for case, booking in result.bookings.items() if booking.cancelled] == ["b"]
