import pytest

from mehpan_ray.data.codes.concepts import get_concept
from mehpan_ray.data.codes.icd_tables import compute_mapping_digest, load_ccs, load_gem
from mehpan_ray.data.codes.titles import get_title, get_titles


def test_installed_mappings_are_those_that_saved_models_expect():
    """A change here makes every saved model refuse to load."""
    assert compute_mapping_digest()[:16] == "db68cedc8a443c51"


def test_tables_are_read_whole():
    assert len(load_ccs()[1]) == 283  # AHRQ's 285 categories, less the two for missing and invalid codes
    assert load_gem("icd9").keys() <= load_ccs()[0].keys()
    assert load_gem("icd10")["I10"] == ["4010", "4011", "4019"]


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ("25000 E119", ("E11", "CCS49", "E00-E89")),
        ("401 4019 I10", ("I10", "CCS98", "I00-I99")),
        ("428 4280 I50 I500 I5022", ("I50", "CCS108", "I00-I99")),  # I50.0 is only in the WHO's edition
        ("e8490 Y92009", ("Y92", "CCS2621", "V00-Y99")),
        ("44054006 #G30.. HEART", ("", "", "")),
    ],
)
def test_both_revisions_have_the_same_concepts(tokens, expected):
    for token in tokens.split():
        assert tuple(get_concept(token, level) for level in ("category", "ccs", "chapter")) == expected


def test_shared_spellings_stay_apart():
    assert [get_concept(token, "chapter") for token in ("e8490", "E849", "v58", "V58")] == [
        "V00-Y99",
        "E00-E89",
        "Z00-Z99",
        "V00-Y99",
    ]


@pytest.mark.parametrize(
    ("token", "expected"),
    [
        ("I10", "Essential (primary) hypertension"),
        ("v4581", "Aortocoronary bypass status"),
        ("E11", "Type 2 diabetes mellitus"),
        ("410", "Acute myocardial infarction"),
        ("I500", "Heart failure"),
        ("780", "Other general symptoms, and related codes"),
        ("CCS98", "Essential hypertension"),
        ("I00-I99", "Diseases of the circulatory system"),
        ("44054006", ""),
        ("40177", ""),
    ],
)
def test_get_title(token, expected):
    assert get_title(token) == expected


def test_only_icd_codes_have_titles():
    assert get_title("I10", "medications") == ""
    assert get_title("0016070", "procedures").startswith("Bypass Cerebral Ventricle")
    assert get_titles(["4019", "4280"])["4019"] == "Unspecified essential hypertension"
    assert not any(get_titles(map(str, range(4000, 4100))).values())
