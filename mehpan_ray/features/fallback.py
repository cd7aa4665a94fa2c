"""Chooses the known code that stands in for a code that a fit did not see."""

import re
from functools import cache, cached_property

import numpy as np

from mehpan_ray.data.codes.equivalents import get_complete_codes, get_equivalents
from mehpan_ray.data.codes.icd9 import is_local_dictionary
from mehpan_ray.data.codes.icd_tables import find_descendants, get_icd_system, list_ancestors
from mehpan_ray.data.schema import DIAGNOSES, MEDICATIONS

_ATC_PATTERN = re.compile(r"[A-Z][0-9]{2}[A-Z]([A-Z]([0-9]{2})?)?")
_ATC_ANCESTOR_LENGTHS = 7, 5, 4  # substance, chemical subgroup, pharmacological subgroup


@cache
def _get_recoding_probabilities(token: str) -> dict[str, float]:
    """Return, for each token of the other ICD system, the probability that its records are recoded as `token`."""
    candidates = sorted({prefix for code in get_equivalents(token) for prefix in list_ancestors(code)})
    return {candidate: _sum_equivalents_by_prefix(candidate).get(token, 0.0) for candidate in candidates}


@cache
def _sum_equivalents_by_prefix(token: str) -> dict[str, float]:
    totals: dict[str, float] = {}
    for code, weight in get_equivalents(token).items():
        for prefix in list_ancestors(code):
            totals[prefix] = totals.get(prefix, 0.0) + weight
    return totals


class CodeFallback:
    """The substitutes among one table's known codes. `frequency_ranks` is 1 for the code that most patients have."""

    def __init__(self, table_name: str, known_codes: np.ndarray, frequency_ranks: np.ndarray) -> None:
        self._table_name = table_name
        self._codes: list[str] = known_codes.tolist()
        self._ranks: dict[str, int] = dict(zip(self._codes, frequency_ranks.tolist(), strict=True))
        self._substitutes = {code: code for code in self._codes}

    def substitute_codes(self, codes: np.ndarray) -> np.ndarray:
        """Return `codes` with each unknown code replaced by its substitute, if it has one."""
        code_list = codes.tolist()
        for code in code_list:
            if code not in self._substitutes:
                self._substitutes[code] = self._find_substitute(code) or code
        return np.array([self._substitutes[code] for code in code_list], str)

    @cached_property
    def _icd_codes(self) -> list[str]:
        """The known ICD diagnoses. The numbers of a local dictionary only have ICD-9's form."""
        codes = list(filter(get_icd_system, self._codes)) if self._table_name == DIAGNOSES.name else []
        numbers = list(filter(str.isdigit, codes))
        return [code for code in codes if not code.isdigit()] if numbers and is_local_dictionary(numbers) else codes

    @cached_property
    def _systems(self) -> set[str | None]:
        return set(map(get_icd_system, self._icd_codes))

    def _find_substitute(self, code: str) -> str | None:
        if self._table_name == MEDICATIONS.name and _ATC_PATTERN.fullmatch(code):
            relatives = (self._find_relative(code[:length], self._codes) for length in _ATC_ANCESTOR_LENGTHS)
            return next(filter(_ATC_PATTERN.fullmatch, filter(None, relatives)), None)
        if not self._systems or not (system := get_icd_system(code)):
            return None
        for prefix in list_ancestors(code):
            if self._systems != {system} and (equivalent := self._find_equivalent(prefix)):
                return equivalent
            if relative := self._find_relative(prefix, self._icd_codes):
                return relative
        return None

    def _find_equivalent(self, token: str) -> str | None:
        """Return the known code of the other system that is most probable given `token`, by Bayes' and Zipf's laws."""
        scores = {
            code: round(probability / self._ranks[code], 12)
            for candidate, probability in _get_recoding_probabilities(token).items()
            if (code := self._codes_by_mapped_token.get(candidate))
        }
        return max(scores, key=scores.__getitem__, default=None)

    @cached_property
    def _codes_by_mapped_token(self) -> dict[str, str]:
        """A known code that the mappings lack, such as the WHO's I50.0, is reached through its nearest ancestor."""
        codes: dict[str, str] = {}
        for code in sorted(self._icd_codes, key=self._ranks.__getitem__):
            codes.setdefault(next(filter(get_complete_codes, list_ancestors(code)), code), code)
        return codes

    def _find_relative(self, prefix: str, sorted_codes: list[str]) -> str | None:
        """Return `prefix` if it is among `sorted_codes`, and else the most frequent of them below it."""
        relatives = sorted_codes[find_descendants(sorted_codes, prefix)]
        return min(relatives, key=lambda code: (code != prefix, self._ranks[code]), default=None)
