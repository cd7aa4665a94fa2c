"""The methods text, written from a run's settings."""

from typing import NamedTuple

from mehpan_ray.data.cohort.censoring import MAX_WEIGHT
from mehpan_ray.data.cohort.definition import CohortRules
from mehpan_ray.data.cohort.description import describe_rules
from mehpan_ray.data.cohort.splits import POOL_FRACTION, TEST_FRACTION, VALIDATION_FRACTION
from mehpan_ray.data.schema import AGE, MEASUREMENTS, MEDICATIONS, PROCEDURES, SCORE_PREFIX, STATIC_FEATURES
from mehpan_ray.data.study import Study
from mehpan_ray.evaluation.comparisons import FAMILY_ERROR_RATE
from mehpan_ray.evaluation.intervals import MAX_FULL_BOOTSTRAP_SIZE, RESAMPLE_COUNT
from mehpan_ray.evaluation.recommendation import describe_recommendation
from mehpan_ray.evaluation.results import Results
from mehpan_ray.formatting import join_words
from mehpan_ray.operating_point import OperatingPoint, describe_operating_point


class Methods(NamedTuple):
    """The text by topic. The TRIPOD+AI checklist quotes the same sentences."""

    cohort: str
    predictors: str
    missing_data: str
    models: str
    splits: str
    tuning: str
    threshold: str
    evaluation: str

    @property
    def paragraphs(self) -> list[str]:
        return [
            self.cohort,
            _join_sentences(self.predictors, self.missing_data),
            _join_sentences(self.models, self.splits, self.tuning, self.threshold),
            _join_sentences(self.evaluation, "The analysis was run with mehpan-ray."),
        ]


def build_methods(results: Results, point: OperatingPoint | None = None) -> Methods:
    descriptions = [results.get_model_metadata(model)["description"] for model in results.models]
    return Methods(
        cohort=_describe_cohort(results),
        predictors=_describe_predictors(results),
        missing_data=_describe_missing_data(results),
        models=f"We evaluated {'; '.join(descriptions[:-1])}{'; and ' * (len(descriptions) > 1)}{descriptions[-1]}.",
        splits=_describe_splits(results),
        tuning="" if results.is_external else _describe_tuning(results),
        threshold=_describe_threshold(point),
        evaluation=_describe_evaluation(results),
    )


def describe_methods(results: Results) -> str:
    return " ".join(build_methods(results, results.operating_point).paragraphs)


def describe_outcomes(results: Results) -> str:
    names = join_words([name.replace("_", " ") for name in results.schema.outcomes], "or")
    return f"{names} disease" if results.has_default_outcomes else names


