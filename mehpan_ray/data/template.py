"""The commented study file that `prepare --init` writes."""

import json
import os
from pathlib import Path

from mehpan_ray.data.sources.layout import FORMATS, find_layout
from mehpan_ray.data.study import Study
from mehpan_ray.errors import UserError
from mehpan_ray.files import write_atomically

TEMPLATE = """\
# Check this study with: python -m mehpan_ray.prepare --data THIS_FILE
source: {source}  # relative to this file
{format}  # {formats}, or the path of a .sql file

# Where the files differ from the layout. The layout's name comes first.
# files: {{{table}: "export_*.csv"}}
# columns:
{columns}
# encoding: cp949            # utf-8 if left out
# date_format: "%d/%m/%Y"    # where the dates do not settle day and month
# missing: [NA]              # values that mean an empty cell, in any column
# code_system: icd10         # of diagnoses with no system; inferred from each code if left out
# date_shift_days: 365       # the largest shift, or unknown, if each patient's dates were shifted
# zero_period: ongoing       # or same_day: the meaning of a drug period of 0 or less
# unreadable: drop           # leave out and count rows with an unreadable date or number, instead of stopping
# maps:
#   kind: {{O: outpatient, I: inpatient, E: emergency}}
#   type: {{"1": pill, "2": injection, "3": infusion}}

# inputs: [diagnoses, age, sex]  # also medications, procedures, measurements; all that the extract has if left out
# subgroups: [sex]               # columns of patients, such as ethnicity or site, for results by group
# baseline_scores: []            # existing scores to compare: columns of patients, or measurements' codes
# codes: {{diagnosis_prefix: 3}}  # I10.9 becomes I10
# max_events: {max_events}               # the newest events of each history that are kept

# Where there is a labels table, it decides instead of design, entry, index and horizon_days.
cohort:
  design: landmark      # or case_control
  entry: hypertension   # a shipped code set, any, or a list such as [I10-I15, 401-405]
  # exclude: [O10-O16]  # on or before the index date
  # min_age: 40         # whole years on the index date
  # max_age: 79
  # washout_days: 365   # observed for this long before the index date
  # gap_days: 30        # an outcome this soon after the index date excludes the patient
  index: {index}            # days after entry, or a date such as 2015-01-01
  horizon_days: {horizon_days}    # a case has a first outcome within this many days of the index date
  # outcomes:           # 1 to 8, instead of the default two; a same-day tie goes to the first
  #   heart_failure: [I50.x, 428.x]
  #   stroke: [cerebrovascular]
  # observation_gap_days: {observation_gap_days}  # periods of observation this close are one
  # data_end: 2020-12-31  # the extract's latest end of observation if left out
"""


def write_template(source: Path, directory: Path) -> Path:
    """Write study.yaml into `directory` for the extract in `source`, and return its path."""
    path = directory / "study.yaml"
    if not source.is_dir():
        raise UserError(f"--init takes the directory of an extract as --data, and {source} is not a directory.")
    if path.exists():
        raise UserError(f"{path} exists already. Edit it, or give another directory as --out.")
    try:
        layout = find_layout(Study(source=source))
    except UserError:  # the user completes the file for an unrecognized layout
        format_line = "# format: tables"
        tables = {"diagnoses": ["patient_id", "date", "code"]}
    else:
        format_line = f"format: {layout.name}"
        tables = {
            table.name: [column.name for column in table.columns if column.required]
            for table in layout.tables
            if table.files
        }
    defaults = Study()
    text = TEMPLATE.format(
        max_events=defaults.max_events,
        index=defaults.cohort.index,
        horizon_days=defaults.cohort.horizon_days,
        observation_gap_days=defaults.cohort.observation_gap_days,
        source=json.dumps(os.path.relpath(source.resolve(), directory.resolve()), ensure_ascii=False),
        format=format_line,
        formats=", ".join(FORMATS),
        table=next(iter(tables)),
        columns="\n".join(
            f"#   {table}: {{{', '.join(f'{column}: {column}' for column in columns)}}}"
            for table, columns in tables.items()
        ),
    )
    write_atomically(path, text.encode())
    return path
