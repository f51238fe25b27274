"""Measures code accuracy on held-out hospitals, with an optional pretrained encoder and without the slow forest.

python -m benchmarks.codes pairs.csv [--encoder NAME]
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np

from orcast.models.codes.evaluation import build_splits, rank_by_nearest_text
from orcast.models.codes.model import CodeModel, build_coding_examples
from orcast.models.preop.sentence_encoder import SentenceEncoder
from orcast.sources.coded_tables import read_training_cases

# The weight of the encoder's cosine similarity, relative to the code model's log probability.
ENCODER_WEIGHT = 5


def fit_and_rank(training, queries):
    model, _ = CodeModel.fit(build_coding_examples(training, 0), seed=0)
    return model.primary.rank_codes(queries)


def rank_with_encoder(training, queries, rankings, vectors):
    """Return the top codes by encoder similarity alone, and by the code model's ranking reweighted with it."""
    training_vectors = np.array([vectors[case.query.text] for case in training])
    encoder_codes, combined_codes = [], []
    for query, ranking in zip(queries, rankings, strict=True):
        similarity = {}
        for case, cosine in zip(training, (training_vectors @ vectors[query.text]).tolist(), strict=True):
            similarity[case.codes[0]] = max(cosine, similarity.get(case.codes[0], -1))
        encoder_codes.append(max(similarity, key=similarity.get))
        combined_codes.append(max(ranking, key=lambda pair: np.log(pair[1]) + ENCODER_WEIGHT * similarity[pair[0]])[0])
    return {"nearest text by the encoder": encoder_codes, "orcast with the encoder": combined_codes}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path, help="with the columns procedure, code and hospital")
    parser.add_argument("--encoder", help="a pretrained sentence encoder")
    options = parser.parse_args()
    cases = read_training_cases(options.table, None, None, print)
    if options.encoder:
        texts = [case.query.text for case in cases]
        vectors = dict(
            zip(
                texts,
                SentenceEncoder(options.encoder).embed_bookings([{"procedure": text} for text in texts]),
                strict=True,
            )
        )

    hits_by_method = defaultdict(list)
    for split in build_splits(cases, 0)[1]:
        seen_cases = [
            held_out_case.case for held_out_case in split.build_held_out_cases() if held_out_case.training_count
        ]
        queries = [case.query for case in seen_cases]
        rankings = fit_and_rank(split.training, queries)
        rankings_without_hospitals = fit_and_rank([case._replace(hospital=None) for case in split.training], queries)
        top_codes = {
            "orcast": [ranking[0][0] for ranking in rankings],
            "orcast, without hospital labels": [ranking[0][0] for ranking in rankings_without_hospitals],
            "nearest text": [ranking[0] for ranking in rank_by_nearest_text(split.training, queries)],
        }
        if options.encoder:
            top_codes |= rank_with_encoder(split.training, queries, rankings, vectors)
        split_hits = {
            name: [code == case.codes[0] for code, case in zip(codes, seen_cases, strict=True)]
            for name, codes in top_codes.items()
        }
        print(
            seen_cases[0].hospital,
            len(seen_cases),
            json.dumps({name: round(fmean(hits), 3) for name, hits in split_hits.items()}),
            flush=True,
        )
        for name, hits in split_hits.items():
            hits_by_method[name] += hits
    print(
        "all",
        len(hits_by_method["orcast"]),
        json.dumps({name: round(fmean(hits), 3) for name, hits in hits_by_method.items()}),
    )


if __name__ == "__main__":
    main()
