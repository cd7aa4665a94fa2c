"""What runs of revision 1 need: the diagnosis tokens that their models learned, and the code sets of their labels."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mehpan_ray.data.codes.systems import ICD_PATTERNS, ICD_SYSTEMS, SYSTEMS, normalize_codes
from mehpan_ray.data.sources.views import DictionaryColumn

CODE_SETS = {
    "hypertension": "I10-I16 401-405 snomed:38341003 snomed:59621000 omop:316866 omop:320128",
    "cardiovascular": "I20-I25 410-414 snomed:53741008 snomed:22298006 snomed:414545008 snomed:401303003 "
    "snomed:401314000 omop:317576 omop:4329847",
    "cerebrovascular": "I60-I69 430-434 436-438 snomed:230690007 omop:381316",
}


def build_tokens(cell: DictionaryColumn, system: np.ndarray, prefix_length: int | None) -> DictionaryColumn:
    """A token is the whole cell, whatever its system, and however many codes it holds."""
    names = cell.values
    for digit_count in (1, 2):
        names = pc.replace_substring_regex(names, rf"^(\d{{{digit_count}}}\.\d\d?)$", r"0\1")
    names = normalize_codes(names)
    if not prefix_length:
        return DictionaryColumn(cell.index, names)
    has_icd_form = pc.match_substring_regex(names, f"^({'|'.join(ICD_PATTERNS.values())})$").to_numpy(
        zero_copy_only=False
    )
    is_icd = np.where(system == 0, has_icd_form[cell.index], np.isin(system, [*map(SYSTEMS.index, ICD_SYSTEMS)]))
    prefixes = pc.utf8_slice_codeunits(names, 0, prefix_length)
    return DictionaryColumn(cell.index + len(names) * is_icd.astype(np.int32), pa.concat_arrays([names, prefixes]))
