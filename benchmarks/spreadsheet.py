"""Generates a synthetic case log with a realistic spread of procedures, and no events or vitals."""

import csv
from datetime import date, datetime, time, timedelta
from itertools import islice

import numpy as np

HEADINGS = ["Case ID", "Room", "Service", "Surgeon", "Procedure", "Booked minutes", "Age", "Room in", "Room out"]
ROOM_COUNT = 20
SERVICE_COUNT = 12
SURGEON_COUNT = 144
PROCEDURE_COUNT = 1_200
WORD_COUNT = 500
DAY_MINUTES = 420  # No case starts later than this after the room opens.
TURNOVER_MINUTES = 20


def generate_rows():
    """Yield rows indefinitely. Procedure frequencies follow a power law, and procedure names share words."""
    random = np.random.default_rng(0)
    words = ["".join(random.choice(list("aeioulnrstcmp"), random.integers(4, 11))) for _ in range(WORD_COUNT)]
    word_effects = random.normal(0, 0.3, WORD_COUNT)
    word_indices = random.integers(WORD_COUNT, size=(PROCEDURE_COUNT, 4))
    log_medians = np.log(75) + word_effects[word_indices].sum(axis=1) + random.normal(0, 0.15, PROCEDURE_COUNT)
    log_sigmas = random.uniform(0.2, 0.4, PROCEDURE_COUNT)
    surgeon_effects = random.normal(0, 0.12, SURGEON_COUNT)
    popularity = 1 / np.arange(1, 1 + PROCEDURE_COUNT // SERVICE_COUNT) ** 1.2
    for index in range(10**9):
        day, room = divmod(index, ROOM_COUNT)
        opening = datetime.combine(date(2020, 1, 6) + timedelta(days=day), time(8))
        surgeon = random.integers(SURGEON_COUNT)
        service = surgeon % SERVICE_COUNT
        elapsed_minutes = 0
        while elapsed_minutes < DAY_MINUTES:
            procedure = service + SERVICE_COUNT * random.choice(len(popularity), p=popularity / popularity.sum())
            latent_effect = random.normal(0, 0.15)  # Affects the booked length but no other column.
            minutes = max(
                round(
                    random.lognormal(
                        log_medians[procedure] + surgeon_effects[surgeon] + latent_effect, log_sigmas[procedure]
                    )
                ),
                5,
            )
            booked = 5 * max(round(random.lognormal(log_medians[procedure] + latent_effect, 0.2) / 5), 1)
            name = " ".join(words[word] for word in word_indices[procedure])
            times = [
                f"{opening + timedelta(minutes=offset):%Y-%m-%d %H:%M}"
                for offset in (elapsed_minutes, elapsed_minutes + minutes)
            ]
            team = [f"OR {room}", f"Service {service}", f"Surgeon {surgeon}"]
            yield [f"{index}-{elapsed_minutes}", *team, name, booked, random.integers(18, 90), *times]
            elapsed_minutes += minutes + TURNOVER_MINUTES


def write_training_table(path, row_count):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([HEADINGS, *islice(generate_rows(), row_count)])
