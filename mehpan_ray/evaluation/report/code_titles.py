"""The titles of the codes that the report names."""

import pandas as pd

from mehpan_ray.data.analytes import ANALYTES
from mehpan_ray.data.codes.titles import get_titles
from mehpan_ray.data.schema import MEASUREMENTS


def find_code_titles(table_names: pd.Series, codes: pd.Series) -> list[str]:
    """Return the title of each of `codes` in its table, or "" if it has none."""
    titles = {name: get_titles(table_codes.unique(), name) for name, table_codes in codes.groupby(table_names)}
    titles[MEASUREMENTS.name] = {analyte.entry: analyte.title for analyte in ANALYTES.values()}
    return [titles[name].get(code, "") for name, code in zip(table_names, codes, strict=True)]
