"""An extract's usable rows, with ids as patient indices, codes as tokens, and each patient's timeline."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mehpan_ray.data import revision_1
from mehpan_ray.data.codes.systems import CONFIRMED, HISTORY, STATUSES, UNCONFIRMED, get_token, normalize_codes
from mehpan_ray.data.cohort.date_shifts import find_date_shift
from mehpan_ray.data.cohort.observation import PatientRows, build_observation, find_first_records, find_last_records
from mehpan_ray.data.cohort.outcomes import DROPPABLE_AMBIGUITIES
from mehpan_ray.data.cohort.packing import EventRows
from mehpan_ray.data.cohort.timelines import Purpose, Timelines, find_onsets
from mehpan_ray.data.days import MAX_DAY, MIN_DAY, MISSING_DAY, find_first_days, to_day
from mehpan_ray.data.schema import DAYS_PER_YEAR, DIAGNOSES, MEASUREMENTS, MEDICATIONS, PAPER_TABLES, PROCEDURES
from mehpan_ray.data.sources import maps
from mehpan_ray.data.sources.diagnoses import CodedRows, decode_rows
from mehpan_ray.data.sources.ingestion_report import (
    DUPLICATE,
    NO_CERTAIN_CODE,
    NO_CODE,
    NO_DATE,
    NO_LABEL,
    PLACEHOLDER_DATE,
    READ,
    USED,
    IngestionReport,
)
from mehpan_ray.data.sources.known_dates import compute_delay_days, mark_ongoing_drugs
from mehpan_ray.data.sources.measurements import read_measurements
from mehpan_ray.data.sources.patient_columns import PatientColumn, read_patient_column
from mehpan_ray.data.sources.patient_ids import remove_number_format
from mehpan_ray.data.sources.placeholder_dates import find_last_usual_day, remove_placeholder_days
from mehpan_ray.data.sources.view_reader import ViewReader, apply_exclusions
from mehpan_ray.data.sources.views import COLUMN_VIEW_PREFIX, DictionaryColumn, View
from mehpan_ray.data.study import Study
from mehpan_ray.errors import UserError

_EPOCH_DAYS = [to_day(text) for text in ("1899-12-30", "1899-12-31", "1900-01-01")]  # what an empty date becomes


@dataclass(frozen=True, kw_only=True)
class NormalizedExtract:
    patient_id: np.ndarray  # sorted; the arrays identify a patient by an index into it
    rows_by_table: dict[str, EventRows]  # of `Study.event_tables`, dated when each row was known
    timelines: Timelines
    sex: np.ndarray
    birth: np.ndarray  # as written; `timelines.birth` has no placeholders
    patient_columns: dict[str, PatientColumn]  # those of `Study.patient_column_names` that the extract has


def normalize_extract(
    views: dict[str, View], study: Study, ingestion_report: IngestionReport, purpose: Purpose
) -> NormalizedExtract:
    """The large views are removed from `views` once read, which bounds peak memory."""
    reader = ViewReader(views, study, ingestion_report)
    patient_count = len(reader.patient_ids)
    coded, revision_1_diagnoses = _read_diagnoses(views.pop("diagnoses"), reader, study, ingestion_report)
    other_events = {
        table.name: _EVENT_READERS[table](views.pop(table.name), reader, study, ingestion_report)
        for table in study.event_tables
        if table != DIAGNOSES
    }
    patients = views["patients"]
    past_view = views["past_conditions"]
    contacts = views.pop("contact_dates")
    past = _decode_view(past_view, reader.filter_rows(past_view), reader, study, status=HISTORY)
    patient = reader.filter_rows(patients)
    ingestion_report.add_rows("patients", USED, len(patients))
    dates = patients.numbers
    birth = find_first_days(patient, _mask_date_limits(dates["birth_date"]), patient_count)

    tables = [(coded.patient, coded.day), (past.patient, past.day)]
    tables += [(rows.patient, rows.day) for rows in other_events.values()]
    tables.append((reader.filter_rows(contacts), contacts.numbers["date"]))
    days, outlier_days = remove_placeholder_days(tables, birth, study.cohort)
    diagnosis_days, past_days, *other_days, _ = days
    diagnoses = revision_1_diagnoses or _build_diagnosis_rows(coded, diagnosis_days, study, ingestion_report)
    rows_by_table = {DIAGNOSES.name: diagnoses}
    for name, valid_day in zip(list(other_events), other_days, strict=True):
        rows = other_events.pop(name)
        exclusions = _find_date_exclusions(rows.day, valid_day if study.input_revision > 1 else rows.day)
        rows_by_table[name] = rows = _filter_rows(rows, exclusions, name, ingestion_report)
    if not len(diagnoses.day):
        reasons = "; ".join(f"{status}: {rows:,}" for status, rows in ingestion_report.tables["diagnoses"].items())
        raise UserError(f"{study.source} has no usable diagnoses ({reasons}). Check the table and its columns.")

    observation = build_observation(
        PatientRows(
            patient=patient, start=dates["observed_from"], end=dates["observed_until"], death=dates["death_date"]
        ),
        [(table_patient, day) for (table_patient, _), day in zip(tables, days, strict=True)],
        patient_count=patient_count,
        outlier_days=outlier_days,
        history_years=_get_history_years(views["history_limit"], study),
        rules=study.cohort,
    )
    coded_tables = {
        "diagnoses": replace(coded, day=diagnosis_days),
        "past_conditions": replace(past, day=past_days),
        "causes": _decode_death_causes(patients, patient, observation.death, study),
    }
    onsets = find_onsets(
        coded_tables, rows_by_table, views["concept_ancestors"], patient_count, study, ingestion_report, purpose
    )
    rows_by_table = {name: replace(rows, day=rows.known_day, delay_days=None) for name, rows in rows_by_table.items()}
    rows_by_table[MEDICATIONS.name] = _truncate_codes(rows_by_table[MEDICATIONS.name], study.codes.medication_prefix)
    records = [(rows.patient, rows.day) for rows in rows_by_table.values()]
    # A patient is scored as of the last input. A label with no date must not reach past the diagnoses and medications,
    # since the other tables may not have been cut.
    dating_names = [table.name for table in PAPER_TABLES] + ((study.inputs or []) if purpose == "scoring" else [])
    inputs = [(rows.patient, rows.day) for name, rows in rows_by_table.items() if name in dating_names]
    last_record = find_last_records(inputs, patient_count)
    if purpose != "scoring":
        ingestion_report.notes += observation.notes
    date_shift = find_date_shift(patients, patient, last_record, observation.data_end, study)
    if study.input_revision > 1:  # a mistyped year must not become the date as of which a patient is scored
        last_usual_record = find_last_records(
            inputs, patient_count, find_last_usual_day(last_record, 2 * DAYS_PER_YEAR)
        )
        last_record = np.where(last_usual_record > -MISSING_DAY, last_usual_record, last_record)
    day_range = (int(diagnoses.day.min()) - 10 * DAYS_PER_YEAR, int(last_record.max()) + 10 * DAYS_PER_YEAR)
    label, label_day = _read_labels(views["labels"], reader, day_range, ingestion_report)
    sex = np.zeros(patient_count, np.uint8)
    np.maximum.at(sex, patient, reader.map_column(patients, "sex", default="unknown"))
    return NormalizedExtract(
        patient_id=reader.patient_ids.to_numpy(zero_copy_only=False).astype(str),
        rows_by_table=rows_by_table,
        timelines=Timelines(
            onsets=onsets,
            observation=observation,
            birth=np.where(np.isin(birth, _EPOCH_DAYS), np.int32(MISSING_DAY), birth),
            first_record=find_first_records(records, patient_count),
            last_record=last_record,
            label=label,
            label_day=label_day,
            date_shift=date_shift,
        ),
        sex=np.array(maps.TARGETS["sex"])[sex],
        birth=birth,
        patient_columns={
            name.removeprefix(COLUMN_VIEW_PREFIX): read_patient_column(view, reader)
            for name, view in views.items()
            if name.startswith(COLUMN_VIEW_PREFIX)
        },
    )


def _read_diagnoses(
    view: View, reader: ViewReader, study: Study, ingestion_report: IngestionReport
) -> tuple[CodedRows, EventRows | None]:
    """Return the rows that have a code and, for a run of revision 1, the inputs that its models expect."""
    patient = reader.filter_rows(view)
    coded = _decode_view(view, patient, reader, study)
    inputs = None
    if study.input_revision == 1:
        system = reader.map_column(view, "system", default=None)
        tokens = revision_1.build_tokens(view.texts["code"], system, study.codes.diagnosis_prefix)
        day = view.numbers["date"]
        delay_days = compute_delay_days(view, study)
        day = day if delay_days is None else day + delay_days
        inputs = _create_rows(patient, day, tokens, reader.map_column(view, "kind", default="other"))
        exclusions = {NO_CODE: _find_empty_texts(tokens)} | _find_date_exclusions(day, day)
        inputs = _filter_rows(inputs, exclusions, "diagnoses", ingestion_report)
        ingestion_report = IngestionReport()  # the rows below only decide labels
    if added_count := len(coded.day) - len(view):
        ingestion_report.add_rows("diagnoses", READ, added_count)
        ingestion_report.notes.append(
            f"Cells with several codes were split, which adds {added_count:,} rows of diagnoses."
        )
    exclusions = {NO_CODE: coded.find_rows(lambda code: not code.text)}
    if study.unreadable == "drop":
        exclusions[NO_CERTAIN_CODE] = coded.find_rows(lambda code: code.ambiguity in DROPPABLE_AMBIGUITIES)
    mask = apply_exclusions(ingestion_report, "diagnoses", exclusions, len(coded.day))
    return (coded if mask.all() else coded.select(np.flatnonzero(mask))), inputs


def _decode_view(
    view: View, patient: np.ndarray, reader: ViewReader, study: Study, status: str | None = None
) -> CodedRows:
    """`status` replaces the view's column of that name."""
    return decode_rows(
        patient=patient,
        day=view.numbers["date"],
        kind=reader.map_column(view, "kind", default="other"),
        cell=view.texts["code"],
        concept=view.texts["concept"],
        system=reader.map_column(view, "system", default=None),
        status=np.full(len(view), STATUSES.index(status))
        if status
        else reader.map_column(view, "status", default=CONFIRMED),
        study=study,
        delay_days=compute_delay_days(view, study),
    )


