import base64
import csv
import html
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import polars as pl
import pytest
from meds_evaluation.evaluate import evaluate_binary_classification
from sklearn import metrics as sk
from statsmodels.stats.proportion import proportion_confint

from benchmarks.runs import add_files, relabel_cases, write_run
from mehpan_ray.data.packed import Events, Histories
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.evaluation import curves
from mehpan_ray.evaluation.cohort_export import write_cohort
from mehpan_ray.evaluation.report import exports
from mehpan_ray.evaluation.report.build import build_report
from mehpan_ray.evaluation.report.methods import describe_methods
from mehpan_ray.evaluation.report.participants import build_characteristics
from mehpan_ray.evaluation.results import load_results
from mehpan_ray.output import open_output_directory
from mehpan_ray.run_layout import REPORT_FILES, RUN_FILES
from mehpan_ray.training.equation import Term

NAME = "=SUM(1) <script>alert(1)</script> 50% R&D_$x$ 병원"
CODE = "<b>$x^$</b> 아스피린"
TERMS = [
    Term("diagnoses", "I10", "present", 0.5, patient_count=900, standard_deviation=0.4),
    Term("diagnoses", "Q871", "present", 2.0, patient_count=9, standard_deviation=0.05),
    Term("diagnoses", "E119", "present", 0.0, patient_count=500, standard_deviation=0.3),
    Term("diagnoses", "=1+1", "present", -0.1, patient_count=10, standard_deviation=0.05),
    Term("age", "", "years", 0.04, patient_count=None, standard_deviation=12),
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory, simulation = tmp_path_factory.mktemp("run"), simulate(3000)
    write_run(directory, simulation, cohort=replace(simulation.cohort(), name=NAME), splits=3)
    ranking = {
        "table": "diagnoses",
        "code": [CODE, "I\x01\x1b10\uffff"],
        "contribution": 0.5,
        "share": 0.1,
        "model": "r_mehpan",
    }
    add_files(directory, {"codes.parquet": pd.DataFrame(ranking).to_parquet()})
    equation = {"intercept": -3.0, "terms": [term._asdict() for term in TERMS]}
    add_files(directory, {"private/models/logistic/equation.json": json.dumps(equation).encode()})
    process = subprocess.run(
        [sys.executable, "-m", "mehpan_ray.report", directory], capture_output=True, text=True, check=True
    )
    assert "Warning" not in process.stderr
    return load_results(directory)


def read_page(results):
    return (results.directory / "report.html").read_text(encoding="utf-8")


def read_row(page, table, heading):
    row = re.search(rf'id="{table}".*?>{heading}</th>(.*?)</tr>', page, re.DOTALL)[1]
    return [re.sub("<.*?>", "", cell) for cell in re.findall("<td.*?</td>", row)]


def test_browser_renders_every_part_and_fetches_nothing(results, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    shutil.copy(results.directory / "report.html", tmp_path)
    (tmp_path / "probe.html").write_text(
        """<pre></pre><iframe src="report.html" width="1000" height="800" onload="
        const page = this.contentDocument;
        document.querySelector('pre').textContent = JSON.stringify({
          drawn: [...page.images].map(image => image.naturalWidth > 0 && image.height > 100),
          overflowing: [1200, 1000, 800].map(width => (this.width = width,
            [...page.querySelectorAll('html, .scroll')].filter(e => e.scrollWidth > e.clientWidth).length)),
          linked: page.querySelectorAll('script, link, [href], [src]:not([src^=data])').length,
          tables: [...page.querySelectorAll('.table')].map(table => table.id),
          isNarrowPageScrollable: (this.width = 360, page.documentElement.scrollWidth > 360),
          text: page.body.innerText})"></iframe>"""
    )
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["--allow-file-access-from-files", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [chromium, *flags, "--dump-dom", (tmp_path / "probe.html").as_uri()]
    dumped = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    rendered = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dumped)[1]))
    assert rendered["drawn"] == [True] * 7
    assert (rendered["overflowing"], rendered["linked"]) == ([0, 0, 0], 0)
    assert not rendered["isNarrowPageScrollable"]
    expected = "main operating_point calibration differences outcomes subgroups characteristics equation-logistic"
    assert rendered["tables"] == [*expected.split(), "parameters", "paper"]
    for phrase in (NAME, "SIMULATED", f"{results.summary.auroc[0]:.3f}", "Nadeau", "not this cohort's results"):
        assert phrase in rendered["text"]


