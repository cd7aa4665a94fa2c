"""No command changes a file that it did not write."""

import re

import pandas as pd
import pytest

import mehpan_ray
from mehpan_ray import prepare
from mehpan_ray.errors import UserError
from mehpan_ray.evaluation.report.build import build_report
from mehpan_ray.inference.output_files import write_predictions
from mehpan_ray.manifest import StoredFiles
from mehpan_ray.output import open_output_directory
from mehpan_ray.run_layout import REPORT_FILES
from tests.data.extracts import PLAIN, write_extract
from tests.stored_runs import DATA, NEW_PATIENTS, read_tree, sweep_into

COMMANDS = {
    "prepare": lambda run, data, directory: prepare.main(str(data), directory),
    "sweep": lambda run, data, directory: mehpan_ray.run_sweep(data=data, out=directory),
    "validate": lambda run, data, directory: mehpan_ray.validate_run(run, data, directory),
    "predict": lambda run, data, directory: write_scores(
        run, directory / "scores.parquet", data=str(data), explain=True
    ),
}


def write_scores(run, path, *, data=NEW_PATIENTS, explain=False):
    patient_id = "P0000001" if explain else None
    return write_predictions(run, data, path, model="logistic", patient_id=patient_id)


def create_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("user content")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *(("sweep", name) for name in ("table.csv", "report.html", "figures/onset.svg", "figures", "run.json")),
        *(("sweep", name) for name in ("private/meds/notes.txt", "private/settings.json", "private")),
        *(("validate", name) for name in ("summary.parquet", "private/cohort.parquet")),
        *(("prepare", name) for name in ("flow.parquet", "private/accounting.txt")),
        *(("predict", f"scores.{suffix}") for suffix in ("parquet", "events.parquet", "timeline.svg")),
    ],
)
def test_command_rejects_file_conflict_before_writing(upgraded_run_template, tmp_path, command, name):
    create_file(tmp_path / name)
    entries = sorted(tmp_path.rglob("*"))
    with pytest.raises(UserError, match=re.escape(str(tmp_path / name.partition("/")[0]))):
        COMMANDS[command](upgraded_run_template, DATA, tmp_path)
    assert sorted(tmp_path.rglob("*")) == entries
    assert read_tree(tmp_path) == {name: b"user content"}


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("subdirectory", [".", "labels", "Diagnoses/new"])
def test_command_rejects_output_inside_extract_tables(upgraded_run_template, tmp_path, command, subdirectory):
    extract = write_extract(tmp_path / "extract", PLAIN)
    (tmp_path / "link").symlink_to(extract)
    entries = sorted(extract.rglob("*"))
    with pytest.raises(UserError, match="among the tables of the extract"):
        COMMANDS[command](upgraded_run_template, extract, tmp_path / "link" / subdirectory)
    assert sorted(extract.rglob("*")) == entries


def test_prepare_accepts_default_output_directory_inside_extract(tmp_path, monkeypatch):
    monkeypatch.chdir(write_extract(tmp_path / "extract", PLAIN))
    prepare.main(".")
    assert len(pd.read_parquet("results/extract-cohort/private/cohort.parquet")) == 2


def test_resume_and_report_preserve_user_files_and_edits(upgraded_run):
    names = ["notes.txt", "figures/custom.svg", "private/meds/custom-split-0.parquet", "private/models/logistic/notes"]
    for name in names:
        create_file(upgraded_run / name)
    before = read_tree(upgraded_run)
    sweep_into(upgraded_run)
    assert read_tree(upgraded_run) == before
    create_file(upgraded_run / "table.md")
    with pytest.raises(UserError, match=r"table\.md: not written by mehpan-ray, or edited"):
        build_report(upgraded_run)
    assert read_tree(upgraded_run) == before | {"table.md": b"user content"}


def test_commit_preserves_concurrently_created_file(tmp_path):
    with open_output_directory(tmp_path, REPORT_FILES) as output:
        output.write_bytes("table.csv", b"new")
        output.write_bytes("table.md", b"new")
        create_file(tmp_path / "table.md")
        with pytest.raises(UserError, match=r"table\.md"):
            output.commit()
    assert read_tree(tmp_path) == {"table.md": b"user content"}


def test_open_output_directory_locks_out_second_command(upgraded_run):
    with open_output_directory(upgraded_run, ()), pytest.raises(UserError, match="Another command is writing"):
        build_report(upgraded_run)


@pytest.mark.usefixtures("draft_reports")
def test_validation_results_are_replaced_by_validate_but_not_sweep(upgraded_run_template, tmp_path):
    for seed in (1, 2):
        results = mehpan_ray.validate_run(upgraded_run_template, f"simulated:{150 + seed}:seed{seed}", tmp_path / "out")
    assert len(results.cohort) == 152
    with pytest.raises(UserError, match="holds results that this sweep would replace"):
        sweep_into(tmp_path / "out")


def test_predict_removes_stale_side_files_unless_edited(upgraded_run_template, tmp_path):
    scores = tmp_path / "scores.parquet"
    events = tmp_path / "scores.events.parquet"
    write_scores(upgraded_run_template, scores, explain=True)
    pd.read_parquet(events).head(1).to_parquet(events)
    assert f"{events} is not from this call" in write_scores(upgraded_run_template, scores)[-1]
    assert sorted(tmp_path.iterdir()) == [events, scores]
    assert len(pd.read_parquet(events)) == 1
    pd.read_parquet(scores).head(1).to_parquet(scores)
    with pytest.raises(UserError, match="not an unedited file from predict"):
        write_scores(upgraded_run_template, scores)


def test_commit_recovers_from_interrupted_commits(tmp_path, monkeypatch):
    def commit_tables(content):
        with open_output_directory(tmp_path, REPORT_FILES) as output:
            output.write_bytes("table.csv", content)
            output.write_bytes("table.md", content)
            output.commit()

    def move_first_table(source, target):
        if target.name == "table.md":
            raise OSError("device removed")
        source.replace(target)

    commit_tables(b"first")
    with monkeypatch.context() as patched:
        patched.setattr("shutil.move", move_first_table)
        for content in (b"second", b"third"):
            with pytest.raises(OSError, match="device removed"):
                commit_tables(content)
    with pytest.raises(UserError, match=r"table\.md is missing or damaged"):
        StoredFiles(tmp_path).read_bytes("table.md")
    commit_tables(b"last")
    assert [StoredFiles(tmp_path).read_bytes(name) for name in ("table.csv", "table.md")] == [b"last"] * 2