def _decode_death_causes(patients: View, patient: np.ndarray, death: np.ndarray, study: Study) -> CodedRows:
    zeros = np.broadcast_to(np.uint8(0), len(patient))
    return decode_rows(
        patient=patient,
        day=death[patient],
        kind=zeros,
        cell=patients.texts["death_cause"],
        concept=patients.texts["death_concept"],
        system=zeros,
        status=zeros,
        study=study.model_copy(update={"code_system": None}),  # `code_system` describes only diagnoses
    )


def _build_diagnosis_rows(
    coded: CodedRows, valid_day: np.ndarray, study: Study, ingestion_report: IngestionReport
) -> EventRows:
    tokens = pa.array([get_token(code, study.codes.diagnosis_prefix) for code in coded.codes], pa.string())
    exclusions = _find_date_exclusions(coded.day, valid_day) | {
        "ruled out, suspected or preliminary": coded.find_rows(lambda code: code.status == UNCONFIRMED),
        "a code inside free text": coded.find_rows(lambda code: code.ambiguity == "text"),
    }
    rows = _create_rows(coded.patient, coded.known_day, DictionaryColumn(coded.code_index, tokens), coded.kind)
    return _filter_rows(rows, exclusions, "diagnoses", ingestion_report)


def _read_procedures(view: View, reader: ViewReader, study: Study, ingestion_report: IngestionReport) -> EventRows:
    # A spreadsheet turns the ICD-9 procedure 00.66 into 0.66, and 36.10 into 36.1, which is also a code.
    texts = pc.replace_substring_regex(pc.utf8_trim_whitespace(view.texts["code"].values), r"^(\d\.\d\d?)$", r"0\1")
    is_dotted = pc.match_substring_regex(texts, r"^\d\d\.\d\d?$")
    names = normalize_codes(pc.if_else(is_dotted, texts, remove_number_format(texts)[0]))
    patient = reader.filter_rows(view, {NO_CODE: _find_empty_texts(DictionaryColumn(view.texts["code"].index, names))})
    kind = reader.map_column(view, "kind", default="other")
    rows = _create_rows(patient, view.numbers["date"], DictionaryColumn(view.texts["code"].index, names), kind)
    return replace(rows, delay_days=compute_delay_days(view, study))


