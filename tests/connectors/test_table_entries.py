"""Import of tables with a row per event, reading or dose."""

import pytest


def test_event_names_resolve_to_milestones(import_table, write_toml):
    text = (
        "Log ID,Event,Event Time\n"
        "1,Patient In Room,2023-02-07 07:30\n"
        "1,Anesthesia Start,2023-02-07 07:31\n"
        "1,TQ up,2023-02-07 08:00\n"
        "1,Gone,2023-02-07 09:00\n"
    )

    result = import_table(text, "--mapping", write_toml('[names]\ngone = "room_out"'))

    assert [record.name for record in result.records] == ["room_in", "anaesthesia_start", "TQ up", "room_out"]


def test_documentation_time_defaults_to_event_time(import_table):
    result = import_table(
        "Log ID,Event,Event Time,Entered Time\n"
        "1,Patient In Room,2023-02-07 07:30,2023-02-07 07:34\n"
        "1,Anesthesia Start,2023-02-07 07:31,\n"
    )

    assert [record.documented_at.minute for record in result.records] == [34, 31]


def test_event_log_with_repeated_booking_gives_one_booking(import_table):
    rows = "1,OR 2,Hip,In Room,2023-02-07,23:30\n1,OR 2,Hip,Out of Room,2023-02-07,01:00\n"

    result = import_table("case,room,procedure,event,date,time\n" + rows)

    assert [record.kind for record in result.records] == ["case", "event", "event"]
    assert result.event_times["1", "room_out"] == "2023-02-08T01:00:00-06:00"


def test_simultaneous_readings_form_one_frame(import_table):
    rows = ["Pulse,72,bpm", "Temp,98.6,°F", "BP,120/80,mmHg", "EtCO2,5,kPa", "CVP,7,", "SpO2,0.9,furlongs"]

    result = import_table("case,time,parameter,value,unit\n" + "".join(f"1,2023-02-07 08:00,{row}\n" for row in rows))
    [frame] = result.records

    assert frame.values == {
        "heart_rate": 72,
        "temperature": 37,
        "systolic_pressure": 120,
        "diastolic_pressure": 80,
        "etco2": 37.5,
        "CVP": 7,
    }
    assert "row 7: its unit" in result.output


def test_wide_vitals_table_gives_frame_per_row(import_table):
    result = import_table(
        "case_id,timestamp,HR,Temp (F),Nurse\n1,2023-02-07T08:00:00Z,72,98.6,Quux\n1,2023-02-07T08:01Z,70,,"
    )

    assert [frame.values for frame in result.records] == [{"heart_rate": 72, "temperature": 37}, {"heart_rate": 70}]
    assert result.records[0].occurred_at.isoformat() == "2023-02-07T08:00:00+00:00"


def test_medication_table_gives_doses(import_table):
    result = import_table(
        "case,Medication Name,Taken Time,Dose,Unit,MAR Action\n"
        "1,Sugammadex,2023-02-07 08:00,200,mg,Given\n"
        "1,Propofol,2023-02-07 08:05,12.5 mL/h,,New Bag\n"
    )
    doses = [(record.name, record.dose, record.unit, record.action) for record in result.records]

    assert doses == [("Sugammadex", 200, "mg", "given"), ("Propofol", 12.5, "mL/h", "new bag")]


def test_name_column_with_milestones_gives_events(import_table):
    result = import_table("case_id,name,occurred_at\n1,room_in,2023-02-07 08:00\n1,room_out,2023-02-07 09:00\n")

    assert len(result.event_times) == 2


def test_name_column_with_patient_name_is_not_exposed(import_table):
    text = "case_id,name,occurred_at\n1,Zelda Quux,2023-02-07 08:00\n1,Zelda Quux,2023-02-07 09:00\n"

    result = import_table(text, fails=True)

    assert "Quux" not in result.output


@pytest.mark.parametrize(
    ("header", "message"),
    [("case,time,until,thing\n", "--mapping"), ("case,start,end,thing\n", "most rows repeat a case id")],
)
def test_unrecognized_entry_table_is_not_imported_as_cases(import_table, header, message):
    rows = "".join(f"1,2023-02-07 08:0{minute},2023-02-07 09:00,x\n" for minute in range(9))

    result = import_table(header + rows, fails=True)

    assert message in result.output


def test_two_files_are_joined_by_case_id(import_table):
    times = "case,wheels in,wheels out\n1,2023-02-07 08:00,2023-02-07 09:00"

    booking, *events = import_table([times, "case,procedure,scheduled start\n1,Hip,2023-02-07 07:45"]).records

    assert (booking.procedure, [event.name for event in events]) == ("Hip", ["room_in", "room_out"])
