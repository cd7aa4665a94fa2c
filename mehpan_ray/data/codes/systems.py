"""Code systems: the form of each one's codes, and the token that a model sees for a code."""

import re
import unicodedata
from itertools import compress
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

SYSTEMS = ("unknown", "icd9", "icd10", "snomed", "omop", "other", "read")
ICD_SYSTEMS = ("icd9", "icd10")
STATUSES = ("confirmed", "unconfirmed", "history")
CONFIRMED, UNCONFIRMED, HISTORY = STATUSES
# Without dots. With no system given, the form decides: SNOMED 410429000 is not ICD-9 410.4.
ICD_PATTERNS = {"icd9": r"\d{3,5}|V\d{2,4}|E\d{3,4}", "icd10": r"[A-Z]\d[0-9A-Z]\S*"}
_ICD9, _ICD10 = (re.compile(pattern) for pattern in ICD_PATTERNS.values())


class Code(NamedTuple):
    """One distinct code of a table, with all that decides which code sets it matches."""

    text: str  # normalized
    system: str  # one of SYSTEMS
    is_declared: bool  # the data or the study file named the system
    status: str = CONFIRMED
    concept: str = ""  # the row's OMOP concept id
    is_overridden: bool = False  # `concept` contradicts `text`, which therefore matches no ICD item
    ambiguity: str = ""  # why the meaning of `text` is not certain: a key of outcomes.AMBIGUITY_MESSAGES


def normalize_codes(codes: pa.Array) -> pa.Array:
    """Remove dots, outer spaces and letter case from `codes`."""
    return pc.utf8_upper(pc.utf8_trim_whitespace(pc.replace_substring(pc.utf8_normalize(codes, "NFKC"), ".", "")))


def normalize_code(code: str, system: str) -> str:
    """As `normalize_codes`, for one diagnosis. A Read code keeps its case, and is padded to five characters."""
    if system == "read":
        return (code[:5] if re.fullmatch(r".{5}\d\d", code) else code).ljust(5, ".")  # two digits are a term code
    code = unicodedata.normalize("NFKC", code).strip().upper()
    if re.fullmatch(r"\d\d?\.\d\d?", code):  # a spreadsheet turns 041.01, an infection, into 41.01
        code = code.zfill(len(code) + 3 - code.index("."))
    if system in ("icd10", "unknown") and (padded := re.fullmatch(r"([A-Z]\d\d)\.?X|([A-Z]\d\d[.\d]*)-", code)):
        code = padded[1] or padded[2]  # I10X and I21.- are categories with a filler
    return code.replace(".", "").strip()


def infer_icd_systems(code: str) -> tuple[str, ...]:
    """Return the ICD revisions that the form of `code`, with any dot, allows."""
    text = normalize_code(code, "unknown")
    is_icd9 = bool(_ICD9.fullmatch(text))
    is_icd10 = bool(_ICD10.fullmatch(text))
    if is_icd9 and is_icd10 and text[0] == "E":
        # ICD-9 has E000-E030 and E800-E999 with the dot after four characters; ICD-10 has it after three.
        dot_index = code.strip().find(".")
        is_icd9 = dot_index != 3 and not "E031" <= text < "E8"
        is_icd10 = not is_icd9 or (dot_index != 4 and text < "E9")
    return tuple(compress(ICD_SYSTEMS, (is_icd9, is_icd10)))


def get_token(code: Code, prefix_length: int | None) -> str:
    """Return the model input for `code`. No token, and no prefix of one, belongs to two of ICD-9, ICD-10 and Read."""
    if code.system == "read":
        return f"#{code.text}"
    text = code.text[:prefix_length] if code.system in ICD_SYSTEMS else code.text
    return text.lower() if code.system == "icd9" else text
