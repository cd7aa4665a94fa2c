"""The shipped code sets. They are model-compiled, from ICD-9-CM v32, ICD-10-CM 2024 and the GEMs between the two."""


def _prefix_items(prefix: str, items: str) -> list[str]:
    return [prefix + item for item in items.split()]


# A SNOMED or OMOP item after `=` does not match its descendants, which include traumatic or transient conditions.
CODE_SETS = {
    "hypertension": [
        *_prefix_items("icd10:", "I10-I16 I1A* N26.2*"),
        "icd9:401-405",
        *_prefix_items(
            "snomed:",
            "38341003 59621000 1201005 10725009 31992008 38481006 56218007 64715009 70272006 78975002 123799005",
        ),
        *_prefix_items("omop:", "316866 320128 439696 443919 444101 44782429"),
    ],
    "cardiovascular": [
        "icd10:I20-I25",
        *_prefix_items("icd9:", "410-414 429.2* 429.7*"),
        *_prefix_items(
            "snomed:",
            "53741008 22298006 414545008 401303003 401314000 4557003 54329005 57054005 70422006 73795002 87343002 "
            "194828000 233819005 394659003 413838009 443502000",
        ),
        *_prefix_items("omop:", "317576 4329847 312327 315286 315296 319844 321318 444406 764123 4185932 4270024"),
        *_prefix_items("history:icd10:", "I25.2* Z95.1* Z95.5* Z98.61*"),
        *_prefix_items("history:icd9:", "412* V45.81* V45.82*"),
        *_prefix_items("history:snomed:", "1755008 161502000 161503005 308065005 399211009 399261000 428375006"),
        *_prefix_items("history:omop:", "314666 42537730"),
    ],
    # Without 437.7, I67.0, I67.3, I67.83 and I67.84, which the GEMs map to codes that are not cerebrovascular disease.
    "cerebrovascular": [
        *_prefix_items("icd10:", "I60-I66 I67.1-I67.2 I67.4-I67.82 I67.85-I68 G46.3-G46.8"),
        "=icd10:I67",
        *_prefix_items("icd9:", "430-434 436* 437.0-437.6 437.8-437.9"),
        "=icd9:437",
        *_prefix_items(
            "snomed:",
            "230690007 422504002 432504007 20059004 64586002 71444005 75543006 95454007 95457000 95460007 230698000 "
            "230706003 371040005 371041009 413758000 1078001000000105",
        ),
        *_prefix_items("=snomed:", "1386000 21454007 62914000 274100004"),
        *_prefix_items("omop:", "381316 316437 372924 375557 441874 443454 4108356 4110192 4310996 4319328 35609033"),
        *_prefix_items("=omop:", "376713 381591 432923 439847"),
        *_prefix_items("history:icd10:", "I69* Z86.73*"),
        *_prefix_items("history:icd9:", "438* V12.54*"),
        *_prefix_items("history:snomed:", "195239002 275526006 429993008 440140008"),
        "history:omop:434056",
    ],
}


DEFAULT_OUTCOMES = ("cardiovascular", "cerebrovascular")