def test_page_has_no_patient_id_and_embeds_saved_figures(results):
    page = read_page(results)
    embedded = {base64.b64decode(data) for data in re.findall('base64,(.*?)"', page)}
    assert embedded == {path.read_bytes() for path in (results.directory / "figures").iterdir()}
    assert not re.search(r"P0\d{6}", page + b"".join(embedded).decode())
    assert all(b"SIMULATED" in svg for svg in embedded)
    labels = "".join(ElementTree.parse(results.directory / "figures" / "codes.svg").getroot().itertext())
    assert CODE in labels
    assert "I\ufffd\ufffd10\ufffd" in labels


def test_subgroup_auroc_matches_scikit_learn(results):
    women = results.predictions.query("model == 'r_mehpan'").merge(
        results.cohort.query("sex == 'female'")[["patient_id"]]
    )
    auroc = np.mean([sk.roc_auc_score(test.label != "none", test.probability) for _, test in women.groupby("split")])
    assert read_row(read_page(results), "subgroups", "Sex: female")[0].startswith(f"{auroc:.3f} (")


def test_curves_match_scikit_learn(results):
    predictions = results.predictions.query("model == 'logistic'")
    groups, patients = curves.group_by_risk(predictions), predictions.drop_duplicates("patient_id")
    case, risk = (patients.label != "none").to_numpy(), patients.probability.to_numpy()
    points = curves.compute_threshold_curves(groups)
    assert len(points) > 15
    assert groups[["cases", "controls"]].min(axis=None) >= 10
    for threshold, point in points.iterrows():
        assert point.recall == pytest.approx(sk.recall_score(case, risk >= threshold))
        assert point.precision == pytest.approx(sk.precision_score(case, risk >= threshold))
        assert point.false_positive_rate == pytest.approx(sk.recall_score(~case, risk >= threshold))
        _, false_positives, _, true_positives = sk.confusion_matrix(case, risk >= threshold, normalize="all").ravel()
        assert point.net_benefit == pytest.approx(true_positives - false_positives * threshold / (1 - threshold))
    deciles = curves.compute_calibration_curve(groups)
    decile = np.digitize(risk, deciles.index)
    np.testing.assert_allclose(deciles.iloc[:, :2], pd.DataFrame({"risk": risk, "case": case}).groupby(decile).mean())
    limits = proportion_confint(np.bincount(decile, case)[1:], np.bincount(decile)[1:], method="wilson")
    np.testing.assert_allclose(deciles[["low", "high"]].T, limits)
    density, edges = curves.compute_risk_histogram(groups)
    np.testing.assert_allclose(density * np.diff(edges) * len(risk), np.histogram(risk, [*edges[:-1], 1])[0])


def test_meds_evaluation_reproduces_auroc_from_export(results):
    export = pl.read_parquet(results.directory / "private" / "meds" / "logistic-split-2.parquet")
    expected = evaluate_binary_classification(export)["samples_equally_weighted"]
    actual = results.splits.query("model == 'logistic' and split == 2").iloc[0]
    assert (expected["roc_auc_score"], expected["f1_score"]) == pytest.approx((actual.auroc, actual.f1))


