"""Implements the board's planner from a model and the upcoming bookings."""

import tempfile
from collections.abc import Callable, Iterable, Mapping
from datetime import date
from pathlib import Path

from orcast.board.imports.mappings import get_mapping_path
from orcast.board.imports.preview import format_page_error
from orcast.board.planning.planner import UploadedSchedule
from orcast.charts.chart import END_OF_TIME, Chart, build_charts
from orcast.common.errors import OrcastError
from orcast.config.import_config import ImportConfig
from orcast.config.sites import Site
from orcast.models.model import Model
from orcast.models.rooms.room_model import RoomModel
from orcast.optimization.problem import SchedulingProblem
from orcast.optimization.problem_builder import build_problem
from orcast.schemas.records import CaseRecord
from orcast.sources.loading import load_model_expectations
from orcast.sources.scheduling import read_scheduling_problem
from orcast.sources.tables import TableOptions

_MAX_EXTENSION_LENGTH = 10


class ModelPlanner:
    """The board's `Planner`.

    Args:
        sites: The sites by name.
        get_model: Returns the current model.
        get_bookings: Returns the current upcoming bookings.
    """

    def __init__(
        self,
        sites: Mapping[str, Site],
        get_model: Callable[[], Model],
        get_bookings: Callable[[], Iterable[CaseRecord]],
    ) -> None:
        self._sites = sites
        self._get_model = get_model
        self._get_bookings = get_bookings
        self._chart_cache: tuple[list[CaseRecord], list[Chart]] = [], []

    def get_site_parameters(self) -> RoomModel:
        return self._get_model().habits

    def get_import_config(self) -> ImportConfig:
        return load_model_expectations(self._get_model()).build_import_config()

    def predict_duration_quantiles(self, booking: CaseRecord) -> list[float]:
        quantiles: list[float] = self._get_model().predict_durations([booking])[0].tolist()
        return quantiles

    def is_out_of_distribution(self, booking: CaseRecord) -> bool:
        return bool(self._get_model().detect_out_of_distribution([booking])[0])

    def build_problem_from_bookings(self, site: str, day: date) -> SchedulingProblem:
        return build_problem(self._get_scheduled_charts(), self._get_model(), site, self._sites[site], day)

    def _get_scheduled_charts(self) -> list[Chart]:
        """Return the upcoming bookings' charts. They are cached, since one request can plan each of 14 days."""
        bookings = list(self._get_bookings())
        cached_bookings, charts = self._chart_cache
        if bookings != cached_bookings:
            # A booking with no start time is one of today's add-ons.
            charts = [
                chart
                for chart in build_charts(bookings).values()
                if (booking := chart.get_booking(END_OF_TIME)) and booking.scheduled_start
            ]
            self._chart_cache = bookings, charts
        return charts

    def build_problem_from_upload(
        self, site: str, day: date | None, upload: UploadedSchedule
    ) -> tuple[SchedulingProblem, list[str]]:
        warnings: list[str] = []
        mapping_path = get_mapping_path(site, "bookings")
        options = TableOptions(
            site=site, dates=upload.date_order, mapping=mapping_path if mapping_path.exists() else None
        )
        with tempfile.TemporaryDirectory() as directory:
            # Only the sanitised extension of the uploaded name is used.
            extension = "".join(filter(str.isalnum, Path(upload.file_name).suffix))[:_MAX_EXTENSION_LENGTH]
            path = Path(directory, f"list.{extension}")
            path.write_bytes(upload.content)

            def restore_file_name(text: str) -> str:
                return text.replace(str(path), path.name).replace(path.name, upload.file_name)

            try:
                problem = read_scheduling_problem(
                    path, self._get_model(), self._sites, day, None, warnings.append, options
                )
            except OrcastError as error:
                raise OrcastError(restore_file_name(format_page_error(error))) from None
        return problem, [restore_file_name(warning) for warning in warnings]