def _read_medications(view: View, reader: ViewReader, study: Study, ingestion_report: IngestionReport) -> EventRows:
    names = view.texts["code"].values
    names = normalize_codes(remove_number_format(names)[0] if study.input_revision > 1 else names)
    patient = reader.filter_rows(view, {NO_CODE: _find_empty_texts(DictionaryColumn(view.texts["code"].index, names))})
    day, period, stop = (view.numbers[column] for column in ("date", "period", "stop"))
    kind = reader.map_column(view, "type", default="unknown")
    drug_name = view.texts["name"]
    if len(drug_name.values) > 1:
        kind_by_name = np.array([maps.infer_drug_type(text) for text in drug_name.values.to_pylist()], np.uint8)
        kind = np.where(kind > 0, kind, kind_by_name[drug_name.index])
    period, stop = mark_ongoing_drugs(day, period, stop, study)
    if count := np.count_nonzero((stop != view.numbers["stop"]) & (day < MAX_DAY)):
        ingestion_report.notes.append(
            f"{count:,} medication rows have no period or stop, and count as still being taken."
        )
    if count := np.count_nonzero(np.isnan(period) & (stop == MISSING_DAY) & (day < MAX_DAY)):
        ingestion_report.notes.append(f"{count:,} medication rows have no period; their period is 0.")
    if not ingestion_report.tables["medications"][READ]:
        ingestion_report.notes.append("The extract has no medications.")
    medications = _create_rows(patient, day, DictionaryColumn(view.texts["code"].index, names), kind)
    return replace(medications, period=period, stop=stop, truncates_period=study.truncates_inputs)


