"""A run's stored settings: what a resumed sweep must match, and the models, trials and splits that it must retain."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from typing import Any, NamedTuple, NoReturn

from mehpan_ray.checksums import compute_checksum, read_json, write_json
from mehpan_ray.data.cohort.packing import compute_fingerprint
from mehpan_ray.data.cohort.splits import Splits
from mehpan_ray.data.packed import Cohort, Corpus
from mehpan_ray.data.schema import Schema
from mehpan_ray.errors import DamagedFileError, UserError
from mehpan_ray.jobs import FORMAT_VERSION
from mehpan_ray.models.registry import get_model_spec
from mehpan_ray.models.spec import ModelSpec
from mehpan_ray.run_layout import RUN_JSON, SETTINGS_BACKUP_JSON, SETTINGS_JSON
from mehpan_ray.tuning.config import SweepConfig
from mehpan_ray.tuning.job_results import JobResultStore
from mehpan_ray.tuning.space import (
    ModelSpace,
    Space,
    count_grid_points,
    includes_values,
    make_space,
    parse_stored_parameters,
    select_searched,
)

_MAX_LISTED_DIFFERENCES = 5
_MODEL_SECTIONS = ("space", "revisions", "plugins", "corpora")  # the stored settings that are keyed by model


class _Difference(NamedTuple):
    keys: tuple[str, ...]
    stored: object
    requested: object

    def __str__(self) -> str:
        return f"{'.'.join(self.keys)} was {json.dumps(self.stored):.60} and is now {json.dumps(self.requested):.60}"


class RunSettings:
    """The settings of a directory's earlier sweeps. `extend_run` merges the requested ones into them."""

    space: Space  # set by `extend_run`, like `split_count`
    split_count: int

    def __init__(self, store: JobResultStore) -> None:
        self.lag: int | None = None
        # The models whose stored fits cannot be extended, with the error to raise if they need another job.
        self.frozen_models: dict[str, UserError] = {}
        self._store = store
        self._directory = store.output_directory
        self._messages: list[str] = []
        self._content: dict[str, Any] = {}
        has_results = (self._directory / RUN_JSON).exists()
        if store or (has_results and store.directory.exists()):
            self._content = self._read_settings()
        elif has_results:
            raise UserError(f"{self._directory} holds results that this sweep would replace. Give another --out.")
        # A run from before the comparison folds keeps the recommendation that its users may have acted on.
        self.allows_comparison: bool = self._content.setdefault("allows_comparison", not self._content)
        # A model without a record or result has nothing to retain, so its code and ranges may change.
        models = {result.job.model for result in store.values()} | set(self._content.get("finished_models", []))
        for section in _MODEL_SECTIONS:
            entries = self._content.get(section, {})
            self._content[section] = {model: entry for model, entry in entries.items() if model in models}

    @property
    def stored_study(self) -> dict[str, Any] | None:
        return self._content.get("study")

    def extend_run(self, config: SweepConfig, cohort: Cohort, space: Space) -> None:
        """Set `space`, `split_count` and `lag` to cover the request and the stored run, or raise UserError."""
        failed_plugins = [
            model
            for model in self._content["plugins"]
            if not (self._is_same_plugin(model, space) or self._has_successful_job(model))
        ]
        # A model of another revision keeps its stored ranges, since its defaults and parameters may have changed too.
        ignored_models = {*failed_plugins, *(model for model in space.models if self._is_revised(model, space))}
        requested: dict[str, Any] = {
            "study": cohort.study,
            "data": {"patients": len(cohort.patient_id), "fingerprint": cohort.fingerprint},
            "seed": config.seed,
            "validation": config.validation,
            "space": {model: values.to_json() for model, values in space.models.items() if model not in ignored_models},
        }
        if config.split_by:
            checksum = compute_checksum(json.dumps(cohort.groups[config.split_by].tolist()).encode())
            requested["split_by"] = {"column": config.split_by, "checksum": checksum}
        widened_models = [model for model in requested["space"] if self._widen_space(model, requested["space"][model])]
        self._require_same_settings(requested | ({"lag": config.lag} if config.lag else {}))
        for model in failed_plugins:  # the change may be the fix
            self._delete_model(model)

        models = {model: self._restore_model(model, space, cohort.schema) for model in self._content["space"]}
        for model, model_space in space.models.items():
            if model not in models:
                models[model] = model_space
                self._content["revisions"][model] = model_space.spec.revision
            if models[model].is_runnable:
                self._content["space"][model] = model_space.to_json()
                if model_space.plugin:
                    self._content["plugins"][model] = _serialize_plugin(model_space, cohort.schema)
        self._content = requested | self._content
        self._update_minimums()
        self.lag = self._content.get("lag") or config.lag
        self.space = replace(space, models=models, trials=max(space.trials, self._content["min_trials"]))
        self.split_count = max(config.split_count, self._content["min_splits"])
        self._freeze_models_of_another_corpus(cohort)
        for model in widened_models:
            self._describe_widened_space(model)
        has_more_models = len(models) > len(space.models)
        has_more_splits = self.split_count > config.split_count and not config.split_by
        if has_more_models or self.space.trials > space.trials or has_more_splits:
            self._messages.append(
                f"The run keeps its earlier work: {', '.join(models)}; "
                f"{self.space.trials:,} trials; {self.split_count:,} splits."
            )

    def require_same_censoring(self, splits: Splits, build_splits: Callable[[int], Splits]) -> None:
        """Refuse to extend fits that had other training weights. `build_splits` takes a split count."""
        was_informative = self._content.get("has_informative_censoring", False)
        self._content["has_informative_censoring"] = splits.has_informative_censoring
        if splits.has_informative_censoring == was_informative or not (self._store or self._content["min_splits"]):
            return
        # An added split may be the first whose weights depend on the history. That changes no stored fit.
        if build_splits(max(self._content["min_splits"], 1)).has_informative_censoring == was_informative:
            return
        stored, current = ("the history", "time alone") if was_informative else ("time alone", "the history")
        raise UserError(
            f"Cannot resume {self._directory}: its fits used censoring weights that depend on {stored}, and this "
            f"release gives this cohort weights that depend on {current}. Give another --out, or resume with the "
            "release that created the run. `report`, `predict` and `validate` still work on this run."
        )

    def describe_resumed_work(self) -> list[str]:
        summary = [f"Resuming from {len(self._store):,} finished trials and fits."] if self._store else []
        return summary + self._messages

    def save(self, *, is_finished: bool = False) -> None:
        self._update_minimums()
        self._content["lag"] = self.lag
        if is_finished:
            self._content["finished_models"] = sorted(filter(self._has_successful_job, self.space.models))
        for name in (SETTINGS_BACKUP_JSON, SETTINGS_JSON):  # no record is usable without the settings
            write_json(self._directory / name, self._content, format_version=FORMAT_VERSION)

    def _read_settings(self) -> dict[str, Any]:
        try:
            return read_json(self._directory / SETTINGS_JSON, format_version=FORMAT_VERSION)
        except DamagedFileError as error:
            backup = self._directory / SETTINGS_BACKUP_JSON
            remedy = f"Copy {backup} over it." if backup.exists() else "Restore it, or give another --out."
            raise DamagedFileError(error.path, remedy) from None

    def _require_same_settings(self, requested: dict[str, Any]) -> None:
        differences = list(_find_differences(self._content, json.loads(json.dumps(requested))))
        if not differences:
            return
        has_older_labels = self._content["study"].get("label_revision", 1) < requested["study"].get("label_revision", 1)
        if has_older_labels and all(difference.keys[0] == "data" for difference in differences):
            raise UserError(
                f"{self._directory} holds a sweep from an earlier release. The rules for labels and codes have changed "
                "since (see CHANGELOG.md), and this extract now gives different labels or inputs, which one "
                "result cannot mix. Give another --out, or resume with that release. `report`, `predict` and "
                "`validate` still work on this run."
            )
        listed = "; ".join(map(str, differences[:_MAX_LISTED_DIFFERENCES]))
        raise UserError(
            f"{self._directory} holds a sweep of other data or settings: {listed}. "
            "Give another --out, or restore the earlier values to resume."
        )

    def _freeze_models_of_another_corpus(self, cohort: Cohort) -> None:
        """`Cohort.fingerprint` does not cover the patients outside the cohort, on whom a model may pre-train."""
        models = [model for model in self.space.list_corpus_readers() if model not in self.frozen_models]
        fingerprint = (
            _compute_corpus_fingerprint(cohort.dated_corpus.corpus) if models and cohort.dated_corpus else None
        )
        for model in models:
            if self._content["corpora"].setdefault(model, fingerprint) != fingerprint:
                self.frozen_models[model] = UserError(
                    f"Cannot resume {self._directory}: model {model!r} was pre-trained on records outside the cohort, "
                    "and those have changed. Give another --out, or restore the extract."
                )

    def _widen_space(self, model: str, requested: dict[str, Any]) -> bool:
        """Adopt each requested range that includes the stored one, and return whether any differs from it."""
        stored = self._content["space"].get(model, {})
        stored_values, requested_values = parse_stored_parameters(stored), parse_stored_parameters(requested)
        wider = {
            name: requested[name]
            for name in stored.keys() & requested.keys()
            if stored[name] != requested[name] and includes_values(requested_values[name], stored_values[name])
        }
        stored.update(wider)
        return bool(wider)

    def _describe_widened_space(self, model: str) -> None:
        trial_count = self._count_trials().get(model, 0)
        message = f"The ranges of {model} are wider, and its search keeps its {trial_count:,} trials."
        if trial_count >= self.space.trials:
            message += f" To try the new values, give --trials above {trial_count:,}."
        self._messages.append(message)

    def _has_successful_job(self, model: str) -> bool:
        results = self._store.list_results(model)
        return model in self._content.get("finished_models", []) or any(result.fold_scores for result in results)

    def _delete_model(self, model: str) -> None:
        for result in self._store.list_results(model):
            self._store.delete_result(result)
        for section in _MODEL_SECTIONS:
            self._content[section].pop(model, None)

    def _is_same_plugin(self, model: str, space: Space) -> bool:
        plugin = space.plugins.get(model)
        stored = self._content["plugins"][model]
        return (
            plugin is not None
            and (plugin.checksum, plugin.variable) == (stored["checksum"], stored["variable"])
            and space.models[model].spec.revision == self._content["revisions"][model]
        )

    def _is_revised(self, model: str, space: Space) -> bool:
        """Return whether `model` is a shipped one that the run fitted at another revision."""
        if model not in self._content["space"] or model in self._content["plugins"]:
            return False
        spec = space.models[model].spec if model in space.models else get_model_spec(model)
        return self._content["revisions"].setdefault(model, 1) != spec.revision

    def _restore_model(self, model: str, space: Space, schema: Schema) -> ModelSpace:
        """Return the space of a stored model. This imports nothing that the stored settings name."""
        parameters = parse_stored_parameters(self._content["space"][model])
        if model in self._content["plugins"] and not self._is_same_plugin(model, space):
            return self._freeze_plugin(model, parameters, is_listed=model in space.models)
        if not self._is_revised(model, space):
            return space.models.get(model) or make_space([model], parameters, trials=0).models[model]
        spec, stored_revision = get_model_spec(model), self._content["revisions"][model]
        self.frozen_models[model] = UserError(
            f"Cannot resume {self._directory}: model {model!r} was fitted at revision {stored_revision}, and the "
            f"installed revision is {spec.revision}. Give another --out, or install the release that created the run."
        )
        self._messages.append(f"The run keeps the ranges and results of {model} at revision {stored_revision}.")
        return _build_frozen_space(spec, parameters, spec.complete_parameters({}), spec.to_metadata(schema))

    def _freeze_plugin(self, model: str, parameters: dict[str, Any], *, is_listed: bool) -> ModelSpace:
        stored = self._content["plugins"][model]
        if is_listed:
            problem = f"the code or revision of model {model!r} ({stored['reference']}) changed after it was fitted"
            remedy = "To fit the changed model, give it another name, or give another --out."
            self._messages.append(f"The run keeps the earlier results, although {problem}. {remedy}")
        else:
            problem = f"model {model!r} needs more trials or fits, and the search space does not list its plugin"
            remedy = f"If you trust that code, add {json.dumps(stored['reference'])} to `models`."
        refusal = self.frozen_models[model] = UserError(f"Cannot resume {self._directory}: {problem}. {remedy}")

        def raise_refusal(_: object) -> NoReturn:
            raise refusal

        metadata = stored["metadata"]
        spec = ModelSpec(
            name=model,
            title=metadata["title"],
            is_control=metadata["is_control"],
            complexity_rank=metadata.get("complexity_rank", ModelSpec.complexity_rank),
            fit=raise_refusal,
            load=raise_refusal,
        )
        return _build_frozen_space(spec, parameters, stored["defaults"], metadata)

    def _count_trials(self) -> dict[str, int]:
        jobs = [result.job for result in self._store.values()]
        trial_counts = {job.model: 0 for job in jobs}
        for job in jobs:
            if job.trial is not None:
                trial_counts[job.model] = max(trial_counts[job.model], job.trial + 1)
        return trial_counts

    def _update_minimums(self) -> None:
        """`min_trials` is the count that every search has reached, unless it has exhausted its grid.

        A time budget ends the searches at different counts.
        """
        trial_counts = self._count_trials()
        unexhausted_counts = [
            count
            for model, count in trial_counts.items()
            if max(count, 1)
            < count_grid_points(select_searched(parse_stored_parameters(self._content["space"][model])))
        ]
        trial_count = min(unexhausted_counts, default=max(trial_counts.values(), default=0))
        matches = (re.match(r"split-(\d+)", result.job.part) for result in self._store.values())
        split_counts = [int(match[1]) + 1 for match in matches if match]
        self._content["min_trials"] = max(self._content.get("min_trials", 0), trial_count)
        self._content["min_splits"] = max([self._content.get("min_splits", 0), *split_counts])