@pytest.mark.parametrize(("template", "is_preserved"), [("-9{:018}", True), ("{:06}", False), ("99{:017}", False)])
def test_meds_export_preserves_only_int64_ids(tmp_path, template, is_preserved):
    simulation = simulate(300)
    ids = np.array([template.format(number) for number in range(300)])
    write_run(tmp_path, simulation, cohort=replace(simulation.cohort(), patient_id=ids), splits=2, noise={"svm": 1})
    with open_output_directory(tmp_path, REPORT_FILES) as output:
        exports.write_meds(load_results(tmp_path), output)
        output.commit()
    subjects = pd.read_parquet(tmp_path / "private" / "meds" / "subjects.parquet")
    assert subjects.subject_id.tolist() == ([int(text) for text in ids] if is_preserved else list(range(300)))


def test_exported_tables_hold_estimates_and_escape_text(results):
    with (results.directory / "table.csv").open(encoding="utf-8") as file:
        first = next(csv.DictReader(file))
    assert (first["data"], first["marks"]) == ("'" + NAME, "simulated")
    assert float(first["auroc_low"]) == pytest.approx(results.summary.auroc_low[0], abs=1e-6)
    markdown, latex = ((results.directory / f"table.{end}").read_text(encoding="utf-8") for end in ("md", "tex"))
    assert r"\<script\>" in markdown
    assert r"50\% R\&D\_\$x\$" in latex
    for text in (markdown, latex):
        assert "(simulated)" in text
        assert f"{results.summary.auroc[0]:.3f}" in text


def test_small_run_warns_masks_counts_and_drops_stale_figures(results, tmp_path):
    directory, simulation = shutil.copytree(results.directory, tmp_path / "run"), simulate(220, censoring=0.02)
    write_run(directory, simulation, splits=1, noise={"logistic": 1.5, "record_length": 1.5})
    page = build_report(directory).read_text(encoding="utf-8")
    assert "Too few cases" in page
    assert "No curves are drawn" in page
    assert read_row(page, "characteristics", "Patients").count("masked") == 2
    assert set(read_row(page, "subgroups", "Sex: female")) == {"masked"}
    assert not (directory / "figures" / "calibration.svg").exists()
    assert not list((directory / "private" / "meds").glob("r_mehpan*"))


def test_undated_labels_give_retrospective_report(tmp_path):
    simulation = simulate(400)
    cohort = simulation.cohort()
    cohort = replace(
        cohort,
        index_date=np.full(400, "NaT", "datetime64[D]"),
        sex=np.full(400, "unknown"),
        age=np.full(400, np.nan, np.float32),
        outcomes=replace(
            cohort.outcomes,
            follow_up_days=np.full(400, -1),
            schema=replace(cohort.schema, horizon_days=None),
        ),
        study={"cohort": {"design": "labels"}},
        retrospective=True,
    )
    write_run(tmp_path, simulation, cohort=cohort, splits=2, noise={"r_mehpan": 1})
    page = build_report(tmp_path).read_text(encoding="utf-8")
    assert '<span class="mark">retrospective' in page
    assert "supplied with the extract" in page
    assert not re.search('id="subgroups"|id="onset-figure"|Age, years|>nan', page)


def test_methods_follow_settings(results):
    assert "365 days after entry" in describe_methods(results)
    run = json.loads(json.dumps(results.run))
    run["settings"] |= {"validation": "nested", "trials": 7}
    run["cohort"]["study"] = {"cohort": {"design": "case_control", "entry": ["E11"]}, "codes": {"diagnosis_prefix": 3}}
    methods = describe_methods(replace(results, run=run))
    for phrase in ("7 trials", "inside each split", "day before onset", "a diagnosis (E11).", "cut to 3 characters"):
        assert phrase in methods
    assert "tuning pool" not in methods


def test_report_command_names_missing_file(results, tmp_path):
    directory = shutil.copytree(results.directory, tmp_path / "run", ignore=shutil.ignore_patterns("private"))
    process = subprocess.run([sys.executable, "-m", "mehpan_ray.report", directory], capture_output=True, text=True)
    assert process.returncode == 1
    assert re.fullmatch(r"error: .*private.\w+\.parquet is missing or damaged\..*\n", process.stderr)


