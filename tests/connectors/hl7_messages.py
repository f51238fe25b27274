"""Builders of HL7 test messages, and an encoder from records to messages."""

from itertools import count

from orcast.connectors.hl7.terminology import SIGNAL_SOURCES

PATIENT_SEGMENT = "PID|1||998877^^^HOSP^MR||Quux^Zelda||19610405|F"
SENSITIVE_VALUES = ("998877", "Quux", "Zelda", "19610405", "Blarg")
_CONTROL_IDS = count(1)
_CODES_BY_SIGNAL = {signal: code for code, (signal, rank) in reversed(SIGNAL_SOURCES.items())}
_ESCAPES = str.maketrans({"|": "\\F\\", "^": "\\S\\", "&": "\\T\\", "~": "\\R\\"})
_OBSERVED_FIELDS = ("note", "anaesthesia_type", "last_case")


def make_segment(name, **fields):
    """Build a segment whose field N is the keyword `fN`, as in `make_segment("SCH", f2="c1")`."""
    values = {int(key[1:]): "" if value is None else str(value) for key, value in fields.items()}
    return "|".join([name, *(values.get(number, "") for number in range(1, max(values, default=0) + 1))])


def make_message(kind, time, *segments, header_suffix=""):
    """Build a message of type `kind`. `time` is MSH-7, or a time of day (hhmm or hhmmss) on 2027-03-02."""
    time = f"20270302{time}" if len(time) <= 6 else time
    header = f"MSH|^~\\&|OPS|HOSP|ORCAST||{time}||{kind}|{next(_CONTROL_IDS)}|P|2.5.1{header_suffix}"
    return "\r".join([header, *segments]) + "\r"


def make_siu(event, time, *segments, case="c1", **schedule):
    return make_message(f"SIU^{event}", time, make_segment("SCH", **{"f2": case} | schedule), *segments)


def make_booking_message(case="c1", room="OR^OR 4", time="0600", patient=PATIENT_SEGMENT):
    resources = ["AIS|1||47562^Lap chole^CPT", f"AIL|1||{room}", "AIP|1||s17^Blarg^Ida|SURG^Surgeon"]
    return make_siu("S12", time, "TQ1|||||||202703020800|202703020930", patient, *resources, case=case)


def make_pid(number):
    return PATIENT_SEGMENT.replace("998877^^^HOSP^MR", number if "^" in number else f"{number}^^^HOSP^MR")


def make_milestone_message(name, occurred, time=None, case="c1", status="F"):
    return make_siu("S14", time or occurred, f"OBX|1|DTM|{name}||20270302{occurred}||||||{status}", case=case)


def make_oru_milestone(name, occurred, time=None, status="F", **oru_options):
    """Build a milestone as an anaesthesia system sends it: with a room and a patient, but no case id."""
    return make_oru(time or occurred, f"OBX|1|DTM|{name}||20270302{occurred}||||||{status}", **oru_options)


def make_obx(code="147842^MDC_ECG_HEART_RATE^MDC", value=72, unit="", **fields):
    return make_segment("OBX", **{"f1": 1, "f2": "NM", "f3": code, "f5": value, "f6": unit, "f11": "R"} | fields)


def make_oru(time, *readings, room="OR^OR 4^1", patient=PATIENT_SEGMENT):
    return make_message(
        "ORU^R01", time, patient, f"PV1||I|{room}", f"OBR|1||||||20270302{time}", *readings or [make_obx()]
    )


def make_ras(time, room="OR^OR 4", order="o1", patient=PATIENT_SEGMENT, **fields):
    rxa_fields = {"f1": 0, "f2": 1, "f3": f"20270302{time}", "f5": "1^sugammadex", "f6": 200, "f7": "mg"} | fields
    return make_message(
        "RAS^O17", time, patient, f"PV1||I|{room}", f"ORC|RE|{order}", make_segment("RXA", **rxa_fields)
    )


def encode_feed(records):
    """Return the messages that encode `records`, and the `[hl7]` settings text needed to import them."""
    records = sorted(records, key=lambda record: record.documented_at)
    rooms = {}
    messages = []
    for record in records:
        if record.kind == "case":
            rooms[record.case_id] = record.room
        kind, *segments = _ENCODERS[record.kind](record)
        visit = [] if record.kind == "case" else [f"PV1||I|^{rooms[record.case_id]}"]
        ordered_segments = [*segments, *visit] if kind.startswith("SIU") else [*visit, *segments]
        messages.append(
            make_message(
                kind, _format_time(record.documented_at), make_pid(f"998877-{record.case_id}"), *ordered_segments
            )
        )
    return messages, _build_settings(records)


def _build_settings(records):
    attributes = {name for record in records if record.kind == "case" for name in record.attributes}
    tables = {
        "events": {record.name: record.name for record in records if record.kind == "event"},
        "fields": {name: name for name in _OBSERVED_FIELDS} | {name: f"attributes.{name}" for name in attributes},
    }
    lines = []
    for table, names in tables.items():
        lines.append(f"[hl7.{table}]\n")
        lines += [f'{sender_name} = "{mapped_name}"\n' for sender_name, mapped_name in names.items()]
    return "".join(lines)


def _format_time(time):
    return time and f"{time:%Y%m%d%H%M%S%z}"


def _escape_text(value):
    return '""' if value is None else str(value).translate(_ESCAPES)


def _encode_case(record):
    code, *other_codes = record.procedure_codes or [""]
    observations = {name: getattr(record, name) for name in _OBSERVED_FIELDS} | record.attributes
    priority = {"elective": "R", "urgent": "A", "emergency": "S"}.get(record.urgency)
    return [
        "SIU^S15" if record.cancelled else "SIU^S12",
        make_segment("SCH", f2=record.case_id, f9=_escape_text(record.scheduled_minutes), f10="min"),
        make_segment("TQ1", f7=_format_time(record.scheduled_start) or '""', f9=priority),
        make_segment("PV1", f10=_escape_text(record.service)),
        make_segment("DG1", f4=_escape_text(record.diagnosis)),
        *(make_segment("OBX", f2="ST", f3=name, f5=_escape_text(value)) for name, value in observations.items()),
        make_segment("AIS", f3=f"{code}^{_escape_text(record.procedure)}"),
        *(make_segment("AIS", f3=other) for other in other_codes),
        make_segment("AIL", f3=f"^{record.room}" if record.room else '""'),
        make_segment("AIP", f3=_escape_text(record.surgeon), f4="Surgeon"),
        make_segment("AIP", f3=_escape_text(record.anaesthetist), f4="Anesthesiologist"),
    ]


def _encode_event(record):
    status = "D" if record.retracted else "F"
    observation = make_segment(
        "OBX", f2="DTM", f3=record.name, f4=record.id, f5=_format_time(record.occurred_at), f11=status
    )
    return ["SIU^S14", make_segment("SCH", f2=record.case_id), observation]


def _encode_vitals(record):
    readings = [make_obx(_CODES_BY_SIGNAL[signal], value) for signal, value in record.values.items()]
    return ["ORU^R01", make_segment("OBR", f7=_format_time(record.occurred_at)), *readings]


def _encode_medication(record):
    rxa_fields = {"f3": _format_time(record.occurred_at), "f5": f"^{record.name}", "f6": record.dose, "f7": record.unit}
    action = "D" if record.retracted else "U"
    return [
        "RAS^O17",
        f"ORC|RE|{record.case_id}-{record.id}",
        make_segment("RXA", **rxa_fields, f9=record.action, f21=action),
    ]


_ENCODERS = {"case": _encode_case, "event": _encode_event, "vitals": _encode_vitals, "medication": _encode_medication}