def _join_sentences(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def _describe_censoring_model(results: Results) -> str:
    if (results.run.get("censoring") or {}).get("uses_history"):
        return f"a cross-fitted ridge proportional hazards model of the history, with weights bounded at {MAX_WEIGHT}"
    return "Kaplan-Meier"


def _describe_cohort(results: Results) -> str:
    cohort = results.run["cohort"]
    study = cohort["study"]
    rules = CohortRules.model_validate({}).model_dump(mode="json") | study["cohort"]
    sentences = [f"We studied {cohort['patients']:,} {'simulated patients' if cohort['simulated'] else 'patients'}."]
    sentences += describe_rules(study)
    if rules["design"] == "labels":
        sentences.append("Each patient's outcome was supplied with the extract, and no history held an outcome code.")
    if rules["design"] == "case_control":
        sentences.append(
            "In this case-control design a case's index date was the day before onset, and the controls' were drawn "
            "to match the cases' time since entry."
        )
    if rules["design"] == "landmark":
        index = f"{rules['index']:,} days after entry" if isinstance(rules["index"], int) else rules["index"]
        sentences.append(
            f"The index date was {index if rules['index'] != 0 else 'the day of entry'}, and patients who were "
            f"observed and free of the outcome on it were followed for {rules['horizon_days']:,} days. Those who died "
            "in that time with no outcome counted as free of it. Any who were lost to follow-up were handled by "
            f"inverse probability of censoring weights ({_describe_censoring_model(results)})."
        )
    if rules["design"] != "labels" and study.get("label_revision", 1) > 1:
        sentences.append(
            f"Periods of observation at most {rules['observation_gap_days']:,} days apart were joined, and an outcome "
            "or death counted up to as many days after observation ended. A matching cause of death was an outcome. "
            "A history code excluded a patient"
            + (" if it came by the index date, and censored one after it." if rules["design"] == "landmark" else ".")
        )
    return _join_sentences(*sentences, "The results are retrospective." * cohort["retrospective"])


def _describe_predictors(results: Results) -> str:
    schema, study = results.schema, results.run["cohort"]["study"]
    tables = [name for name in schema.table_names if name not in results.empty_tables]
    features = [name for name in schema.static_features if name in STATIC_FEATURES]
    scores = [name.removeprefix(SCORE_PREFIX) for name in schema.static_features if name.startswith(SCORE_PREFIX)]
    sentences = []
    if tables:
        nouns = join_words(["prescriptions" if name == MEDICATIONS.name else name for name in tables])
        sentences.append(
            f"Predictors were the {nouns} recorded up to the index date (at most the newest "
            f"{study.get('max_events', Study().max_events):,}{' of each' * (len(tables) > 1)})."
        )
    if (gap_days := study.get("input_gap_days")) and {PROCEDURES.name, MEASUREMENTS.name} & set(tables):
        sentences.append(
            f"Procedures and measurements of the last {gap_days:,} days up to the index date were left out."
        )
    if features:
        nouns = join_words(["age on the index date" if name == AGE else name for name in features])
        sentences.append(f"Predictors {'also included' if tables else 'were'} {nouns}.")
    if scores:
        sentences.append(f"The existing scores {join_words(scores)} were comparators, and no other model's input.")
    sentences += [
        f"{name.removesuffix('_prefix').capitalize()} codes were cut to {length} characters."
        for name, length in study.get("codes", {}).items()
        if length
    ]
    return _join_sentences(*sentences, "The main table gives each model's inputs.")


def _describe_missing_data(results: Results) -> str:
    has_values = MEASUREMENTS.name in results.schema.table_names or results.schema.static_features
    return "A code that was not recorded counted as absent." + (
        " A missing value was marked as missing or imputed by a rule that each fit learned without its test patients."
        if has_values
        else ""
    )


def _describe_splits(results: Results) -> str:
    settings = results.run["settings"]
    if results.is_external:
        source = results.run["fitted_on"]
        updates = [
            f", recalibrated on those of {step['name']}," for step in results.run.get("earlier_recalibrations", [])
        ]
        return (
            f"The models, with their calibration and thresholds, were fitted on {source['patients']:,} "
            f"patients of {source['name']}{''.join(updates)} and applied unchanged."
        )
    splits = "One stratified split" if settings["splits"] == 1 else f"Each of {settings['splits']} stratified splits"
    random_split = f"{splits} (seed {settings['seed']}) tested on {TEST_FRACTION:.0%} of the cohort"
    split = {
        "pool": f"{random_split}, from outside a tuning pool of {POOL_FRACTION:.0%} of the patients.",
        "nested": f"{random_split}.",
        "group": f"Each of {settings['splits']} splits tested one value of {settings.get('split_by')}, after "
        "searching, choosing and training on the other values alone.",
        "temporal": f"The {TEST_FRACTION:.0%} of patients with the latest index dates were tested.",
    }[settings["validation"]]
    metadata = [results.get_model_metadata(model) for model in results.models]
    cross_fitted = [fields["title"] for fields in metadata if fields.get("is_cross_fitted")]
    holdout = (
        f"{VALIDATION_FRACTION:.1%} of the other patients served for early stopping and calibration (Platt scaling), "
        "and the rest for training."
    )
    if not cross_fitted:
        return f"{split} In each split, {holdout}"
    return _join_sentences(
        split,
        f"{join_words(cross_fitted)} {'was' if len(cross_fitted) == 1 else 'were'} cross-fitted on all other "
        "patients, and calibrated by Platt scaling on the out-of-fold predictions.",
        f"For the remaining models, {holdout}" * (len(cross_fitted) < len(results.models)),
    )


def _describe_tuning(results: Results) -> str:
    settings = results.run["settings"]
    patients = {"pool": "in the tuning pool", "temporal": "among the earlier patients"}.get(
        settings["validation"], "inside each split, without its test patients"
    )
    return _join_sentences(
        f"Settings were chosen by validation log loss in up to {settings['trials']} trials a model (Optuna), "
        f"{patients}."
        if settings["trials"]
        else "Settings were fixed beforehand, with no search.",
        describe_recommendation(results),
    )


def _describe_threshold(point: OperatingPoint | None) -> str:
    source = "on each fit's out-of-sample predictions, without test patients"
    default = f"Precision, recall and F1 are at the threshold with the best F1 {source}."
    if point is None:
        return default
    suffix = "" if point.criterion == "risk" else ", which was found in the same way"
    return f"{default} Sensitivity, specificity and predictive values are at {describe_operating_point(point)}{suffix}."


def _describe_evaluation(results: Results) -> str:
    settings = results.run["settings"]
    if settings["validation"] == "group":
        intervals = "We give means over the splits, with 95% t intervals."
    elif settings["splits"] > 1:
        intervals = (
            "We give means over the splits, with 95% intervals corrected for their overlap (Nadeau and Bengio, 2003) "
            "and for the sampling error of the number of cases."
        )
    else:
        intervals = f"We give 95% percentile intervals from {RESAMPLE_COUNT:,} bootstrap resamples of test patients."
        if results.predictions["patient_id"].nunique() > MAX_FULL_BOOTSTRAP_SIZE:
            intervals += " They were drawn as a bag of little bootstraps, from subsets stratified by label."
    return _join_sentences(
        "We measured discrimination by AUROC and AUPRC, overall accuracy by the Brier score, calibration by its slope, "
        "intercept and curve, and clinical utility by net benefit.",
        intervals,
        "A difference in AUROC was called clear if its paired interval excluded zero at a family-wise "
        f"{FAMILY_ERROR_RATE:.0%} level (Bonferroni's correction for the number of models)."
        * (len(results.models) > 1),
        "Sample size was judged afterwards by the criteria of Riley et al. (2019), with the Cox-Snell R² that the "
        "test AUROC implies." * (not results.is_external),
        "" if results.run["complete"] else "Not every model finished every split, so the results are incomplete.",
    )