def _build_frozen_space(
    spec: ModelSpec, parameters: dict[str, Any], defaults: dict[str, Any], metadata: dict[str, Any]
) -> ModelSpace:
    """Return the space of a model that can run no job. `spec` may not accept the stored `parameters`."""
    searched = select_searched(parameters)
    return ModelSpace(
        spec=spec,
        default_values=dict.fromkeys(parameters) | defaults,
        constants={name: value for name, value in parameters.items() if name not in searched},
        searched=searched,
        stored_metadata=metadata,
    )


def _compute_corpus_fingerprint(corpus: Corpus) -> str:
    tables = (*corpus.outside.tables, corpus.later_diagnoses)
    columns = [getattr(events, field.name) for events in tables for field in fields(events)]
    columns += [*corpus.outside.static_features.values(), corpus.has_entry, corpus.onset_days, corpus.observed_days]
    return compute_fingerprint(column for column in columns if column is not None)


def _serialize_plugin(space: ModelSpace, schema: Schema) -> dict[str, Any]:
    """Return what identifies the model's code, and what a later sweep needs to report its results without it."""
    assert space.plugin is not None
    return {
        "reference": space.plugin.reference,
        "variable": space.plugin.variable,
        "checksum": space.plugin.checksum,
        "defaults": space.default_values,
        "metadata": space.get_metadata(schema),
    }


def _find_differences(
    stored: dict[str, Any], requested: dict[str, Any], keys: tuple[str, ...] = ()
) -> Iterator[_Difference]:
    """Compare the keys that both have."""
    for key in (key for key in requested if key in stored):
        if isinstance(stored[key], dict) and isinstance(requested[key], dict):
            yield from _find_differences(stored[key], requested[key], (*keys, key))
        elif stored[key] != requested[key]:
            yield _Difference((*keys, key), stored[key], requested[key])
