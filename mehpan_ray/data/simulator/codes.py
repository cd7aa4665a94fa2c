"""The simulated population's codes: their frequencies, treatments and effects on risk.

None of this depends on the seed, so two seeds give two samples of one population. The listed conditions have real
ICD-10 and ATC codes. The other codes only have a real code's form, and every effect is invented.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

DIAGNOSIS_CODE_COUNT = 6667
DRUG_CODE_COUNT = 2000
PROFILE_COUNT = 12
HYPERTENSION = "I10"
TREATMENT_COUNT = 4  # drugs per diagnosis


class Condition(NamedTuple):
    code: str
    usual_drug: str
    effect: float  # on the log odds of any outcome
    subtype_effect: float  # from -1 for cerebrovascular to 1 for cardiovascular


CHRONIC_CONDITIONS = (
    Condition("E785", "C10AA05", 0.5, 0.5),  # hyperlipidaemia
    Condition("E119", "A10BA02", 0.9, 0.3),  # type 2 diabetes
    Condition("K219", "A02BC01", 0.0, 0.0),  # reflux
    Condition("M179", "M01AE01", 0.0, 0.0),  # arthrosis of the knee
    Condition("E669", "A08AB01", 0.4, 0.3),  # obesity
    Condition("F329", "N06AB06", 0.0, 0.0),  # depression
    Condition("N183", "C03CA01", 0.9, 0.0),  # chronic kidney disease
    Condition("E039", "H03AA01", 0.0, 0.0),  # hypothyroidism
    Condition("I480", "B01AF01", 1.3, -1.0),  # atrial fibrillation
    Condition("F172", "N07BA01", 0.8, 0.3),  # tobacco dependence
    Condition("J449", "H02AB06", 0.4, 0.3),  # chronic obstructive lung disease
    Condition("M819", "M05BA04", 0.0, 0.0),  # osteoporosis
    Condition("I500", "C07AB07", 1.1, 1.0),  # heart failure
    Condition("I739", "B01AC06", 1.2, 0.3),  # peripheral vascular disease
    Condition("M109", "M04AA01", 0.3, 0.0),  # gout
    Condition("G473", "N06BA07", 0.5, -0.3),  # sleep apnoea
)
ACUTE_CONDITIONS = (
    Condition("J069", "N02BE01", 0.0, 0.0),  # upper respiratory infection
    Condition("Z000", "J07BB02", -0.6, 0.0),  # general examination
    Condition("M545", "M01AB05", 0.0, 0.0),  # low back pain
    Condition("R074", "C01DA02", 1.0, 1.0),  # chest pain
    Condition("N390", "J01XE01", 0.0, 0.0),  # urinary infection
    Condition("R42", "N07CA01", 0.6, -1.0),  # dizziness
    Condition("Z713", "A11CC05", -0.7, 0.0),  # dietary counselling
    Condition("R060", "R03AC02", 0.6, 1.0),  # breathlessness
    Condition("R51", "N02CC01", 0.3, -0.5),  # headache
    Condition("R55", "B05BB01", 0.8, -0.3),  # syncope
    Condition("G459", "B01AC04", 1.6, -1.0),  # transient ischaemic attack
    Condition("R943", "C01EB15", 1.0, 1.0),  # abnormal cardiovascular function test
)
ANTIHYPERTENSIVES = ("C08CA01", "C09CA01", "C03AA03", "C09AA05")
DRUG_EFFECTS = {"C10AA05": -0.5, "C08CA01": -0.3, "C09CA01": -0.3, "B01AF01": -0.4, "M01AE01": 0.6, "H02AB06": 0.6}


@dataclass(frozen=True, kw_only=True, eq=False)
class CodeCatalog:
    """A uniform draw from the last axis of a `*_table` follows the codes' frequencies."""

    diagnoses: np.ndarray  # str [diagnoses], sorted
    drugs: np.ndarray  # str [drugs], sorted
    rank: np.ndarray  # [diagnoses], 0 for the most frequent
    chronic_table: np.ndarray  # [PROFILE_COUNT, table size]
    acute_table: np.ndarray  # [PROFILE_COUNT, table size]
    drug_table: np.ndarray  # [table size]
    treatments: np.ndarray  # [diagnoses, TREATMENT_COUNT], the usual drug first
    drug_types: np.ndarray  # [drugs], an index into TYPES
    diagnosis_effects: np.ndarray  # [diagnoses], sparse
    subtype_effects: np.ndarray  # [diagnoses], sparse
    drug_effects: np.ndarray  # [drugs], sparse

    @property
    def hypertension_index(self) -> int:
        return int(np.searchsorted(self.diagnoses, HYPERTENSION))