_EVENT_READERS = {MEDICATIONS: _read_medications, PROCEDURES: _read_procedures, MEASUREMENTS: read_measurements}


def _truncate_codes(rows: EventRows, length: int | None) -> EventRows:
    if not length:
        return rows
    prefixes = normalize_codes(pc.utf8_slice_codeunits(pa.array(rows.vocabulary, pa.string()), 0, length))
    truncated = _create_rows(rows.patient, rows.day, DictionaryColumn(rows.code, prefixes), rows.kind)
    return replace(rows, code=truncated.code, vocabulary=truncated.vocabulary)


def _read_labels(
    view: View, reader: ViewReader, day_range: tuple[int, int], ingestion_report: IngestionReport
) -> tuple[np.ndarray | None, np.ndarray]:
    """Return each patient's index into the label targets (None with no labels table) and index date."""
    patient = reader.filter_rows(view, {NO_LABEL: _find_empty_texts(view.texts["label"])})
    value = reader.map_column(view, "label", default=None)
    day = view.numbers["index_date"]
    day = np.where((day >= day_range[0]) & (day <= day_range[1]), day, MISSING_DAY)
    label = np.zeros(len(reader.patient_ids), np.uint8)
    label_day = find_first_days(patient, day, len(reader.patient_ids))
    label[patient] = value
    if conflicting_count := len(np.unique(patient[(label[patient] != value) | (label_day[patient] != day)])):
        raise UserError(
            f"labels: {conflicting_count:,} patients have rows that disagree. Keep one row for each patient."
        )
    if "labels" not in ingestion_report.tables:
        return None, label_day
    ingestion_report.add_rows("labels", DUPLICATE, len(patient) - len(np.unique(patient)))
    ingestion_report.add_rows("labels", USED, len(np.unique(patient)))
    return label, label_day


def _get_history_years(history_limit: View, study: Study) -> int:
    if study.history_years is not None:
        return study.history_years
    return max(int(years or 0) for years in history_limit.texts["years"].values.to_pylist())


def _mask_date_limits(day: np.ndarray) -> np.ndarray:
    return np.where((day > MIN_DAY) & (day < MAX_DAY), day, MISSING_DAY)


def _find_empty_texts(texts: DictionaryColumn) -> np.ndarray:
    return (pc.binary_length(pc.utf8_trim_whitespace(texts.values)).to_numpy() == 0)[texts.index]


def _find_date_exclusions(day: np.ndarray, valid_day: np.ndarray) -> dict[str, np.ndarray]:
    return {NO_DATE: day >= MAX_DAY, PLACEHOLDER_DATE: valid_day == MISSING_DAY}


def _create_rows(patient: np.ndarray, day: np.ndarray, tokens: DictionaryColumn, kind: np.ndarray) -> EventRows:
    vocabulary = tokens.values.unique().sort()
    code = pc.index_in(tokens.values, vocabulary).to_numpy().astype(np.min_scalar_type(len(vocabulary)))
    names = vocabulary.to_numpy(zero_copy_only=False)
    return EventRows(patient=patient, day=day, code=code[tokens.index], kind=kind, vocabulary=names)


def _filter_rows(
    rows: EventRows, exclusions: dict[str, np.ndarray], table: str, ingestion_report: IngestionReport
) -> EventRows:
    mask = apply_exclusions(ingestion_report, table, exclusions, len(rows.day))
    return rows if mask.all() else rows.select_rows(mask)
