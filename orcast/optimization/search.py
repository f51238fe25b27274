"""Beam search for the sequence of moves that saves the most overtime."""

from collections.abc import Iterable, Iterator
from itertools import islice
from operator import attrgetter

from orcast.optimization.candidates import find_candidate_moves
from orcast.optimization.moves import Move, MoveEvaluation, evaluate_move, find_constraint_violation
from orcast.optimization.problem import SiteSchedule

# Greedy search can miss the best sequence, so several are kept at each depth.
_BEAM_WIDTH = 8
_MAX_SIMULATED_MOVES = 16
# With more waiting cases, good moves rarely compete for a room, so the search is greedy.
_MAX_BEAM_SEARCH_CASES = 250
# The cost is quadratic in cases, so a larger site is searched only in its earliest and latest rooms.
_MAX_SEARCH_ROOMS = 120

_MoveSequence = tuple[MoveEvaluation, ...]


def find_best_moves(site_schedule: SiteSchedule, max_moves: int, min_saving_minutes: float) -> list[MoveEvaluation]:
    """Search for the best sequence of feasible moves.

    Args:
        site_schedule: The initial schedule.
        max_moves: The maximum length of the sequence.
        min_saving_minutes: The minimum saving of each move, given the moves before it.

    Returns:
        The moves in order, or an empty list if none qualifies.
    """
    beam_width = _BEAM_WIDTH if len(site_schedule.case_positions) <= _MAX_BEAM_SEARCH_CASES else 1
    rooms = _select_search_rooms(site_schedule)
    best_sequence: _MoveSequence = ()
    beam = [best_sequence]
    for _ in range(max_moves):
        extensions: dict[frozenset[Move], _MoveSequence] = {}
        for sequence in beam:
            current_schedule = sequence[-1].after if sequence else site_schedule
            moves = find_candidate_moves(current_schedule, rooms, _MAX_SIMULATED_MOVES)
            for evaluation in islice(select_beneficial_moves(current_schedule, moves, min_saving_minutes), beam_width):
                # Permutations of the same moves are duplicates.
                extensions.setdefault(frozenset(item.move for item in (*sequence, evaluation)), (*sequence, evaluation))
        beam = sorted(extensions.values(), key=_sum_savings, reverse=True)[:beam_width]
        if not beam:
            break
        # A longer sequence must beat the best shorter one by `min_saving_minutes`.
        if _sum_savings(beam[0]) >= _sum_savings(best_sequence) + min_saving_minutes:
            best_sequence = beam[0]
    return list(best_sequence)


def _select_search_rooms(site_schedule: SiteSchedule) -> list[str]:
    room_names = [name for name, room in site_schedule.rooms.items() if room.is_in_use]
    if len(room_names) <= _MAX_SEARCH_ROOMS:
        return room_names
    room_names.sort(
        key=lambda name: site_schedule.simulate_room(name).end_times.mean() - site_schedule.rooms[name].overtime_start
    )
    return room_names[: _MAX_SEARCH_ROOMS // 2] + room_names[-_MAX_SEARCH_ROOMS // 2 :]


def select_beneficial_moves(
    site_schedule: SiteSchedule, moves: Iterable[Move], min_saving_minutes: float
) -> Iterator[MoveEvaluation]:
    """Evaluate each of `moves` independently, and yield the feasible ones that save at least `min_saving_minutes`.

    They come in descending order of score. Feasibility is checked lazily, since it can forecast many other rooms.

    The saving must hold both in the rooms' forecasts and if the queues run as given, so that no move is recommended
    only because it would leave less time for add-ons.
    """
    evaluations = [
        evaluation
        for evaluation in (evaluate_move(site_schedule, move) for move in moves)
        if evaluation.queue_saving_minutes >= min_saving_minutes and evaluation.saving_minutes >= min_saving_minutes
    ]
    for evaluation in sorted(evaluations, key=attrgetter("score"), reverse=True):
        if find_constraint_violation(evaluation) is None:
            yield evaluation


def _sum_savings(sequence: _MoveSequence) -> float:
    return sum(evaluation.score for evaluation in sequence)