def _generate_diagnosis_codes(rng: np.random.Generator) -> list[str]:
    """Return shuffled codes below 560 three-character parents, outside the entry and outcome code sets."""
    candidates = [f"{letter}{number:02}" for letter in "ABCDEFGHJKLMNRSTZ" for number in range(100)]
    candidates += [f"I{number}" for number in (*range(30, 52), *range(70, 90))]
    suffixes = [*map(str, range(10)), *(f"{digit}{last}" for digit in range(10) for last in "019")]
    parents = rng.choice(candidates, 560, replace=False)
    return rng.permutation([parent + suffix for parent in parents for suffix in suffixes]).tolist()


def _generate_drug_codes(rng: np.random.Generator) -> list[str]:
    count = 2 * DRUG_CODE_COUNT  # some are duplicates
    levels = [rng.choice(list(letters), count) for letters in ("ABCDGHJLMNRS", "1234567", "ABCX", "ABCDE")]
    numbers = rng.integers(1, 20, count)
    return [f"{a}0{b}{c}{d}{number:02}" for a, b, c, d, number in zip(*levels, numbers, strict=True)]


def _build_inverse_cdf_table(weights: np.ndarray, size: int = 2**18) -> np.ndarray:
    """Return `size` indices into `weights`, each repeated in proportion to its weight."""
    return np.searchsorted(np.cumsum(weights) / weights.sum(), (np.arange(size) + 0.5) / size).astype(np.int16)


@cache
def get_code_catalog() -> CodeCatalog:
    rng = np.random.default_rng(6667)
    conditions = (*CHRONIC_CONDITIONS, *ACUTE_CONDITIONS)
    condition_codes, usual_drugs, condition_effects, condition_subtype_effects = zip(*conditions, strict=True)
    diagnoses_by_rank = [*dict.fromkeys([HYPERTENSION, *condition_codes, *_generate_diagnosis_codes(rng)])]
    diagnoses, rank = np.unique(diagnoses_by_rank[:DIAGNOSIS_CODE_COUNT], return_index=True)
    drugs_by_rank = [*dict.fromkeys([*ANTIHYPERTENSIVES, *usual_drugs, *_generate_drug_codes(rng)])]
    drugs, drug_rank = np.unique(drugs_by_rank[:DRUG_CODE_COUNT], return_index=True)
    condition_indices = np.searchsorted(diagnoses, condition_codes)

    is_chronic = rng.random(DIAGNOSIS_CODE_COUNT) < 0.2
    is_chronic[condition_indices] = np.arange(len(conditions)) < len(CHRONIC_CONDITIONS)
    # Each patient profile has a frequency multiplier per ICD chapter, so that diagnoses are correlated.
    chapters = np.unique(diagnoses.astype("U1"), return_inverse=True)[1]
    multipliers = rng.lognormal(0, 0.7, (PROFILE_COUNT, chapters.max() + 1))
    frequencies = (rank > 0) * (rank + 8.0) ** -1.1 * multipliers[:, chapters]

    drug_table = _build_inverse_cdf_table((drug_rank > 25) * (drug_rank + 5.0) ** -1.1)
    treatments = rng.choice(drug_table, (DIAGNOSIS_CODE_COUNT, TREATMENT_COUNT))
    treatments[condition_indices, 0] = np.searchsorted(drugs, usual_drugs)
    treatments[rank == 0] = np.searchsorted(drugs, ANTIHYPERTENSIVES)

    is_planted = (rank > len(conditions)) & (rng.random(DIAGNOSIS_CODE_COUNT) < np.where(rank < 500, 0.15, 0.02))
    signs = is_planted * rng.choice([-1, 1], DIAGNOSIS_CODE_COUNT)
    diagnosis_effects = signs * rng.uniform(0.4, 1.2, DIAGNOSIS_CODE_COUNT)
    diagnosis_effects[condition_indices] = condition_effects
    subtype_effects = is_planted * rng.uniform(-1, 1, DIAGNOSIS_CODE_COUNT)
    subtype_effects[condition_indices] = condition_subtype_effects
    is_planted_drug = (drug_rank > 32) & (drug_rank < 200) & (rng.random(DRUG_CODE_COUNT) < 0.12)
    drug_effects = is_planted_drug * rng.normal(0, 0.5, DRUG_CODE_COUNT)
    drug_effects[np.searchsorted(drugs, list(DRUG_EFFECTS))] = list(DRUG_EFFECTS.values())
    return CodeCatalog(
        diagnoses=diagnoses,
        drugs=drugs,
        rank=rank,
        chronic_table=np.stack([_build_inverse_cdf_table(row * is_chronic) for row in frequencies]),
        acute_table=np.stack([_build_inverse_cdf_table(row * ~is_chronic) for row in frequencies]),
        drug_table=drug_table,
        treatments=treatments,
        drug_types=np.where(drug_rank < 32, 1, rng.choice([1, 2, 3], DRUG_CODE_COUNT, p=[0.75, 0.15, 0.1])),
        diagnosis_effects=diagnosis_effects,
        subtype_effects=subtype_effects,
        drug_effects=drug_effects,
    )
