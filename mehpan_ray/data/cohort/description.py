"""A run's cohort rules in words, for the methods text."""

import re
from typing import Any

from mehpan_ray.data import revision_1
from mehpan_ray.data.codes.shipped_sets import CODE_SETS, DEFAULT_OUTCOMES
from mehpan_ray.data.cohort.definition import TREATMENT_TABLES
from mehpan_ray.formatting import join_words

_NOUNS = {
    "codes": "a diagnosis",
    "procedures": "a procedure",
    "medications": "a prescription",
    "death_causes": "a cause of death",
}


def describe_definition(definition: list[str] | dict[str, Any], label_revision: int) -> str:
    """Return a noun phrase for a `definition` of a run's saved settings."""
    values: dict[str, Any] = definition if isinstance(definition, dict) else {"codes": definition}
    phrases = {}
    for key, noun in _NOUNS.items():
        if items := values.get(key):
            codes = ", ".join(items) if key in TREATMENT_TABLES else _describe_items(items, label_revision)
            phrases[key] = f"{noun} ({codes})"
    if values.get("codes") == ["any"]:
        phrases["codes"] = "any diagnosis"
    for key in phrases.keys() & {"codes", "procedures"} if values.get("kinds") else ():
        phrases[key] += f" at a visit of the kind {join_words(values['kinds'], 'or')}"
    death = phrases.pop("death_causes", "")
    text = join_words(list(phrases.values()), "or") if phrases else ""
    if (count := values.get("min_count", 1)) > 1:
        window = f" within {values['within_days']:,} days" if values.get("within_days") else ""
        text += f" on {count:,} different days{window}, dated at the last of them"
    return ", or ".join(filter(None, [text, death])) or "no code"


def describe_rules(saved_study: dict[str, Any]) -> list[str]:
    """Return sentences on the entry, the outcomes and the eligibility rules of `saved_study`."""
    rules = saved_study["cohort"]
    label_revision = saved_study.get("label_revision", 1)
    sentences = []
    if rules.get("design") != "labels":
        definitions = rules.get("outcomes") or {name: rules.get(name, [name]) for name in DEFAULT_OUTCOMES}
        outcomes = [
            f"{name.replace('_', ' ')}, defined as {describe_definition(definition, label_revision)}"
            for name, definition in definitions.items()
            if definition
        ]
        entry = describe_definition(rules.get("entry", ["hypertension"]), label_revision)
        sentences.append(f"A patient entered on first having {entry}.")
        sentences.append(f"The outcome was {'the first of: ' if len(outcomes) > 1 else ''}{'; '.join(outcomes)}.")
    if rules.get("exclude"):
        exclusion = describe_definition(rules["exclude"], label_revision)
        sentences.append(f"Patients were excluded if by the index date they had {exclusion}.")
    limits = [f"at {word} {rules[key]}" for key, word in (("min_age", "least"), ("max_age", "most")) if key in rules]
    if limits:
        sentences.append(f"Patients were {join_words(limits)} years old on the index date.")
    if days := rules.get("washout_days"):
        sentences.append(f"Each had been observed for at least {days:,} days before the index date.")
    if days := rules.get("gap_days"):
        sentences.append(
            f"Index dates were moved {days:,} days further back, so that no outcome followed one within that time."
            if rules.get("design") == "case_control"
            else f"Patients with an outcome within {days:,} days after the index date were excluded."
        )
    return sentences


def _describe_items(items: list[str], label_revision: int) -> str:
    """Spell out the shipped sets as they were when the labels were made. Many concepts are only counted."""
    if label_revision == 1:
        codes = [code for item in items for code in revision_1.CODE_SETS.get(item.lower(), "").split() or [item]]
        return ", ".join(codes).replace("snomed:", "SNOMED ").replace("omop:", "OMOP ")
    shipped = [code for item in items for code in CODE_SETS.get(item.lower(), [])]
    concepts = [code for code in shipped if re.search("snomed:|omop:", code)]
    codes = [code for code in shipped if code not in concepts] + [i for i in items if i.lower() not in CODE_SETS]
    history = [code for code in codes if code.startswith("history:")]
    events = [code for code in codes if code not in history]
    events += [f"{len(concepts)} SNOMED CT and OMOP concepts"] if concepts else []
    text = ", ".join(events) + (f"; history codes {', '.join(history)}" if history else "")
    return re.sub(r"history:|=|icd9:|icd10:", "", text).replace("snomed:", "SNOMED ").replace("omop:", "OMOP ")
