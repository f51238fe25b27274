import csv
import json

import numpy as np
import pandas as pd
import pytest

from orcast.models.codes import evaluation
from orcast.models.codes.evaluation import CodingSplit, score_rankings
from orcast.models.codes.model import CodedCase, CodeModel, build_coding_examples
from orcast.models.codes.queries import CodeQuery

ONE_ROW_PER_CODE_TABLE = (
    "procedure,code\nAppendectomy,0047\nTotal hip replacement,81.51\nCataract extraction,=C1\nTonsillectomy,T\n"
)
MULTI_CODE_TABLE = "procedure,code\n" + "bypass with vein harvest,A; B\nbypass,B\nbiopsy,C\n" * 20
MULTI_CODE_QUERIES = "procedure\nbypass with vein harvest\nbypass\n"


def make_coded_case(text, *codes, minutes=None, **context):
    return CodedCase(0, None, None, CodeQuery(text, context), list(codes), minutes)


@pytest.fixture(scope="module")
def train_and_predict(orcast, tmp_path_factory):
    def run_commands(training_table, query_table, *options, out="out.jsonl"):
        directory = tmp_path_factory.mktemp("codes")
        (directory / "train.csv").write_text(training_table)
        (directory / "queries.csv").write_text(query_table)
        orcast("codes", "train", directory / "train.csv", "--out", directory / "model", *options)
        orcast("codes", "predict", directory / "queries.csv", "--model", directory / "model", "--out", directory / out)
        lines = (directory / out).read_text().splitlines()
        return list(csv.DictReader(lines) if out.endswith(".csv") else map(json.loads, lines))

    return run_commands


@pytest.fixture(scope="module")
def predictions(train_and_predict):
    return train_and_predict(ONE_ROW_PER_CODE_TABLE, "procedure,case_id\nappendectomy,a\nHIP REPLACMENT,b\nzzz,c\n,d\n")


@pytest.fixture(scope="module")
def relative_value_predictions(train_and_predict, tmp_path_factory):
    values_path = tmp_path_factory.mktemp("values") / "values.csv"
    values_path.write_text("code,value\nA,1.5\nB,20\n")
    return train_and_predict(MULTI_CODE_TABLE, MULTI_CODE_QUERIES, "--relative-values", values_path)


@pytest.fixture(scope="module")
def ranker():
    rng = np.random.default_rng(0)
    ages = rng.choice([4, 6, 30, 45], 150)
    cases = [make_coded_case("tonsils", "child" if age < 12 else "adult", age=float(age)) for age in ages]
    cases += [make_coded_case("hernia", surgeon * 2, surgeon=surgeon) for surgeon in "ab" * 75]
    cases += [make_coded_case("scope", *rng.choice(["x", "y"], 1, p=[0.7, 0.3]).tolist()) for _ in range(400)]
    cases += [make_coded_case("", name, note=f"booked for {name} surgery") for name in ("knee", "eye") * 30]
    return CodeModel.fit(build_coding_examples(cases, 0), seed=0)[0].primary


@pytest.fixture
def ranking_metrics():
    training_cases = [make_coded_case("", "100", minutes=60)] * 4 + [
        make_coded_case("", "105", minutes=90),
        make_coded_case("", "300", minutes=200),
    ]
    test_cases = [
        make_coded_case("", "100"),
        make_coded_case("", "100", "300"),
        make_coded_case("", "105"),
        make_coded_case("", "999"),
    ]
    rankings = [["100"], ["300", "100"], ["100"], ["100"]]
    return score_rankings(rankings, CodingSplit(training_cases, test_cases).build_held_out_cases())


def test_output_has_one_line_per_query(predictions):
    assert [prediction["case_id"] for prediction in predictions] == ["a", "b", "c", "d"]


def test_code_is_learned_from_single_example(predictions):
    assert [prediction["codes"][0]["code"] for prediction in predictions[:2]] == ["0047", "81.51"]


def test_unknown_text_gets_low_probability(predictions):
    assert predictions[0]["codes"][0]["probability"] > 0.5 > predictions[2]["codes"][0]["probability"]


def test_probabilities_form_descending_subdistribution(predictions):
    for prediction in predictions:
        probabilities = [candidate["probability"] for candidate in prediction["codes"]]
        assert probabilities == sorted(probabilities, reverse=True)
        assert 0 <= sum(probabilities) <= 1


def test_training_accepts_single_row_table(train_and_predict):
    [prediction] = train_and_predict("procedure,code\nx,1\n", "procedure\nx\n")

    assert prediction["codes"][0]["code"] == "1"


