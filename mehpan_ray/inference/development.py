"""What `validate` needs of the data that a run's models were fitted on: its patients, case mix and performance.

A run with recalibrated models keeps a copy, so that it is validated without the sweep that it came from.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mehpan_ray import run_layout
from mehpan_ray.data.schema import PAPER_TABLES
from mehpan_ray.data.sources.patient_ids import remove_number_format
from mehpan_ray.evaluation.case_mix import summarize_patients, summarize_risks
from mehpan_ray.evaluation.results import Results, read_parquet
from mehpan_ray.output import OutputDirectory


@dataclass(frozen=True, kw_only=True, eq=False)
class Development:
    cohort_metadata: dict[str, Any]
    summary: pd.DataFrame  # the sweep's metrics on its test patients
    case_mix: pd.DataFrame
    risk_model: str | None  # the model whose predictions `case_mix` describes
    patients: pd.DataFrame  # all who were used to fit or recalibrate, with the columns of private/cohort.parquet

    @classmethod
    def load(cls, study: Results, risk_model: str) -> "Development":
        if study.run.get("recalibration"):
            return cls(
                cohort_metadata=study.run["fitted_on"],
                summary=read_parquet(study.files, run_layout.DEVELOPMENT_SUMMARY_TABLE),
                case_mix=read_parquet(study.files, run_layout.DEVELOPMENT_CASE_MIX_TABLE),
                risk_model=study.run["case_mix"]["risk_model"],
                patients=pd.concat([read_parquet(study.files, run_layout.DEVELOPMENT_PATIENTS_TABLE), study.cohort]),
            )
        summaries = [summarize_patients(study.cohort, study.schema)]
        if study.files.has_file(run_layout.HISTORY_SUMMARY_TABLE):
            summaries.append(read_parquet(study.files, run_layout.HISTORY_SUMMARY_TABLE))
        predictions = study.predictions[study.predictions["model"] == risk_model].drop_duplicates("patient_id")
        summaries.append(summarize_risks(predictions["probability"].to_numpy()))
        return cls(
            cohort_metadata=study.run["cohort"],
            summary=study.summary,
            case_mix=pd.concat(summaries),
            risk_model=risk_model,
            patients=study.cohort,
        )

    def save(self, output: OutputDirectory, *, has_models: bool) -> None:
        output.write_parquet(run_layout.DEVELOPMENT_SUMMARY_TABLE, self.summary)
        if has_models:
            output.write_parquet(run_layout.DEVELOPMENT_CASE_MIX_TABLE, self.case_mix)
            output.write_parquet(run_layout.DEVELOPMENT_PATIENTS_TABLE, self.patients)

    def has_input(self, name: str) -> bool:
        """Every study has the tables of the paper, even if empty. It has any other input only if that has data."""
        return name not in [table.name for table in PAPER_TABLES] or bool(self.patients[name].any())

    def match_ids(self, patients: pd.DataFrame) -> np.ndarray:
        """Return whether the id of each of `patients` is known."""
        return _normalize_ids(patients["patient_id"]).isin(_normalize_ids(self.patients["patient_id"])).to_numpy()

    def match_records(self, patients: pd.DataFrame, table_names: tuple[str, ...]) -> np.ndarray:
        """Return whether each of `patients` is known by id and index date, and by either event counts or exact age."""
        keys = ["patient_id", "index_date"]
        new, known = (frame.astype({"index_date": "datetime64[s]"}) for frame in (patients, self.patients))
        pairs = new.merge(known, on=keys, suffixes=("", "_known"))  # NaT equals NaT
        names = [name for name in table_names if name in known]
        is_equal = (pairs[names].to_numpy() == pairs[[f"{name}_known" for name in names]].to_numpy()).all(1)
        is_equal |= ((pairs["age"] == pairs["age_known"]) & (pairs["sex"] == pairs["sex_known"])).to_numpy()
        return patients["patient_id"].isin(pairs["patient_id"][is_equal]).to_numpy()


def _normalize_ids(patient_ids: pd.Series) -> pd.Series:
    """Remove what another export of the same ids may change: a number format, leading zeros and letter case."""
    texts, _ = remove_number_format(pa.array(patient_ids.tolist(), pa.string()))
    return pd.Series(texts.to_pylist()).str.upper().str.lstrip("0")
