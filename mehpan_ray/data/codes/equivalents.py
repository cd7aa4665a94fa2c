"""Weighted links between ICD-9 and ICD-10 tokens of any length, from both General Equivalence Mappings (GEMs).

The GEMs link complete codes and have no frequencies. A shorter token stands for the complete codes below it, each
weighted by an estimate of its use.
"""

from collections import Counter, defaultdict
from functools import cache

from mehpan_ray.data.codes.icd_tables import CATEGORY_LENGTH, find_descendants, get_icd_system, load_gem

_OTHER_SYSTEM = {"icd9": "icd10", "icd10": "icd9"}
_UNSPECIFIED_WEIGHT = 4.0  # coders use the "unspecified" codes most
_REVERSE_LINK_WEIGHT = 0.25  # of all the links that only the opposite GEM has; a code's own GEM entries have 1


class _CodeSystem:
    """The complete codes of one system, and their links to the other."""

    def __init__(self, system: str) -> None:
        self._targets = load_gem(system)
        self._sources = defaultdict(list)
        for source, targets in load_gem(_OTHER_SYSTEM[system]).items():
            for target in targets:
                self._sources[target].append(source)
        self._codes = sorted({**self._targets, **self._sources})
        self._subcategory_sizes = Counter(code[: CATEGORY_LENGTH + 1] for code in self._codes)

    def list_codes(self, prefix: str) -> list[str]:
        return self._codes[find_descendants(self._codes, prefix)]

    def estimate_use(self, code: str) -> float:
        """Return a weight that is equal among subcategories, and higher for digits that mean "unspecified"."""
        subcategory, extension = code[: CATEGORY_LENGTH + 1], code[CATEGORY_LENGTH + 1 :]
        unspecified_count = subcategory.endswith("9") + (not extension.strip("09XA"))
        return _UNSPECIFIED_WEIGHT**unspecified_count / self._subcategory_sizes[subcategory]

    def get_link_weights(self, code: str) -> dict[str, float]:
        sources, targets = self._sources.get(code, []), self._targets.get(code, [])
        weights = {source: _REVERSE_LINK_WEIGHT / len(sources) for source in sources}
        for target in targets:
            weights[target] = weights.get(target, 0) + 1 / len(targets)
        return weights


_load_code_system = cache(_CodeSystem)


@cache
def get_complete_codes(token: str) -> dict[str, float]:
    """Return the complete codes that `token` stands for, with weights that add up to 1. Empty if it is not ICD."""
    if not (system := get_icd_system(token)):
        return {}
    code_system = _load_code_system(system)
    return _normalize({code: code_system.estimate_use(code) for code in code_system.list_codes(token)})


@cache
def get_equivalents(token: str) -> dict[str, float]:
    """Return the other system's complete codes for `token`, with weights that add up to 1. Empty if it has none."""
    weights: dict[str, float] = defaultdict(float)
    for code, code_weight in get_complete_codes(token).items():
        links = _normalize(_load_code_system(get_icd_system(token)).get_link_weights(code))
        for equivalent, link_weight in links.items():
            weights[equivalent] += code_weight * link_weight
    return _normalize(weights)


def _normalize(weights: dict[str, float]) -> dict[str, float]:
    total = sum(weights.values())
    return {code: weight / total for code, weight in weights.items()}
