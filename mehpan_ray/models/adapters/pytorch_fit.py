"""Training, scoring and saving the module of a `from_torch` spec."""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mehpan_ray.data.packed import Events, Histories
from mehpan_ray.errors import UserError
from mehpan_ray.features.vocabulary import Vocabulary
from mehpan_ray.models.adapters.pytorch import EventSequences, ModuleDefinition, TableSize
from mehpan_ray.training.batches import split_batches
from mehpan_ray.training.epochs import (
    TrainingContext,
    load_weights,
    run_training_loop,
    seed_default_generator,
    serialize_weights,
)
from mehpan_ray.training.fit_inputs import FitInputs, SavedScorer, Scores, TrainOutput
from mehpan_ray.training.loss import OutputLayout, compute_loss_sum, convert_outputs_to_scores

_PROBE_PATIENT_COUNT = 7
_PADDING_TOLERANCE = 1e-3  # relative to the largest feature; the order of a float32 sum changes with its length


def _pad_events(events: Events, tokens: np.ndarray, rows: np.ndarray) -> EventSequences:
    length = events.get_lengths(rows)
    mask = np.arange(length.max(initial=1)) < length[:, None]
    indices = events.get_event_indices(rows)

    def pad_column(values: np.ndarray, dtype: type) -> Tensor:
        padded: np.ndarray = np.zeros(mask.shape, dtype)
        padded[mask] = values
        return torch.from_numpy(padded)

    return EventSequences(
        token=pad_column(tokens[events.code[indices]], np.int64),
        kind=pad_column(events.kind[indices], np.int64),
        days=pad_column(events.days[indices], np.float32),
        duration=pad_column(events.duration[indices], np.float32),
        mask=torch.from_numpy(mask),
        length=torch.from_numpy(length),
    )


class BatchBuilder:
    """Pads one batch at a time from the packed arrays, which it does not copy."""

    def __init__(self, histories: Histories, vocabulary: Vocabulary) -> None:
        self.histories = histories
        self._tokens_by_table = dict(zip(vocabulary.tables, vocabulary.map_tokens(histories), strict=True))

    def build_batch(self, rows: np.ndarray) -> dict[str, EventSequences]:
        return {
            table.name: _pad_events(self.histories[table.name], tokens, rows)
            for table, tokens in self._tokens_by_table.items()
        }


@dataclass(frozen=True, kw_only=True)
class ModuleConfig:
    arguments: dict[str, Any]
    feature_count: int
    output_layout: OutputLayout

    def to_json(self) -> dict[str, Any]:
        return {
            "arguments": self.arguments,
            "feature_count": self.feature_count,
            "year_count": self.output_layout.year_count,
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any], outcome_count: int) -> "ModuleConfig":
        return cls(
            arguments=content["arguments"],
            feature_count=content["feature_count"],
            output_layout=OutputLayout(outcome_count, content["year_count"]),
        )


class ModuleNetwork(nn.Module):
    """The user's module, and a linear layer from its features to the outputs."""

    def __init__(self, module: nn.Module, config: ModuleConfig) -> None:
        super().__init__()
        self.config = config
        self.module = module
        self.output = nn.Linear(config.feature_count, config.output_layout.size)

    def forward(self, tables: dict[str, EventSequences]) -> Tensor:
        return self.output(self.module(tables))


def _build_module(definition: ModuleDefinition, vocabulary: Vocabulary, arguments: dict[str, Any]) -> nn.Module:
    sizes = {
        table.name: TableSize(token_count=token_count, kind_count=len(table.kinds))
        for table, token_count in zip(vocabulary.tables, vocabulary.sizes, strict=True)
    }
    module = definition.build_module(sizes, **arguments)
    if not isinstance(module, nn.Module):
        raise UserError(f"The module of {definition.model_name} must be an nn.Module; got {type(module).__name__}.")
    return module.eval()


def _compute_valid_features(model_name: str, module: nn.Module, batches: BatchBuilder, rows: np.ndarray) -> Tensor:
    features = module(batches.build_batch(rows))
    is_tensor = isinstance(features, Tensor)
    if not is_tensor or features.dtype != torch.float32 or features.ndim != 2 or len(features) != len(rows):
        actual = f"{features.dtype} {list(features.shape)}" if is_tensor else type(features).__name__
        raise UserError(
            f"The module of {model_name} must return a float32 tensor [patient, feature]; for a batch of {len(rows)} "
            f"it returned {actual}."
        )
    if not features.isfinite().all():
        raise UserError(
            f"The module of {model_name} returned NaN or infinity before training. A patient's length in a table can "
            "be 0: check for a division by it, or a softmax over no event."
        )
    return features


@torch.no_grad()
def _probe_feature_count(model_name: str, module: nn.Module, batches: BatchBuilder, rows: np.ndarray) -> int:
    """Run `module` on `rows`. Raises UserError unless each patient's features are the same in a batch and alone."""
    features = _compute_valid_features(model_name, module, batches, rows)
    tolerance = _PADDING_TOLERANCE * float(features.abs().max())
    for batched, row in zip(features, split_batches(rows, 1), strict=True):
        (unbatched,) = _compute_valid_features(model_name, module, batches, row)
        if batched.shape != unbatched.shape or not torch.allclose(batched, unbatched, rtol=0, atol=tolerance):
            raise UserError(
                f"In the module of {model_name}, a patient's features depend on the rest of the batch. Use each "
                "table's mask or length to ignore the padding, and no randomness in eval mode."
            )
    return features.shape[1]


