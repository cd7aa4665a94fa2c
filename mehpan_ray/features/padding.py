"""Padded batches of patients with similar lengths, built on the device from one copy of the cohort."""

import threading
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from mehpan_ray.data.packed import Histories

_MIN_STEP_COUNT = 16
_LOG2_LENGTH_BIN_WIDTH = 0.25
_GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2


class PaddedEvents(NamedTuple):
    """One table's events for a batch, padded on the right to at least one step."""

    token: Tensor  # int64 [patient, time]
    kind: Tensor  # int64 [patient, time]
    duration: Tensor  # float32 [patient, time]
    length: Tensor  # int64 [patient]


class DeviceCohort(NamedTuple):
    """The concatenated events of all tables, followed by one padding event."""

    offsets: Tensor  # [table, patient + 1]
    code: Tensor  # an index into the tables' concatenated vocabularies
    kind: Tensor
    duration: Tensor


_upload_lock = threading.Lock()
_device_cohorts: WeakKeyDictionary[Histories, dict[torch.device, DeviceCohort]] = WeakKeyDictionary()


def _upload_cohort(histories: Histories, device: torch.device) -> DeviceCohort:
    offsets = []
    codes = []
    event_count = code_count = 0
    for events in histories.tables:
        offsets.append(events.offsets + event_count)
        codes.append(events.code + code_count)
        event_count += len(events.code)
        code_count += len(events.vocabulary)
    arrays = (
        np.stack(offsets),
        np.concatenate([*codes, [code_count]], dtype=np.int32),
        np.concatenate([*(events.kind for events in histories.tables), np.zeros(1, np.uint8)]),
        np.concatenate([*(events.duration for events in histories.tables), np.zeros(1, np.float32)]),
    )
    return DeviceCohort(*(torch.from_numpy(array).to(device) for array in arrays))


class DeviceInputs:
    """A fit's tokens, and the cohort, which each process uploads once to each device."""

    def __init__(self, histories: Histories, tokens: list[np.ndarray], device: torch.device) -> None:
        with _upload_lock:
            cohorts_by_device = _device_cohorts.setdefault(histories, {})
            if device not in cohorts_by_device:
                cohorts_by_device[device] = _upload_cohort(histories, device)
        self.cohort = cohorts_by_device[device]
        self.tokens = torch.from_numpy(np.concatenate([*tokens, [0]], dtype=np.int64)).to(device)
        self.lengths = np.stack([events.lengths for events in histories.tables], 1)

    def _pad_table(self, offsets: Tensor, rows: Tensor, step_count: int) -> PaddedEvents:
        cohort = self.cohort
        time = torch.arange(step_count, device=rows.device)
        start = offsets[rows]
        length = offsets[rows + 1] - start
        indices = torch.where(time < length[:, None], start[:, None] + time, len(cohort.code) - 1)
        return PaddedEvents(
            token=self.tokens[cohort.code[indices]],
            kind=cohort.kind[indices].long(),
            duration=cohort.duration[indices],
            length=length,
        )

    def build_batch(self, rows: Tensor, step_counts: tuple[int, ...]) -> list[PaddedEvents]:
        """Pad each table to its element of `step_counts`."""
        return [
            self._pad_table(offsets, rows, step_count)
            for offsets, step_count in zip(self.cohort.offsets, step_counts, strict=True)
        ]


def sort_into_buckets(lengths: np.ndarray, batch_size: int) -> np.ndarray:
    """Return a permutation whose consecutive batches have similar `lengths`, [patient, table].

    Patients are banded by the last table's length, then stably sorted by a bin of the other tables' total length.
    """
    batch_count = -(-len(lengths) // batch_size)
    band_size = batch_size * round(batch_count**0.5)
    band = np.empty(len(lengths), np.int64)
    band[np.argsort(lengths[:, -1], kind="stable")] = np.arange(len(lengths)) // band_size
    return np.lexsort((np.log2(lengths[:, :-1].sum(1) + 1) // _LOG2_LENGTH_BIN_WIDTH, band))


def draw_bucket_order(bucket_count: int, generator: np.random.Generator) -> np.ndarray:
    """Return a low-discrepancy permutation, in which any few consecutive buckets span the range of lengths.

    Length correlates with risk, so in a uniformly random order a run of long or short buckets biases the gradient.
    """
    return np.argsort(np.argsort((np.arange(bucket_count) * _GOLDEN_RATIO_CONJUGATE + generator.random()) % 1))


def round_step_counts(lengths: np.ndarray) -> tuple[int, ...]:
    """Round each table's maximum of `lengths` up to a power of two, which limits the number of CUDA graphs."""
    return tuple(max(_MIN_STEP_COUNT, 1 << int(max_length - 1).bit_length()) for max_length in lengths.max(0).clip(1))
