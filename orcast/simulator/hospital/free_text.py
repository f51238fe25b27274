"""Sampling of procedure names, notes and ages, with the variation of manual entry."""

from random import Random

from orcast.simulator.hospital.catalogue import Procedure

# Qualifiers of a procedure name, and their multipliers of the surgical duration.
QUALIFIER_FACTORS = {"revision": 1.45, "complex": 1.3, "extended": 1.25, "limited": 0.75, "simple": 0.85, "redo": 1.4}
REMARKS = (
    "possible biopsy",
    "possible open",
    "with block",
    "exam under anaesthesia",
    "latex allergy",
    "rep to attend",
    "needs c-arm",
    "interpreter",
    "23 hr stay",
    "outpatient",
    "first case pls",
    "with frozen section",
    "cell saver",
    "possible drain",
    "all indicated procedures",
    "special tray",
    "contact precautions",
    "resident case",
)
SIDE_SPELLINGS = {
    "left": ("left", "L", "Lt", "(Left)"),
    "right": ("right", "R", "Rt", "(Right)"),
    "bilateral": ("bilateral", "B/L", "bilat", "(Bilateral)"),
}

DIFFICULT_CASE_NOTES = ("Previous surgery at the same site.", "Dense scarring expected.", "Large lesion on imaging.")
EASY_CASE_NOTES = ("No previous surgery.", "Small, well localised lesion.", "Straightforward anatomy on imaging.")
HISTORY_NOTES = ("Hypertension.", "Type 2 diabetes.", "Ex-smoker.", "No known allergies.", "Sleep apnoea.", "Asthma.")


def sample_procedure_name(
    rng: Random, parts: list[Procedure], side: str | None, qualifier: str | None, *, is_free_text: bool
) -> str:
    """Return the pick-list name of the operation, or a free-text variant if `is_free_text`."""
    if is_free_text:
        return _sample_free_text_name(rng, parts, side, qualifier)
    name = "; ".join(part.name for part in parts)
    if qualifier:
        name = f"{qualifier} {name}"
    return f"{name.upper()} ({side.title()})" if side else name.upper()


def _sample_free_text_name(rng: Random, parts: list[Procedure], side: str | None, qualifier: str | None) -> str:
    separator = rng.choice((" + ", " and ", ", ", "; "))
    words = [separator.join(rng.choice((part.name, part.short)) for part in parts)]
    side_text = rng.choice(SIDE_SPELLINGS[side]) if side else None
    for word in (qualifier, side_text):
        if word:
            insert_index = rng.choice((0, len(words)))
            words.insert(insert_index, word)
    if rng.random() < 0.35:
        words.append(f"{rng.choice(('for', '-', 'dx'))} {parts[0].diagnosis.lower()}")
    name = " ".join(words)
    remark_count = rng.choice((0, 1, 1, 2, 2, 3))
    for remark in rng.sample(REMARKS, remark_count):
        name += rng.choice((", {}", " - {}", " ({})", " {}", " *{}*")).format(remark)
    if rng.random() < 0.5:
        name = name.replace("with ", "w/ ").replace("possible", "poss")
    if rng.random() < 0.25:
        name = _add_typo(rng, name)
    return rng.choice((name, name.upper(), name.lower()))


def _add_typo(rng: Random, name: str) -> str:
    """Delete one character of `name`, or transpose two adjacent ones."""
    index = rng.randrange(len(name) - 1)
    first, second = name[index], name[index + 1]
    return name[:index] + rng.choice((second, second + first)) + name[index + 2 :]


def sample_note(rng: Random, diagnosis: str, difficulty: float) -> str:
    """Return a short clinic note, which is a noisy indicator of `difficulty`."""
    perceived_difficulty = difficulty + rng.gauss(0, 0.8)
    lines = []
    if perceived_difficulty > 0.8:
        lines.append(rng.choice(DIFFICULT_CASE_NOTES))
    elif perceived_difficulty < -0.8:
        lines.append(rng.choice(EASY_CASE_NOTES))
    lines += rng.sample(HISTORY_NOTES, rng.randint(0, 3))
    rng.shuffle(lines)
    return " ".join([f"Referred with {diagnosis.lower()}.", *lines])


def sample_age_value(rng: Random, years: int) -> float | str:
    if rng.random() < 0.85:
        return years
    return rng.choice(("{} years", "{} yo", "{}y", "{}", "{} yrs")).format(years)
