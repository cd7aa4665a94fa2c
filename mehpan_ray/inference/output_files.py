"""The files of `predict`: the scores and their side files, which are replaced together."""

import io
import json
import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from mehpan_ray.checksums import CHECKSUM_PLACEHOLDER, embed_checksum, has_embedded_checksum, matches_embedded_checksum
from mehpan_ray.data.data_argument import Data, normalize_data
from mehpan_ray.data.output_location import require_outside_extract
from mehpan_ray.errors import UserError
from mehpan_ray.files import open_durably
from mehpan_ray.inference.scoring import predict_risk
from mehpan_ray.output import remove_empty_directories
from mehpan_ray.scratch import create_scratch_directory, remove_stale_directories
from mehpan_ray.signals import defer_interrupts


def write_predictions(
    run: Path, data: Data, output_path: Path, *, explain: bool = False, patient_id: str | None = None, **options: Any
) -> list[str]:
    """Write the scores and any explanation with mode 0600, and return the lines to print.

    `options` are keywords of `predict_risk`.
    """
    if output_path.suffix != ".parquet":
        raise UserError(f"--out must name a .parquet file; got {output_path}.")
    data = normalize_data(data)
    require_outside_extract(output_path.parent, data)
    events_path = output_path.with_suffix(".events.parquet")
    timeline_path = output_path.with_suffix(".timeline.svg")
    side_paths = [events_path, timeline_path]
    should_explain = explain or patient_id is not None
    _require_replaceable([output_path, *side_paths] if should_explain else [output_path])

    predictions = predict_risk(run, data, **options)
    contents = {output_path: _serialize_table(iter([predictions.patients]))}
    if should_explain:
        checksum_comment = f"<!-- {CHECKSUM_PLACEHOLDER} -->\n".encode()
        contents[timeline_path] = embed_checksum(predictions.timeline(patient_id) + checksum_comment)
        contents[events_path] = _serialize_table(predictions.generate_events(patient_id))
    _replace_files(output_path.parent, contents, side_paths)
    edited_paths = [path for path in side_paths if path not in contents and path.exists()]
    return [
        *predictions.notes,
        *(f"Wrote {path}" for path in contents),
        *(f"{path} is not from this call, and was not changed." for path in edited_paths),
    ]


def _serialize_table(batches: Iterator[pd.DataFrame]) -> bytes:
    """pandas preserves `attrs`, so a copy that a user edits and saves fails the checksum."""
    first_batch = next(batches)
    attributes = json.dumps(first_batch.attrs | {"checksum": CHECKSUM_PLACEHOLDER})
    schema = pa.Schema.from_pandas(first_batch, preserve_index=False).with_metadata({"PANDAS_ATTRS": attributes})
    file = io.BytesIO()
    with pq.ParquetWriter(file, schema) as writer:
        for batch in chain([first_batch], batches):
            writer.write_table(pa.Table.from_pandas(batch, schema, preserve_index=False))
    return embed_checksum(file.getvalue())


def _replace_files(directory: Path, contents: dict[Path, bytes], side_paths: list[Path]) -> None:
    new_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        remove_stale_directories(directory)
        with create_scratch_directory("scores-", directory) as staging_directory:
            for path, content in contents.items():
                with open_durably(staging_directory / path.name) as file:
                    os.fchmod(file.fileno(), 0o600)
                    file.write(content)
            _require_replaceable(list(contents))
            with defer_interrupts():
                # In this order, not even SIGKILL leaves a side file beside the scores of another call.
                for path in filter(_is_unmodified_output, side_paths):
                    path.unlink()
                for path in contents:
                    (staging_directory / path.name).replace(path)
    finally:
        remove_empty_directories(new_directories)


def _require_replaceable(paths: list[Path]) -> None:
    for path in paths:
        if os.path.lexists(path) and not _is_unmodified_output(path):
            raise UserError(f"{path} exists and is not an unedited file from predict. Move it, or give another --out.")


def _is_unmodified_output(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    data = path.read_bytes()
    return matches_embedded_checksum(data) if has_embedded_checksum(data) else _is_legacy_output(path.suffix, data)


def _is_legacy_output(suffix: str, data: bytes) -> bool:
    """Recognize the files of a release that embedded no checksum by their labels, metadata and last column."""
    if suffix == ".svg":
        return b">Contribution to the log odds<" in data and b">Red raises the score and blue lowers it" in data
    try:
        table = pd.read_parquet(io.BytesIO(data))
    except (ValueError, OSError):
        return False
    has_metadata = table.attrs.keys() == {"format_version", "model", "marks"}
    return has_metadata and table.columns[-1] in ("unknown_code_share", "contribution")
