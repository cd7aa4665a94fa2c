"""When each patient met the cohort's definitions, from the coded rows of an extract."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from mehpan_ray.data.cohort.criteria import Records, TreatmentMatcher, find_met_days, has_kind
from mehpan_ray.data.cohort.date_shifts import DateShift
from mehpan_ray.data.cohort.definition import Definition
from mehpan_ray.data.cohort.observation import Observation
from mehpan_ray.data.cohort.outcomes import MIN_SYSTEM_FRACTION, CodeMatcher, Matches
from mehpan_ray.data.cohort.packing import EventRows
from mehpan_ray.data.days import MISSING_DAY, find_first_days
from mehpan_ray.data.sources.diagnoses import CodedRows
from mehpan_ray.data.sources.ingestion_report import IngestionReport
from mehpan_ray.data.sources.views import View
from mehpan_ray.data.study import Study
from mehpan_ray.errors import UserError

# `study` applies the study file's code sets. The other two apply a saved run's, which the user cannot correct.
Purpose = Literal["study", "validation", "scoring"]


@dataclass(frozen=True, kw_only=True)
class Onsets:
    """One value per patient. A day is MISSING_DAY where the definition is never met."""

    entry: np.ndarray
    exclusion: np.ndarray
    day: np.ndarray  # of the first outcome event
    label: np.ndarray  # of that event, as an index into `Schema.labels`; the first outcome's with none
    code: np.ndarray  # of that event, as an index into `code_names`
    code_names: list[str]
    first_evidence: np.ndarray  # the first day of an outcome, if codes that show one without dating it count too
    is_undated: np.ndarray  # has an outcome code, but none with a date


@dataclass(frozen=True, kw_only=True)
class Timelines:
    """One value per patient."""

    onsets: Onsets
    observation: Observation
    birth: np.ndarray  # MISSING_DAY if unknown
    first_record: np.ndarray  # of the event tables; MISSING_DAY with none
    last_record: np.ndarray  # of the event tables; -MISSING_DAY with none
    label: np.ndarray | None  # an index into maps.get_label_targets()
    label_day: np.ndarray
    date_shift: DateShift | None  # None if dates are comparable between patients


def find_onsets(
    tables: dict[str, CodedRows],
    treatment_tables: Mapping[str, EventRows],
    ancestors: View,
    patient_count: int,
    study: Study,
    ingestion_report: IngestionReport,
    purpose: Purpose,
) -> Onsets:
    """`tables` has `diagnoses`, `past_conditions` and `causes`, in that order.

    `treatment_tables` has those of `study.cohort.treatment_tables` that the extract has, with whole codes.
    """
    rules = study.cohort
    causes = tables["causes"]
    concepts = _group_concepts(ancestors)
    codes = [code for rows in tables.values() for code in rows.codes]
    row_counts = np.concatenate([rows.count_rows_by_code() for rows in tables.values()])
    matcher = CodeMatcher(codes, row_counts, rules, concepts)
    cause_matcher = CodeMatcher(causes.codes, causes.count_rows_by_code(), rules, concepts, "death_causes")
    treatment_matcher = TreatmentMatcher(treatment_tables, rules)
    if purpose != "scoring" or study.input_revision > 1:
        matcher.check_ambiguous_codes()
    matches, cause_matches = matcher.match_codes(), cause_matcher.match_codes()
    if purpose != "scoring":
        errors = [error for m in (matcher, cause_matcher, treatment_matcher) for error in m.find_item_errors()]
        if errors and purpose == "study":
            raise UserError(errors[0])
        ingestion_report.warnings += [
            *errors,
            *matcher.find_warnings(matches),
            *cause_matcher.find_warnings(cause_matches),
            *_find_table_warnings(tables, matches, cause_matches, ingestion_report),
            *_find_definition_warnings(tables, treatment_tables, study),
        ]
    ingestion_report.warnings += treatment_matcher.find_warnings()

    def find_records(
        definition: Definition, mask: np.ndarray, cause_mask: np.ndarray, names: Sequence[str], *, when_known: bool
    ) -> list[Records]:
        """`mask` is over `codes`, and applies to the tables `names`. `cause_mask` is over the codes of `causes`."""
        masks = dict(zip(tables, np.split(mask, np.cumsum([len(t.codes) for t in tables.values()])), strict=False))
        sources = {name: known_tables[name] if when_known else tables[name] for name in names}
        return [
            *(
                _select_coded_records(sources[name], masks[name], definition, is_death=name == "causes")
                for name in names
            ),
            _select_coded_records(causes, cause_mask, definition, is_death=True),
            *treatment_matcher.find_records(definition, when_known=when_known),
        ]

    # A record decides who enters only from the day on which it was known.
    known_tables = {
        name: replace(tables[name], day=tables[name].known_day) for name in ("diagnoses", "past_conditions")
    }
    entry_records = find_records(rules.entry, matches.entry, cause_matches.entry, ["diagnoses"], when_known=True)
    exclusion_records = find_records(
        rules.exclude, matches.exclusion, cause_matches.exclusion, list(known_tables), when_known=True
    )

    event_records = []
    onset_days = []
    first_evidence = np.full(patient_count, MISSING_DAY, np.int32)
    has_code = np.zeros(patient_count, bool)
    for name, definition in rules.outcome_definitions.items():
        events, cause_mask = matches.events[name], cause_matches.events[name]
        event_records.append(find_records(definition, events, cause_mask, list(tables), when_known=False))
        onset_days.append(find_met_days(event_records[-1], definition, patient_count))
        evidence = find_records(definition, events | matches.history[name], cause_mask, list(tables), when_known=False)
        first_evidence = np.minimum(first_evidence, find_met_days(evidence, definition, patient_count))
        for records in evidence:
            if records.is_sufficient or definition.min_count == 1:
                has_code[records.patient] = True
    onset_day = np.min(onset_days, axis=0)
    label = 1 + np.argmin(onset_days, axis=0)  # a same-day tie goes to the study's first outcome
    code, code_names = _find_onset_codes(event_records, onset_day, label)
    return Onsets(
        entry=find_met_days(entry_records, rules.entry, patient_count),
        exclusion=find_met_days(exclusion_records, rules.exclude, patient_count),
        day=onset_day,
        label=label,
        code=code,
        code_names=code_names,
        first_evidence=first_evidence,
        is_undated=has_code & (first_evidence == MISSING_DAY),
    )


def _select_coded_records(rows: CodedRows, mask: np.ndarray, definition: Definition, *, is_death: bool) -> Records:
    records = Records(
        patient=rows.patient,
        day=rows.day,
        code=rows.code_index,
        names=[code.concept if code.is_overridden else code.text for code in rows.codes],
        suffix=" (cause of death)" if is_death else "",
        is_sufficient=is_death,
    )
    return records.select(mask, rows.kind, [] if is_death else definition.kinds)


def _find_onset_codes(
    records_by_outcome: Sequence[list[Records]], onset_day: np.ndarray, label: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    """Return each patient's index into the names of the codes that made a case, and those names.

    Among the codes of the onset's day, a diagnosis has priority, and then the alphabet.
    """
    patients = []
    keys = []
    for outcome_label, sources in enumerate(records_by_outcome, 1):
        for records in sources:
            is_onset = (records.day == onset_day[records.patient]) & (label[records.patient] == outcome_label)
            is_onset &= records.day < MISSING_DAY
            patients.append(records.patient[is_onset])
            keys += [(records.suffix, records.names[code]) for code in records.code[is_onset].tolist()]
    rank_by_key = {key: rank for rank, key in enumerate(sorted(set(keys)))}
    ranks = find_first_days(np.concatenate(patients), np.array([rank_by_key[key] for key in keys]), len(label))
    return np.minimum(ranks, len(rank_by_key)), [*(name + suffix for suffix, name in rank_by_key), "(no code)"]


def _find_definition_warnings(
    tables: dict[str, CodedRows], treatment_tables: Mapping[str, EventRows], study: Study
) -> Iterator[str]:
    rules = study.cohort
    if rules.entry.death_causes or rules.exclude.death_causes:
        yield "`death_causes` under `entry` or `exclude` has no effect: a patient at risk is alive on the index date."
    sources = {"codes": tables["diagnoses"], "procedures": treatment_tables.get("procedures")}
    for key, definition in rules.definitions.items():
        for source_key, rows in sources.items():
            kinds = definition.kinds if getattr(definition, source_key) else []
            if rows and kinds and not has_kind(rows.kind, kinds).any():
                yield f"{key}: `{source_key}` matches nothing, since no row has the kind {' or '.join(kinds)}."


def _find_table_warnings(
    tables: dict[str, CodedRows], matches: Matches, cause_matches: Matches, ingestion_report: IngestionReport
) -> Iterator[str]:
    diagnoses, causes = tables["diagnoses"], tables["causes"]
    has_concept_only = diagnoses.find_rows(lambda code: code.system == "omop" or code.is_overridden)
    if has_concept_only.mean() >= MIN_SYSTEM_FRACTION and "concept_ancestor" not in ingestion_report.files:
        yield (
            f"{has_concept_only.mean():.0%} of the diagnoses have only an OMOP concept to match, and the extract has "
            "no concept_ancestor table, so the descendants of the listed concepts are missed."
        )
    word_indices = [i - len(causes.codes) for i, code in enumerate(causes.codes) if re.fullmatch(r"\D+", code.text)]
    event_masks = [*matches.events.values(), *cause_matches.events.values()]
    if word_indices and not any(mask[word_indices].any() for mask in event_masks):
        yield "Some causes of death are words, and none of them counts as an outcome. List one under `death_causes`."


def _group_concepts(ancestors: View) -> dict[str, list[str]]:
    ancestor, concept = (ancestors.texts[name] for name in ("ancestor", "concept"))
    ancestor_names, concept_ids = ancestor.values.to_pylist(), concept.values.to_pylist()
    concepts_by_ancestor = defaultdict(list)
    for ancestor_index, concept_index in zip(ancestor.index.tolist(), concept.index.tolist(), strict=True):
        concepts_by_ancestor[ancestor_names[ancestor_index]].append(concept_ids[concept_index])
    return concepts_by_ancestor
