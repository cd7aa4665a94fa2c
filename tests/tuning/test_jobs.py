import json
from dataclasses import fields, replace

from mehpan_ray.jobs import Job, JobResult
from tests.stored_runs import extract_released_run

NEW_KEYS = {"fold_scores", "epochs", "has_profile"}


def test_job_result_round_trips_every_field():
    job = Job(model="m", part="pool", trial=1, seed=2, parameters={"a": None}, best_fold_losses=[0.5], ranks_codes=True)
    numbers = dict(enumerate(("epochs", "threshold", "patients_seen", "train_seconds", "start_time", "seconds"), 7))
    result = JobResult(job=job, state="pruned", cause="c", curves=[[0.9]], fold_scores=[0.25], has_profile=True)
    result = replace(result, node="n", device="cpu", **{name: value for value, name in numbers.items()})
    assert all(getattr(result, field.name) for field in fields(result))
    restored = JobResult.from_json(json.loads(json.dumps(result.to_json())))
    assert restored == result
    assert (restored.score, restored.epochs) == (0.25, 7)


def test_job_result_reads_released_records_and_keeps_their_keys(tmp_path):
    paths = list(extract_released_run(tmp_path).glob("private/records/*.json"))
    assert len(paths) > 5
    for path in paths:
        content = json.loads(path.read_text())
        del content["format_version"]
        result = JobResult.from_json(content)
        assert result.job.key == path.stem
        assert {key: value for key, value in result.to_json().items() if key not in NEW_KEYS} == content
        assert result.fold_scores == [min(curve) for curve in content["curves"]]
        assert result.epochs == sum(len(curve) for curve in content["curves"])
