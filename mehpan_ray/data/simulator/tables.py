"""Writes a simulation as an extract of plain tables, with a study file."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from mehpan_ray.data.packed import Events
from mehpan_ray.data.schema import KINDS, TYPES, UNIT_SEPARATOR
from mehpan_ray.data.simulator.codes import get_code_catalog
from mehpan_ray.data.simulator.generate import CARDIOVASCULAR_LABEL, HORIZON_DAYS, STUDY, Simulation
from mehpan_ray.data.simulator.records import INPATIENT, OUTPATIENT, SimulatedEvents

CARDIOVASCULAR_CODES = ("I200", "I209", "I214", "I219", "I251")
CEREBROVASCULAR_CODES = ("I619", "I635", "I639", "I64", "I679")


def _encode_column(indices: np.ndarray, names: np.ndarray | list[str] | tuple[str, ...]) -> pa.DictionaryArray:
    return pa.DictionaryArray.from_arrays(indices.astype(np.int32), pa.array(names))


def _draw_follow_up_events(simulation: Simulation) -> SimulatedEvents:
    """Return two visits per patient, and each case's outcome. Outcome code indices follow the catalog's."""
    rng = np.random.default_rng([simulation.seed, 1])
    outcomes = simulation.outcomes
    catalog = get_code_catalog()
    visit_patient = np.tile(np.arange(len(outcomes.label)), 2)
    cases = np.flatnonzero(outcomes.is_case)
    code_offset = np.where(outcomes.label[cases] == CARDIOVASCULAR_LABEL, 0, len(CARDIOVASCULAR_CODES))
    outcome_code = len(catalog.diagnoses) + code_offset + rng.integers(len(CARDIOVASCULAR_CODES), size=len(cases))
    return SimulatedEvents(
        patient=np.concatenate([visit_patient, cases]),
        days=-np.concatenate(
            [1 + rng.integers(outcomes.follow_up_days[visit_patient]), outcomes.follow_up_days[cases]]
        ),
        code=np.concatenate([np.full(len(visit_patient), catalog.hypertension_index), outcome_code]),
        kind=np.repeat([OUTPATIENT, INPATIENT], [len(visit_patient), len(cases)]),
        period=np.zeros(len(visit_patient) + len(cases)),
    )


def _build_further_table(simulation: Simulation, events: Events) -> pa.Table:
    """Each case's last row recurs on the day of onset, so that a model that saw it would reveal a leak."""
    outcomes = simulation.outcomes
    cases = np.flatnonzero(outcomes.is_case & (events.lengths > 0))
    rows = np.append(np.arange(len(events.code)), events.offsets[cases + 1] - 1)
    patient = np.append(np.repeat(np.arange(len(events.lengths)), events.lengths), cases)
    days = np.append(events.days, -outcomes.follow_up_days[cases])
    codes, _, units = np.strings.partition(events.vocabulary, UNIT_SEPARATOR)
    columns = {
        "patient_id": _encode_column(patient, simulation.patient_id),
        "date": simulation.index_date[patient] - days.astype("timedelta64[D]"),
        "code": _encode_column(events.code[rows], codes),
    }
    if events.value is None:
        return pa.table(columns | {"kind": _encode_column(events.kind[rows], KINDS)})
    return pa.table(columns | {"value": events.value[rows], "unit": pa.array(units).take(events.code[rows])})


def write_tables(simulation: Simulation, directory: Path) -> Path:
    """Write the tables as Parquet into `directory`, and return the path of their study file."""
    directory.mkdir(parents=True, exist_ok=True)
    patient_id = simulation.patient_id
    outcomes = simulation.outcomes
    names = [*get_code_catalog().diagnoses, *CARDIOVASCULAR_CODES, *CEREBROVASCULAR_CODES]
    dotted_names = [f"{name[:3]}.{name[3:]}".rstrip(".") for name in names]

    def build_table(events: SimulatedEvents, **columns: object) -> pa.Table:
        date = simulation.index_date[events.patient] - events.days.astype("timedelta64[D]")
        return pa.table({"patient_id": _encode_column(events.patient, patient_id), "date": date, **columns})

    parts = (simulation.diagnoses, _draw_follow_up_events(simulation))
    drugs = simulation.medications
    data_end = simulation.index_date.max() + np.timedelta64(HORIZON_DAYS, "D")
    follow_up_end = simulation.index_date + outcomes.follow_up_days.astype("timedelta64[D]")
    observed_until = np.where(outcomes.is_censored, follow_up_end, data_end)
    tables = {
        "diagnoses": pa.concat_tables(
            build_table(events, code=_encode_column(events.code, dotted_names), kind=_encode_column(events.kind, KINDS))
            for events in parts
        ),
        "medications": build_table(
            drugs,
            code=_encode_column(drugs.code, get_code_catalog().drugs),
            period=drugs.period,
            type=_encode_column(drugs.kind, TYPES),
        ),
        "patients": pa.table(
            {
                "patient_id": patient_id,
                "sex": simulation.sex,
                "birth_date": simulation.birth_date,
                "observed_until": observed_until,
            }
        ),
    }
    for name, events in simulation.further_inputs.events_by_table.items():
        tables[name] = _build_further_table(simulation, events)
    for name, table in tables.items():
        pq.write_table(table, directory / f"{name}.parquet", store_schema=False)
    study_path = directory / "study.yaml"
    study_path.write_text(
        yaml.safe_dump({"source": ".", "inputs": list(outcomes.schema.default_inputs), **STUDY}, sort_keys=False)
    )
    return study_path
