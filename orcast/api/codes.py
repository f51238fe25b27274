"""Trains, applies and evaluates a standalone procedure code model."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from orcast.common.arguments import ProgressCallback
from orcast.common.file_formats import get_table_format
from orcast.common.files import create_atomic_directory, open_atomic_text, validate_replaceable_directory
from orcast.models.codes.model import CodeModel, build_coding_examples, flatten_code_suggestion
from orcast.presentation.results import ResultRow, write_results
from orcast.sources.coded_tables import read_cases, read_training_cases

if TYPE_CHECKING:
    import pyarrow as pa

_MODEL_FILE_STEM = "codes"
_MODEL_FILE_NAME = f"{_MODEL_FILE_STEM}.json"


def train_codes(
    table_path: Path,
    output_path: Path,
    *,
    relative_values: Path | None,
    encoding: str | None,
    seed: int,
    on_progress: ProgressCallback,
) -> None:
    """Train a code model on the table at `table_path`, and save it in the directory `output_path`."""
    validate_replaceable_directory(output_path, _MODEL_FILE_NAME)
    cases = read_training_cases(table_path, relative_values, encoding, on_progress)
    model, _ = CodeModel.fit(build_coding_examples(cases, seed), seed=seed)
    with create_atomic_directory(output_path, _MODEL_FILE_NAME) as model_directory:
        model.save(model_directory / _MODEL_FILE_STEM)
    on_progress(f"Learned {len(model.primary.codes):,} primary codes from {len(cases):,} rows; wrote {output_path}")


def predict_codes(
    table_path: Path, model_directory: Path, output_path: Path, *, code_count: int, encoding: str | None
) -> int:
    """Write the `code_count` most probable codes for each row of `table_path`. Return the row count."""
    get_table_format(output_path)
    model = CodeModel.load(model_directory / _MODEL_FILE_STEM)
    cases = read_cases(table_path, ["procedure"], encoding)
    queries = [case.query for case in cases]
    lines = []
    for case, suggestions in zip(
        cases, model.suggest_codes(queries, model.primary.rank_codes(queries), code_count), strict=True
    ):
        line: ResultRow = {"row": case.row}
        if case.case_id:
            line["case_id"] = case.case_id
        lines.append(line | suggestions)

    def build_table() -> "pa.Table":
        import pyarrow as pa

        rows = [
            {
                "row": case.row,
                "case_id": case.case_id,
                "procedure": case.query.text,
                **flatten_code_suggestion(line, code_count),
            }
            for case, line in zip(cases, lines, strict=True)
        ]
        return pa.Table.from_pylist(rows)

    write_results(output_path, lines, build_table, sheet="Codes")
    return len(lines)


def evaluate_codes(
    table_path: Path,
    output_path: Path | None,
    *,
    relative_values: Path | None,
    encoding: str | None,
    seed: int,
    on_progress: ProgressCallback,
) -> str:
    """Return the model's and the baselines' scores as a text table, and save them as JSON if `output_path` is set."""
    from orcast.models.codes.evaluation import evaluate_coding, format_evaluation

    scores = evaluate_coding(read_training_cases(table_path, relative_values, encoding, on_progress), seed)
    if output_path:
        with open_atomic_text(output_path, private=True) as file:
            json.dump(scores, file, indent=1)
    return format_evaluation(scores)