@pytest.mark.parametrize("outcome_count", [1, 8])
def test_report_names_the_studys_outcomes(tmp_path, outcome_count):
    outcomes, simulation = tuple(f"organ_{index}" for index in range(outcome_count)), simulate(3000)
    write_run(tmp_path, simulation, cohort=relabel_cases(simulation.cohort(), outcomes), splits=2, noise={"svm": 1})
    page = build_report(tmp_path).read_text(encoding="utf-8")
    assert re.search("<h1.*?>(.*)</h1>", page)[1].endswith("organ 0" if outcome_count == 1 else "organ 6 or organ 7")
    assert len(read_row(page, "characteristics", "Patients")) == 2 + outcome_count
    assert ('id="outcomes"' in page) == ("auroc_which" in load_results(tmp_path).summary) == (outcome_count > 1)
    assert "organ 0, defined as a diagnosis (I20)" in page
    assert "vascular" not in page


def test_user_model_title_stays_text(results):
    metadata = results.get_model_metadata("logistic") | {"title": "a|b & <i>_c", "color": ""}
    changed = replace(results, run=results.run | {"models": dict.fromkeys(results.models, metadata)})
    assert r"| a\|b \& \<i\>\_c |" in exports._format_markdown(changed)
    assert r"a|b \& \textless{}i\textgreater{}\_c &" in exports._format_latex(changed)


def test_equation_is_named_and_shares_no_rare_term(results):
    page = read_page(results)
    table = re.search('id="equation-logistic".*?</table>', page, re.DOTALL)[0]
    assert re.findall('scope="row">(.*?)</th>', table) == [
        "Intercept",
        "Age",
        "Diagnoses: I10 Essential (primary) hypertension",
        "Diagnoses: =1+1",
    ]
    assert read_row(page, "equation-logistic", "Age") == ["years", "+0.04000"]
    shared, exact = (pd.read_csv(results.directory / parent / "equations.csv") for parent in ("", "private"))
    assert exact.coefficient.tolist() == [-3.0, 0.04, 0.5, 2.0, -0.1]
    assert shared.code.dropna().tolist() == ["I10", "'=1+1"]
    assert "Q871" not in page


def test_checklist_has_every_official_item_once(results):
    subitems = {
        3: "abc",
        5: "ab",
        6: "abc",
        8: "abc",
        9: "abc",
        12: "abcdefg",
        18: "abcdef",
        20: "abc",
        23: "ab",
        27: "abc",
    }
    checklist = pd.read_csv(results.directory / "tripod.csv", dtype=str).set_index("item")
    assert checklist.index.tolist() == [f"{item}{end}" for item in range(1, 28) for end in subitems.get(item, [""])]
    assert checklist.status[["6b", "5a", "17", "24"]].tolist() == [
        "answered",
        "partly answered",
        "left to the authors",
        "not applicable",
    ]
    assert "2,100 patients" in checklist.answer["21"]
    assert "Riley" in checklist.answer["10"]
    assert read_page(results).count("<div><b>") == checklist.answer.count()


def test_characteristics_give_the_latest_measurement(tmp_path):
    cohort = simulate(60).cohort()
    events = Events(
        offsets=np.arange(0, 4 * 60 + 1, 4),
        code=np.zeros(240, np.int32),
        kind=np.zeros(240, np.uint8),
        days=np.tile([30, 7, 7, 1], 60),
        duration=np.zeros(240, np.float32),
        vocabulary=np.array(["sbp|mmHg"]),
        value=np.concatenate([np.tile([200, 120, 130, np.nan], 45), np.full(60, np.nan)]),
    )
    with open_output_directory(tmp_path, RUN_FILES) as output:
        write_cohort(
            replace(cohort, histories=Histories(**cohort.histories.events_by_table, measurements=events)), output
        )
        output.commit()
    table = build_characteristics(pd.read_parquet(tmp_path / "private/cohort.parquet"), cohort.schema)
    assert str(table.loc["Systolic blood pressure, mmHg (25% missing)", "All"]) == "125 (125 to 125)"
