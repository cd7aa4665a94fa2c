"""Maps source values to kinds, types, systems, sexes, labels and statuses. A study's `maps` adds spellings."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence

from mehpan_ray.data.codes.systems import STATUSES, SYSTEMS
from mehpan_ray.data.schema import KINDS, TYPES

TARGETS = {
    "kind": KINDS,
    "type": TYPES,
    "system": SYSTEMS,
    "sex": ("unknown", "female", "male"),
    "status": STATUSES,
}
# Spellings after `normalize_label`. The numbers are OMOP concept ids.
_SPELLINGS = {
    "kind": {
        "unknown": "0",
        "outpatient": "op opd ambulatory wellness office clinic virtual 9202 581477 5083 8756 8883 38004207",
        "inpatient": "ip ipd admission icu 9201 262 8717 32037",
        "emergency": "er ed emergencyroom urgentcare 9203 8870 8782 581385",
        "other": "home hospice snf 42898160 581476 581458 32036 581478",
    },
    "type": {
        "unknown": "0",
        "pill": "tablet capsule oral po pong ng sl sublingual buccal enteral 4132161 4167540 4132711 4292110",
        "injection": "im sc sq subcut id ij ivbolus ivpush intramuscular subcutaneous intradermal "
        "4302612 4142048 4156706",
        "infusion": "sap iv ivdrip ivpca intravenous 4171047",
        "other": "ih neb inhalation tp topical td transdermal pr rectal nu nas nasal vg vaginal ophthalmic ou os od "
        "botheyes lefteye righteye bothears leftear rightear dialys dwell "
        "45956874 4263689 4290759 4262099 4262914 4184451 4023156 4057765",
    },
    "system": {
        "icd9": "9 icd9cm",
        "icd10": "10 icd10cm icd10gm icd10am icd10ca icd10cn cim10 kcd kcd7 httphl7orgfhirsidicd10cm",
        "snomed": "snomedct sct httpsnomedinfosct",
        "read": "read2 readv2 read3 readv3 ctv3",
    },
    "sex": {"unknown": "0 u 8551", "female": "f woman 8532", "male": "m man 8507"},
    "label": {},
    "status": {
        "confirmed": "unknown active inactive resolved remission recurrence relapse chronic final definite primary "
        "secondary admitting admission discharge diagnosisof gesichert",
        "unconfirmed": "ruledout ruleout ro excluded refuted enteredinerror deleted suspected suspect provisional "
        "preliminary preliminarydiagnosis differential tentative possible possiblediagnosisof probable query "
        "ausgeschlossen ausschluss verdacht verdachtauf familyhistory familyhistoryof",
        "history": "historyof pasthistory personalhistory statuspost zustandnach",
    },
}
NULL_MARKERS = ("NULL", "\\N")  # how databases export an empty cell
# The certainty letters of ICD-10-GM. Elsewhere A means active, so they apply only to a column that has G.
CERTAINTY_LETTERS = {"G": "confirmed", "V": "unconfirmed", "A": "unconfirmed", "Z": "history"}
# The first match is used, so that a "prefilled syringe for infusion" is an infusion.
_DOSE_FORMS = {
    "infusion": re.compile(r"\b(infusion|intravenous|iv|drip)\b"),
    "injection": re.compile(r"\b(inj|\w*inject\w*|syringe|vaccine)\b"),
    "pill": re.compile(r"\b(tab(let)?s?|cap(sule)?s?|pill|oral|\d+ day pack)\b"),
    "other": re.compile(
        r"\b(inhal\w+|neb|topical|transdermal|patch|cream|ointment|spray|drops|ophthalmic|suppository|implant|"
        r"vaginal|intrauterine)\b"
    ),
}


def get_label_targets(outcome_names: Iterable[str]) -> tuple[str, ...]:
    """Return the values of a labels table. With `case`, the first outcome code after the index date gives the label."""
    return ("unknown", "none", *outcome_names, "case")


def normalize_label(text: str) -> str:
    """Return `text` in NFKC, without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", text)).casefold()


def normalize_value(text: str) -> str:
    """Return `normalize_label(text)`, but keep what distinguishes values: a number's sign and decimals, and symbols."""
    text = unicodedata.normalize("NFKC", text).strip().replace("\N{MINUS SIGN}", "-")
    if text in NULL_MARKERS:
        return ""
    if number := re.fullmatch(r"\+?(-?\d+)(?:[.,](\d*?)0*)?", text):
        return f"{number[1]}.{number[2] or ''}".rstrip(".")
    return normalize_label(text) + "".join(re.findall(r"[+<>=]|-$", text)) or text


def map_values(
    column: str,
    values: list[str],
    study_map: Mapping[str, str],
    targets: Sequence[str],
    normalize: Callable[[str], str] = normalize_value,
) -> list[int]:
    """Return the index in `targets` of each of `values`, or -1 for one that no map has."""
    shipped = {"": targets[0]} | {normalize_label(name): name for name in targets}
    shipped |= {word: name for name, words in _SPELLINGS[column].items() for word in words.split()}
    if column == "status" and "g" in map(normalize, values):
        shipped |= {letter.lower(): name for letter, name in CERTAINTY_LETTERS.items()}
    # Keys that differ only in case or punctuation, and have different targets, match only as they are written.
    normalized: dict[str, str | None] = {}
    for key, name in study_map.items():
        normalized[normalize(key)] = name if normalized.get(normalize(key), name) == name else None

    def find_target(value: str) -> str | None:
        key = normalize(value)
        is_punctuation = key.strip("-.?") == ""
        return study_map.get(value.strip()) or normalized.get(key, shipped.get("" if is_punctuation else key))

    return [targets.index(name) if name in targets else -1 for name in map(find_target, values)]


def infer_drug_type(name: str) -> int:
    lower = name.lower()
    return TYPES.index(next((form for form, words in _DOSE_FORMS.items() if words.search(lower)), "unknown"))
