"""Keeps a command's output out of the extract that it reads."""

from pathlib import Path

from mehpan_ray.data.data_argument import Data, is_simulated
from mehpan_ray.data.sources.layout import find_layout
from mehpan_ray.data.sources.maps import normalize_label
from mehpan_ray.data.sources.table_files import is_part_name
from mehpan_ray.data.study import open_study
from mehpan_ray.errors import UserError


def require_outside_extract(output_directory: Path, data: Data) -> None:
    """Reject an `output_directory` whose files a later command could read as tables of the extract `data`."""
    if is_simulated(data):
        return
    study = open_study(data)
    directory = output_directory.resolve()
    if not isinstance(study.source, Path) or not directory.is_relative_to(study.source):
        return
    if directory != study.source:
        layout = find_layout(study)
        top_level = study.source / directory.relative_to(study.source).parts[0]
        is_table_name = any(is_part_name(normalize_label(top_level.name), table.name) for table in layout.tables)
        if not is_table_name and not any(file.is_relative_to(top_level) for file in layout.files):
            return
    raise UserError(f"--out would write among the tables of the extract {study.source}. Give a path outside it.")
