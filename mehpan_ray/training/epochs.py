"""The training loop of all networks, with early stopping on the validation log loss."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import vector_to_parameters

from mehpan_ray.data.schema import DAYS_PER_YEAR
from mehpan_ray.features.vocabulary import Vocabulary
from mehpan_ray.training.config import TrainingConfig
from mehpan_ray.training.fit_inputs import DivergenceError, FitInputs, Scorer, TrainOutput
from mehpan_ray.training.loss import BINARY_INDEX, OutputLayout, Targets
from mehpan_ray.training.stopping import StoppingRule

WEIGHTS_FILE_NAME = "weights.safetensors"
_default_generator_lock = threading.Lock()  # fits on a GPU are threads of one process


class EpochRunner(Protocol):
    def train_epoch(self, rows: np.ndarray, generator: np.random.Generator) -> None: ...

    def compute_outputs(self, rows: np.ndarray) -> Tensor:
        """Return [patient, output], computed with the averaged weights."""


class Trainer(EpochRunner, Protocol):
    def get_weights(self) -> Tensor:
        """Return a copy of the averaged weights as one vector, in the order of the network's parameters."""


def build_dataclass(dataclass_type: Any, values: Mapping[str, Any]) -> Any:
    """Instantiate `dataclass_type` from the items of `values` that name its fields."""
    return dataclass_type(
        **{field.name: values[field.name] for field in fields(dataclass_type) if field.name in values}
    )


class TrainingContext(NamedTuple):
    rows: np.ndarray  # the training patients; censored ones are included only if there is an onset head to train
    vocabulary: Vocabulary
    targets: Targets
    config: TrainingConfig
    output_layout: OutputLayout

    @classmethod
    def from_inputs(cls, inputs: FitInputs) -> "TrainingContext":
        schema = inputs.outcomes.schema
        onset_weight = inputs.parameters["onset_weight"]
        year_count = (schema.horizon_days or 0) // DAYS_PER_YEAR if onset_weight else 0
        layout = OutputLayout(outcome_count=len(schema.outcomes), year_count=year_count)
        rows = inputs.fold.train.astype(np.int64) if year_count else inputs.train_rows
        settings = {
            **inputs.parameters,
            "patient_count": len(rows),
            "onset_weight": onset_weight if year_count else 0.0,
        }
        return cls(
            rows=rows,
            vocabulary=inputs.fit_vocabulary(rows),
            targets=Targets.from_outcomes(
                inputs.outcomes, inputs.fold.weight / inputs.fold.weight[rows].mean(), layout
            ),
            config=build_dataclass(TrainingConfig, settings),
            output_layout=layout,
        )

    def compute_base_logits(self) -> Tensor:
        return self.targets.select_rows(torch.from_numpy(self.rows)).compute_base_logits(self.output_layout)


@contextmanager
def seed_default_generator(seed: int) -> Iterator[None]:
    """Lock and seed the generator that initializes modules, and restore its state afterwards."""
    with _default_generator_lock, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def draw_epoch(rows: np.ndarray, batch_size: int, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the shuffled `rows`, and the dropout seed of each batch."""
    return generator.permutation(rows), generator.integers(2**31, size=-(-len(rows) // batch_size))


class TrainingHistory(NamedTuple):
    logit: np.ndarray  # of the validation patients, at `kept_epoch`
    curve: list[float]  # the validation log loss after each epoch
    seconds: float  # in training passes
    pruned: bool
    kept_epoch: int  # counted from 1

    def to_train_output(self, scorer: Scorer, context: TrainingContext) -> TrainOutput:
        score = self.curve[self.kept_epoch - 1]
        return TrainOutput(
            scorer, context.vocabulary, self.logit, self.curve, len(context.rows), self.seconds, self.pruned, score
        )


def run_training_loop[Checkpoint](
    inputs: FitInputs,
    context: TrainingContext,
    trainer: EpochRunner,
    create_checkpoint: Callable[[], Checkpoint],
    stopping_rule: StoppingRule | None = None,
) -> tuple[TrainingHistory, Checkpoint]:
    """Train until early stopping, pruning or `max_epochs`. Return the checkpoint of the kept epoch too."""
    rule = stopping_rule or StoppingRule(patience=inputs.parameters["patience"])
    generator = np.random.default_rng(inputs.seed)
    max_epochs = int(inputs.parameters["max_epochs"])
    is_case, weight = inputs.get_labels_and_weights(inputs.validation_rows)
    base_logit = float(context.compute_base_logits()[BINARY_INDEX])
    base_rate_loss = inputs.compute_validation_loss(np.full(len(is_case), base_logit))
    curve: list[float] = []
    seconds = 0.0
    is_pruned = False
    for epoch in range(1, max_epochs + 1):
        start_time = time.perf_counter()
        trainer.train_epoch(context.rows, generator)
        seconds += time.perf_counter() - start_time
        logit = trainer.compute_outputs(inputs.validation_rows)[:, BINARY_INDEX].double().numpy()
        if not np.isfinite(logit).all():
            raise DivergenceError(f"the outputs were not finite after epoch {epoch}; a lower learning_rate may help")
        curve.append(inputs.compute_validation_loss(logit))
        if is_best := np.argmin(curve) == epoch - 1:
            best_logit = logit
        if is_best or rule.is_within_noise(logit, best_logit, is_case, weight):
            kept_epoch, kept_logit, checkpoint = epoch, logit, create_checkpoint()
        step_count = epoch * len(context.rows) / context.config.batch_size
        if epoch == max_epochs or rule.should_stop(curve, base_rate_loss, step_count):
            break
        if is_pruned := not inputs.should_continue(curve):
            break
    history = TrainingHistory(logit=kept_logit, curve=curve, seconds=seconds, pruned=is_pruned, kept_epoch=kept_epoch)
    return history, checkpoint


def run_epochs(
    inputs: FitInputs,
    context: TrainingContext,
    network: nn.Module,
    trainer: Trainer,
    stopping_rule: StoppingRule | None = None,
) -> TrainingHistory:
    """Run the training loop, then load the kept epoch's weights into `network`."""
    history, weights = run_training_loop(inputs, context, trainer, trainer.get_weights, stopping_rule)
    vector_to_parameters(weights, network.parameters())
    return history


def serialize_weights(network: nn.Module) -> dict[str, bytes]:
    from safetensors.torch import save

    # safetensors refuses tensors that are views of one vector, or are not contiguous.
    state = {name: value.clone(memory_format=torch.contiguous_format) for name, value in network.state_dict().items()}
    return {WEIGHTS_FILE_NAME: save(state)}


def load_weights(network: nn.Module, files: Mapping[str, bytes]) -> None:
    """The inverse of `serialize_weights`. Raises RuntimeError if the names or shapes differ from `network`'s."""
    from safetensors.torch import load

    network.load_state_dict(load(files[WEIGHTS_FILE_NAME]))


def load_network(build_network: Callable[[Any], nn.Module], config: Any, files: Mapping[str, bytes]) -> Any:
    """Return `build_network(config)` with the weights that `serialize_weights` put in `files`."""
    with seed_default_generator(0):
        network = build_network(config)
    load_weights(network, files)
    return network
