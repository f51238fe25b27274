"""Live forecasts of when operating rooms will finish, with calibrated probabilities.

    records = orcast.import_table("last-year.xlsx", timezone="America/Chicago")
    model = orcast.train(records, hold_out=0.2)
    estimates = orcast.predict("tomorrow.csv", model, config="sites.toml").to_pandas()

Each name is imported on first use, so `import orcast` is fast.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orcast.api.evaluation import Report as Report
    from orcast.api.evaluation import evaluate as evaluate
    from orcast.api.planning import plan as plan
    from orcast.api.prediction import predict as predict
    from orcast.api.records import import_table as import_table
    from orcast.api.records import read_records as read_records
    from orcast.api.records import to_table as to_table
    from orcast.api.records import write_records as write_records
    from orcast.api.replay import replay as replay
    from orcast.api.retraining import refresh as refresh
    from orcast.api.review import Review as Review
    from orcast.api.review import review as review
    from orcast.api.scenarios import scenario as scenario
    from orcast.api.training import load_model as load_model
    from orcast.api.training import train as train
    from orcast.common.errors import OrcastError as OrcastError
    from orcast.models.model import Model as Model
    from orcast.sources.records import between as between

_MODULES = {
    "Model": "orcast.models.model",
    "OrcastError": "orcast.common.errors",
    "Report": "orcast.api.evaluation",
    "Review": "orcast.api.review",
    "between": "orcast.sources.records",
    "evaluate": "orcast.api.evaluation",
    "import_table": "orcast.api.records",
    "load_model": "orcast.api.training",
    "plan": "orcast.api.planning",
    "predict": "orcast.api.prediction",
    "read_records": "orcast.api.records",
    "refresh": "orcast.api.retraining",
    "replay": "orcast.api.replay",
    "review": "orcast.api.review",
    "scenario": "orcast.api.scenarios",
    "to_table": "orcast.api.records",
    "train": "orcast.api.training",
    "write_records": "orcast.api.records",
}

if not TYPE_CHECKING:  # Hidden from type checkers, so that they report a misspelt name.
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'orcast' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return __all__