def _select_probe_rows(histories: Histories, rows: np.ndarray) -> np.ndarray:
    """Return the first few `rows`, and the one with the fewest events in each table."""
    shortest = [rows[events.get_lengths(rows).argmin()] for events in histories.tables]
    return np.append(rows[:_PROBE_PATIENT_COUNT], shortest)


def _build_network(
    definition: ModuleDefinition, inputs: FitInputs, context: TrainingContext, batches: BatchBuilder
) -> ModuleNetwork:
    arguments = {name: inputs.parameters[name] for name in definition.argument_names}
    module = _build_module(definition, context.vocabulary, arguments)
    probe_rows = _select_probe_rows(inputs.histories, context.rows)
    config = ModuleConfig(
        arguments=arguments,
        feature_count=_probe_feature_count(definition.model_name, module, batches, probe_rows),
        output_layout=context.output_layout,
    )
    network = ModuleNetwork(module, config)
    with torch.no_grad():
        network.output.bias.copy_(context.compute_base_logits())
    return network


@torch.no_grad()
def _compute_outputs(network: ModuleNetwork, batches: BatchBuilder, rows: np.ndarray) -> Tensor:
    """Patients are batched in order of event count, which reduces the padding."""
    order = np.argsort(sum(events.get_lengths(rows) for events in batches.histories.tables), kind="stable")
    outputs = torch.empty(len(rows), network.config.output_layout.size)
    if len(rows):
        for indices in split_batches(order):
            outputs[indices] = network(batches.build_batch(rows[indices]))
    return outputs


def _iterate_state(network: nn.Module) -> Iterator[Tensor]:
    return chain(network.parameters(), network.buffers())


class ModuleTrainer:
    """AdamW with clipping. The moving average covers buffers too, such as batch normalization's statistics."""

    def __init__(self, network: ModuleNetwork, batches: BatchBuilder, context: TrainingContext) -> None:
        self.network = network.train()
        self.averaged_network = copy.deepcopy(network).eval()
        self.batches = batches
        self.context = context
        self.optimizer = torch.optim.AdamW(
            network.parameters(), context.config.learning_rate, weight_decay=context.config.weight_decay, fused=True
        )
        self.step_count = 0

    @torch.no_grad()
    def _update_average(self) -> None:
        rate = self.context.config.get_ema_rate(self.step_count)
        for average, value in zip(_iterate_state(self.averaged_network), _iterate_state(self.network), strict=True):
            if average.is_floating_point():
                # Equal values are skipped, because interpolating between infinities, as in a mask, gives NaN.
                average.copy_(torch.where(average == value, value, average.lerp(value, rate)))
            else:
                average.copy_(value)

    def train_epoch(self, rows: np.ndarray, generator: np.random.Generator) -> None:
        config = self.context.config
        # Batches have nearly equal sizes, because batch normalization fails on a last batch of one patient.
        for batch in np.array_split(generator.permutation(rows), math.ceil(len(rows) / config.batch_size)):
            outputs = self.network(self.batches.build_batch(batch))
            targets = self.context.targets.select_rows(torch.from_numpy(batch))
            (compute_loss_sum(outputs, targets, config, self.context.output_layout) / len(batch)).backward()
            config.clip_gradients(self.network)
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.step_count += 1
            self._update_average()

    def compute_outputs(self, rows: np.ndarray) -> Tensor:
        return _compute_outputs(self.averaged_network, self.batches, rows)


@dataclass(frozen=True, eq=False)
class ModuleScorer:
    network: ModuleNetwork

    def compute_scores(
        self, histories: Histories, vocabulary: Vocabulary, rows: np.ndarray, thread_count: int
    ) -> Scores:
        outputs = _compute_outputs(self.network, BatchBuilder(histories, vocabulary), rows)
        return convert_outputs_to_scores(outputs, self.network.config.output_layout)

    def compute_attention(self, histories: Histories, vocabulary: Vocabulary, rows: np.ndarray) -> None:
        return None

    def save(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        return self.network.config.to_json(), serialize_weights(self.network)


def train_module(definition: ModuleDefinition, inputs: FitInputs) -> TrainOutput:
    context = TrainingContext.from_inputs(inputs)
    batches = BatchBuilder(inputs.histories, context.vocabulary)
    with seed_default_generator(inputs.seed):  # for the initial weights and for dropout
        trainer = ModuleTrainer(_build_network(definition, inputs, context, batches), batches, context)
        history, network = run_training_loop(inputs, context, trainer, lambda: copy.deepcopy(trainer.averaged_network))
    return history.to_train_output(ModuleScorer(network), context)


def load_scorer(definition: ModuleDefinition, saved: SavedScorer) -> ModuleScorer:
    config = ModuleConfig.from_json(saved.settings, len(saved.schema.outcomes))
    mismatch_message = f"The module of {definition.model_name} differs from the one that was fitted"
    if config.arguments.keys() != set(definition.argument_names):
        raise UserError(
            f"{mismatch_message}: its parameters are {sorted(definition.argument_names)}, and the saved model's are "
            f"{sorted(config.arguments)}. Give the plugin that the sweep used."
        )
    with seed_default_generator(0):
        network = ModuleNetwork(_build_module(definition, saved.vocabulary, config.arguments), config).eval()
    try:
        load_weights(network, saved.files)
    except RuntimeError as error:
        cause = str(error).splitlines()[-1].strip()
        raise UserError(f"{mismatch_message}: {cause} Give the plugin that the sweep used.") from error
    return ModuleScorer(network)
