import sys

import numpy as np
import pytest

from orcast.common.errors import OrcastError
from orcast.models.preop.pipeline import PreopModel
from orcast.models.preop.sentence_encoder import SentenceEncoder
from tests.models.preop.synthetic_clinic import fit_preop, generate_cases, make_booking

# Neither text occurs in training, so only the pretrained encoder can distinguish them.
UNSEEN_TEXT_BOOKINGS = [make_booking(procedure=text) for text in ("zzz", "qqq qq q")]


@pytest.fixture(scope="module")
def encoder():
    return SentenceEncoder("sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture(scope="module")
def preop(encoder):
    return fit_preop(generate_cases(60, 1), encoder=encoder)[0]


@pytest.mark.downloads
def test_synonyms_have_similar_embeddings(encoder):
    rows = [{"procedure": text} for text in ("nephrectomy", "kidney removal", "cataract")]

    reference, synonym, unrelated = encoder.embed_bookings(rows)

    assert reference @ synonym > reference @ unrelated + 0.1


@pytest.mark.downloads
def test_pretrained_embeddings_affect_estimates(preop):
    assert not np.allclose(*preop.predict(UNSEEN_TEXT_BOOKINGS).quantiles, rtol=1e-7)


@pytest.mark.downloads
def test_saved_model_includes_encoder(preop, tmp_path):
    preop.save(tmp_path)

    quantiles = PreopModel.load(tmp_path).predict(UNSEEN_TEXT_BOOKINGS[:1]).quantiles[0]

    assert quantiles == pytest.approx(preop.predict(UNSEEN_TEXT_BOOKINGS).quantiles[0], abs=1e-9)


def test_missing_dependency_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)

    with pytest.raises(OrcastError, match=r"orcast\[encoder\]"):
        SentenceEncoder("any")
