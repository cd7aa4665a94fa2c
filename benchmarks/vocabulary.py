"""The AUROC that a model loses when it learned from one ICD revision and scores patients coded in the other.

    python -m benchmarks.vocabulary [--data DIRECTORY] [--sources ...] [--questions ...] [--models ...] [--splits N]
    python -m benchmarks.vocabulary --transition

By default, the same test patients are scored twice. Each patient's code is recoded at random: to any complete code
below it, then to any of that code's alternatives in the General Equivalence Mapping. The product's weights play no
part in that. With --transition, nothing is recoded: models learn from MEPS panels that were coded in ICD-9, and score
the panel that was coded in ICD-10. "Unmapped" is the same model when the other revision's codes are all unknown.
"""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks.accuracy import print_table
from benchmarks.real import MEPS_QUESTIONS, load_question
from mehpan_ray.data.codes.icd_tables import find_descendants, get_category, get_icd_system, list_ancestors, load_gem
from mehpan_ray.data.cohort.splits import make_splits
from mehpan_ray.data.load import load_cohort
from mehpan_ray.data.packed import Cohort, Histories
from mehpan_ray.models.fit import fit_model
from mehpan_ray.models.predictor import Predictor

SOURCES = "meps_3_characters", "meps_full_length", "simulated_full_length"
MODELS = "logistic", "lightgbm", "random_forest", "svm", "r_mehpan", "c_mehpan_sum", "mehpan_plus"
_TRAIN_PANELS = 7, 11, 15
_TEST_PANELS = {"ICD-9": 19, "ICD-10": 21}
_SIMULATED_COHORT = "simulated:8000"
Recoder = Callable[[str, np.random.Generator], str]


@cache
def _list_gem_sources(system: str) -> list[str]:
    return sorted(load_gem(system))


def draw_complete_code(token: str, rng: np.random.Generator) -> str:
    """Return any complete code below `token`, or below its nearest ancestor that has any."""
    if system := get_icd_system(token):
        sources = _list_gem_sources(system)
        for prefix in list_ancestors(token):
            if codes := sources[find_descendants(sources, prefix)]:
                return codes[rng.integers(len(codes))]
    return token


def draw_equivalent(token: str, rng: np.random.Generator, *, truncate: bool = False) -> str:
    code, system = draw_complete_code(token, rng), get_icd_system(token)
    alternatives = load_gem(system).get(code) if system else None
    equivalent = alternatives[rng.integers(len(alternatives))] if alternatives else f"~{token}"
    return get_category(equivalent) if truncate and alternatives else equivalent


def recode_diagnoses(histories: Histories, recode: Recoder) -> Histories:
    """Call `recode` once for each code of each patient."""
    events, rng = histories["diagnoses"], np.random.default_rng(0)
    patient, tokens = np.repeat(np.arange(len(histories)), events.lengths), events.vocabulary.tolist()
    pairs, pair_index = np.unique(patient * len(tokens) + events.code, return_inverse=True)
    vocabulary, code = np.unique([recode(tokens[index], rng) for index in pairs % len(tokens)], return_inverse=True)
    events = replace(events, code=code[pair_index].astype(np.int32), vocabulary=vocabulary)
    events = events.select_events(events.offsets, np.lexsort((events.kind, events.code, -events.days, patient)))
    return Histories(histories.static_features, **histories.events_by_table | {"diagnoses": events})


def hide_diagnoses(histories: Histories) -> Histories:
    """Respell the diagnoses so that they belong to no code system."""
    events = replace(histories["diagnoses"], vocabulary=np.char.add("~", histories["diagnoses"].vocabulary))
    return Histories(histories.static_features, **histories.events_by_table | {"diagnoses": events})


def compute_auroc(predictor: Predictor, cohort: Cohort, histories: Histories, rows: np.ndarray) -> float:
    rows = rows[~cohort.outcomes.is_censored[rows]]
    return float(roc_auc_score(cohort.outcomes.is_case[rows], predictor.compute_logit(histories, rows)))


