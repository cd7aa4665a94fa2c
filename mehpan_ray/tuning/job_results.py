"""The store of finished jobs: one record on disk for each trial or fit, from which a sweep resumes."""

import hashlib
import tempfile
from pathlib import Path

import numpy as np

from mehpan_ray.checksums import compute_file_checksum, has_embedded_checksum, read_arrays, read_json, write_json
from mehpan_ray.errors import DamagedFileError
from mehpan_ray.files import create_private_directory, open_atomically
from mehpan_ray.jobs import FORMAT_VERSION, Arrays, JobResult
from mehpan_ray.run_layout import QUARANTINE_DIRECTORY, RECORD_FILES, RECORDS_DIRECTORY
from mehpan_ray.signals import defer_interrupts


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4]) >> 1


class JobResultStore(dict[str, JobResult]):
    """A run's job results, by job key. A damaged record moves to `quarantine_directory`, so that its job runs again."""

    def __init__(self, output_directory: Path) -> None:
        create_private_directory(output_directory)
        self.output_directory = output_directory
        self.directory = output_directory / RECORDS_DIRECTORY
        self.quarantine_directory = output_directory / QUARANTINE_DIRECTORY
        self.damaged_paths: list[Path] = []
        for path in sorted(output_directory.glob(RECORD_FILES)):
            try:
                self[path.stem] = _read_record(path)
            except DamagedFileError as error:
                self._quarantine_record(path)
                self.damaged_paths.append(error.path)

    def add(self, result: JobResult, arrays: Arrays) -> None:
        """The JSON file is written last, so that a record that exists is complete."""
        path = self.directory / f"{result.job.key}.json"
        content = result.to_json()
        with defer_interrupts():
            if arrays:
                with open_atomically(path.with_suffix(".npz")) as file:
                    np.savez(file, allow_pickle=False, **arrays)
                content["arrays_checksum"] = compute_file_checksum(path.with_suffix(".npz"))
            write_json(path, content, format_version=FORMAT_VERSION)
            self[result.job.key] = result

    def list_results(self, model: str) -> list[JobResult]:
        return [result for result in self.values() if result.job.model == model]

    def read_arrays(self, result: JobResult) -> Arrays:
        return read_arrays(self.directory / f"{result.job.key}.npz")

    def delete_result(self, result: JobResult) -> None:
        (self.directory / f"{result.job.key}.json").unlink()
        del self[result.job.key]

    def _quarantine_record(self, record_path: Path) -> None:
        self.quarantine_directory.mkdir(exist_ok=True)
        directory = Path(tempfile.mkdtemp(prefix=f"{record_path.stem}-", dir=self.quarantine_directory))
        for path in filter(Path.exists, (record_path, record_path.with_suffix(".npz"))):
            path.rename(directory / path.name)


def _read_record(path: Path) -> JobResult:
    content = read_json(path, format_version=FORMAT_VERSION)
    try:
        result = JobResult.from_json(content)
    except (KeyError, TypeError, ValueError):
        raise DamagedFileError(path) from None
    if result.job.key != path.stem:
        raise DamagedFileError(path)
    arrays_path = path.with_suffix(".npz")
    arrays_checksum = content.get("arrays_checksum")
    if arrays_checksum and not (arrays_path.is_file() and compute_file_checksum(arrays_path) == arrays_checksum):
        raise DamagedFileError(arrays_path)
    if result.job.trial is None and result.state == "complete" and not has_embedded_checksum(path.read_bytes()):
        read_arrays(arrays_path)  # format 1 has only the CRCs of the archive
    return result