def test_csv_output_escapes_formulas(train_and_predict):
    [row] = train_and_predict(ONE_ROW_PER_CODE_TABLE, "procedure\ncataract\n", out="out.csv")

    assert row["code_1"] == "'=C1"


def test_primary_code_has_highest_relative_value(relative_value_predictions):
    assert relative_value_predictions[0]["codes"][0]["code"] == "B"


def test_secondary_code_is_suggested_only_for_matching_text(relative_value_predictions):
    with_harvest, without_harvest = relative_value_predictions

    assert with_harvest["secondary_codes"][0]["code"] == "A"
    assert without_harvest["secondary_codes"] == []


def test_primary_code_is_first_listed_without_relative_values(train_and_predict):
    predictions = train_and_predict(MULTI_CODE_TABLE, MULTI_CODE_QUERIES)

    assert predictions[0]["codes"][0]["code"] == "A"


@pytest.mark.parametrize(
    ("text", "context", "expected_code"),
    [
        ("tonsils", {"age": 5.0}, "child"),
        ("tonsils", {"age": 40.0}, "adult"),
        ("hernia", {"surgeon": "b"}, "bb"),
        ("", {"note": "the knee"}, "knee"),
    ],
)
def test_context_disambiguates_text(ranker, text, context, expected_code):
    [[(top_code, _), *_]] = ranker.rank_codes([CodeQuery(text, context)])

    assert top_code == expected_code


def test_ambiguous_text_probability_matches_training_frequency(ranker):
    [ranking] = ranker.rank_codes([CodeQuery("scope")])

    assert ranking[0] == ("x", pytest.approx(0.7, abs=0.08))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("procedure,cost\nx,1\n", "one column headed 'code'"),
        ("procedure,code\nx,\n", "no row has a code"),
        ("procedure,code\nx,1\ny,2\nhip, left,3\n", "row 4: more cells"),
        ("procedure,code,scheduled_minutes\nx,1,90 m\n", "row 2: scheduled_minutes is not a number"),
    ],
)
def test_invalid_table_is_rejected_with_cause(orcast, tmp_path, table, message):
    (tmp_path / "invalid.csv").write_text(table)

    output = orcast("codes", "train", tmp_path / "invalid.csv", "--out", tmp_path / "model", fails=True).output

    assert message in output
    assert not (tmp_path / "model").exists()


def test_primary_accuracy_is_computed_per_filter(ranking_metrics):
    expected = {"all": [1 / 4, 2 / 4], "seen": [1 / 3, 2 / 3], "F1": [2 / 4, 3 / 4], "F2": [0.5, 1], "F1F2": [0.5, 1]}

    assert ranking_metrics["primary"] == expected


def test_any_code_accuracy_accepts_secondary_codes(ranking_metrics):
    assert ranking_metrics["any"]["all"] == [0.5, 0.5]


def test_wrong_code_cost_is_mean_difference_of_median_minutes(ranking_metrics):
    assert ranking_metrics["minutes_per_wrong_code"] == (140 + 30) / 2


def test_class_weight_scales_misspelt_word_by_similarity():
    frequency = {"hip": 1, "replacement": 0.5}
    importance = {"hip": 2, "replacement": 4}

    weight = evaluation.compute_class_weight(["hip", "replacment", "zzz"], frequency, importance)

    assert weight == pytest.approx(2 + 10 / 11 * 0.5 * 4)


@pytest.mark.reference
def test_model_outperforms_baselines_on_held_out_hospitals(orcast, reference_data, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "TREE_COUNT", 3)
    pairs = pd.read_csv(reference_data / "procedure_codes/pairs.csv", dtype=str)
    # Use one code range at the three largest hospitals to keep the test fast.
    pairs = pairs[pairs.hospital.isin(pairs.hospital.value_counts().index[:3]) & (pairs.code < "37000")]
    pairs.to_csv(tmp_path / "pairs.csv", index=False)

    orcast("codes", "evaluate", tmp_path / "pairs.csv", "--out", tmp_path / "r.json")

    metrics = json.loads((tmp_path / "r.json").read_text())
    top_1_accuracy = {name: method_metrics["primary"]["seen"][0] for name, method_metrics in metrics["methods"].items()}
    assert (metrics["split"], metrics["test_rows"]["all"]) == ("hospital", len(pairs))
    assert top_1_accuracy["orcast"] > max(top_1_accuracy["forest"], top_1_accuracy["nearest text"]) + 0.03