def generate_codings(source: str, options: argparse.Namespace) -> Iterator[tuple[Cohort, dict[str, Histories]]]:
    """Yield each cohort of `source`, with its histories in each revision."""
    if source == "simulated_full_length":
        cohort = load_cohort(_SIMULATED_COHORT)
        yield cohort, {"ICD-9": recode_diagnoses(cohort.histories, draw_equivalent), "ICD-10": cohort.histories}
        return
    truncate = source == "meps_3_characters"
    for question in options.questions:
        cohort = load_question(options.data, question, [*_TRAIN_PANELS, _TEST_PANELS["ICD-9"]])
        icd9 = cohort.histories if truncate else recode_diagnoses(cohort.histories, draw_complete_code)
        yield cohort, {"ICD-9": icd9, "ICD-10": recode_diagnoses(icd9, partial(draw_equivalent, truncate=truncate))}


def measure_recoding(options: argparse.Namespace) -> None:
    results = []
    for source in options.sources:
        for cohort, codings in generate_codings(source, options):
            splits = make_splits(cohort, splits=options.splits)
            for learned, scored in (("ICD-9", "ICD-10"), ("ICD-10", "ICD-9")):
                variants = codings[learned], codings[scored], hide_diagnoses(codings[scored])
                for model in options.models:
                    for seed, fold in enumerate(splits.fits[name] for name in splits.tested_names):
                        predictor = fit_model(model, {}, codings[learned], cohort.outcomes, fold, seed=seed).predictor
                        own, mapped, unmapped = (compute_auroc(predictor, cohort, x, fold.test) for x in variants)
                        results.append((model, f"{source}, {learned} to {scored}", own, own - mapped, own - unmapped))
                        print(f"{model}, {source}, from {learned}: {own:.4f} to {mapped:.4f}", file=sys.stderr)
    titles = "AUROC in the revision that the model learned from", "AUROC lost in the other", "AUROC lost, unmapped"
    table = pd.DataFrame(results, columns=["model", "case", *titles])
    for title in titles:
        print_table(title, table.pivot_table(title, "case", "model", sort=False), 4)


def measure_transition(options: argparse.Namespace) -> None:
    results = []
    for question in options.questions:
        cohort = load_question(options.data, question, _TRAIN_PANELS)
        tests = {}
        for system, panel in _TEST_PANELS.items():
            test_cohort = load_question(options.data, question, [panel])
            tests[f"panel {panel}, {system}"] = test_cohort, test_cohort.histories
            print(f"{question}, panel {panel}: {test_cohort.outcomes.is_case.sum()} cases", flush=True)
        tests[f"panel {panel}, unmapped"] = test_cohort, hide_diagnoses(test_cohort.histories)
        splits = make_splits(cohort, splits=options.splits)
        for model in options.models:
            for seed, fold in enumerate(splits.fits[name] for name in splits.tested_names):
                predictor = fit_model(model, {}, cohort.histories, cohort.outcomes, fold, seed=seed).predictor
                for name, (test_cohort, histories) in tests.items():
                    auroc = compute_auroc(predictor, test_cohort, histories, np.arange(len(histories)))
                    results.append((model, name, auroc))
    table = pd.DataFrame(results, columns=["model", "test", "auroc"]).pivot_table("auroc", "test", "model", sort=False)
    print_table("AUROC of models that learned from ICD-9, averaged over the questions", table, 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    default_directory = os.environ.get("MEHPAN_SAMPLE_DATA")
    parser.add_argument("--data", type=Path, default=default_directory, required=default_directory is None)
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=SOURCES)
    parser.add_argument("--questions", nargs="+", choices=MEPS_QUESTIONS, default=["vascular", "copd", "kidney"])
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--transition", action="store_true")
    options = parser.parse_args()
    (measure_transition if options.transition else measure_recoding)(options)


if __name__ == "__main__":
    main()
