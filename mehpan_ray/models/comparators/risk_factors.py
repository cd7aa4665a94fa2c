"""Finds a risk equation's conditions, drugs and measurements in patients' histories. The lists are model-compiled."""

import re
from weakref import WeakKeyDictionary

import numpy as np

from mehpan_ray.data.packed import Events
from mehpan_ray.data.schema import DAYS_PER_YEAR

# Each pattern matches a whole token: ICD-10, ICD-9 and Read, then SNOMED CT, then OMOP concepts.
DIABETES = re.compile(
    r"E(0[89]|1[0-4])\w*|(249|250)\d{0,2}|#C10.*"
    r"|73211009|44054006|46635009|127013003|422034002|90781000119102|157141000119108|368581000119106"
    r"|201820|201826|201254"
)
CURRENT_SMOKING = re.compile(r"F17\d*|Z720|3051\d?|#137R\.|77176002|449868002|428041000124106|65568007|89765005|437264")
FORMER_SMOKING = re.compile(r"F172\d1|Z87891|v1582|30513|#137S\.|8517006")
# ATC, then the names of classes, then names that contain a substance or a brand, then Synthea's RxNorm products.
ANTIHYPERTENSIVE = re.compile(
    r"C0[23789]([A-Z]{1,2}\d{0,2})?"
    r"|ACEI?|ARB|CCB|ALDO|ALPHA|ANGIOTEN|BETA|CENTRAL|VASOD|DIUR_\w+|HCTZ"
    r"|.*(ANTI.?HYPERTENSIVE|DIURETIC|ACE.?INHIBITOR|(BETA|ALPHA|CHANNEL|RECEPTOR).?BLOCKER"
    r"|[A-Z]{3}PRIL(?![A-Z])|SARTAN|DIPINE|(?<!TIM)(?<!BUN)(?<!STANOZ)OLOL|LABETALOL|CARVEDILOL|THIAZIDE|THALIDONE|TALIDONE"
    r"|INDAPAMIDE|METOLAZONE|SEMIDE|BUMETANIDE|SPIRONOLACTONE|EPLERENONE|AMILORIDE|TRIAMTERENE|DILTIAZEM|VERAPAMIL"
    r"|AZOSIN|(?<!APRA)CLONIDINE|METHYLDOPA|HYDRALAZINE|ALISKIREN|NORVASC|ZESTRIL|COZAAR|DIOVAN|TOPROL|LOPRESSOR|LASIX).*"
    r"|310798|314076|308136|866412|866436|866924|856569"
)
STATIN = re.compile(
    r"C10(AA\d{0,2}|B[AX]?\d{0,2})|(.*[^A-Z])?STATINS?([^A-Z].*)?|.*(VASTATIN|LIPITOR|CRESTOR|ZOCOR|PRAVACHOL).*"
    r"|312961|314231|617310|617311"
)
_CURRENT_USE_DAYS = DAYS_PER_YEAR  # from the end of a drug's supply to the index date
_match_cache: WeakKeyDictionary[Events, dict[re.Pattern[str], np.ndarray]] = WeakKeyDictionary()


def match_codes(events: Events, pattern: re.Pattern[str]) -> np.ndarray:
    """Return whether `pattern` matches each code of `events.vocabulary`."""
    cache = _match_cache.setdefault(events, {})
    if pattern not in cache:
        cache[pattern] = np.array([bool(pattern.fullmatch(code)) for code in events.vocabulary.tolist()], bool)
    return cache[pattern]


def _find_patients(events: Events, indices: np.ndarray) -> np.ndarray:
    return np.searchsorted(events.offsets, indices, "right") - 1


def _find_latest_days(events: Events, indices: np.ndarray) -> np.ndarray:
    """Return each patient's days since the latest of the events `indices`, or infinity."""
    days = np.full(len(events.offsets) - 1, np.inf)
    np.minimum.at(days, _find_patients(events, indices), events.days[indices].astype(np.float64))
    return days


def find_diabetes(diagnoses: Events) -> np.ndarray:
    indices = np.flatnonzero(match_codes(diagnoses, DIABETES)[diagnoses.code])
    return np.isfinite(_find_latest_days(diagnoses, indices))


def find_current_smoking(diagnoses: Events) -> np.ndarray:
    """Return whether each patient's latest smoking code is of current smoking."""
    is_former = match_codes(diagnoses, FORMER_SMOKING)
    current_days, former_days = (
        _find_latest_days(diagnoses, np.flatnonzero(is_match[diagnoses.code]))
        for is_match in (match_codes(diagnoses, CURRENT_SMOKING) & ~is_former, is_former)
    )
    return np.isfinite(current_days) & (current_days <= former_days)


def find_current_use(medications: Events, pattern: re.Pattern[str]) -> np.ndarray:
    indices = np.flatnonzero(match_codes(medications, pattern)[medications.code])
    is_current = medications.days[indices] - np.expm1(medications.duration[indices]) <= _CURRENT_USE_DAYS
    return np.isfinite(_find_latest_days(medications, indices[is_current]))


def find_latest_values(measurements: Events, entry: str) -> np.ndarray:
    """Return the mean of each patient's numeric values of `entry` on the latest day that has any, or NaN."""
    assert measurements.value is not None
    indices = np.flatnonzero((measurements.vocabulary == entry)[measurements.code])
    indices = indices[np.isfinite(measurements.value[indices])]
    latest_days, patients = _find_latest_days(measurements, indices), _find_patients(measurements, indices)
    is_latest = measurements.days[indices] == latest_days[patients]
    counts = np.bincount(patients[is_latest], minlength=len(latest_days))
    totals = np.bincount(patients[is_latest], measurements.value[indices[is_latest]], len(latest_days))
    return totals / np.where(counts > 0, counts, np.nan)
