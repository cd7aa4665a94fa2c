"""One fit of R-MeHPAN or C-MeHPAN, and the fitted network."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn.utils import vector_to_parameters

from mehpan_ray.data.packed import Histories
from mehpan_ray.features.vocabulary import Vocabulary
from mehpan_ray.kernels.threads import get_parallel_map, use_serial_arithmetic
from mehpan_ray.models.mehpan.config import NetworkConfig
from mehpan_ray.models.mehpan.initialization import build_network
from mehpan_ray.models.mehpan.network import Network
from mehpan_ray.models.mehpan.numba_kernels.network import NumbaNetwork, build_stream_sources
from mehpan_ray.models.mehpan.numba_trainer import NumbaTrainer
from mehpan_ray.models.mehpan.self_check import can_use_kernels
from mehpan_ray.models.mehpan.torch_trainer import TorchTrainer
from mehpan_ray.training.cuda import open_step_runner
from mehpan_ray.training.epochs import Trainer, TrainingContext, load_network, run_epochs, serialize_weights
from mehpan_ray.training.fit_inputs import FitInputs, SavedScorer, Scores, TrainOutput
from mehpan_ray.training.loss import BINARY_INDEX, convert_outputs_to_scores
from mehpan_ray.training.stopping import StoppingRule, has_loss_risen

_GPU_WARM_UP_EPOCH_COUNT = 2  # eager, then captured
_STANDARD_ERROR_COUNT = 1.0
_REFERENCE_LABEL_STD = 0.4  # of an outcome that a fifth of the patients have


@dataclass(eq=False)
class NetworkScorer:
    network: Network

    @cached_property
    def _numba_network(self) -> NumbaNetwork:
        return NumbaNetwork(self.network)

    def compute_scores(
        self, histories: Histories, vocabulary: Vocabulary, rows: np.ndarray, thread_count: int
    ) -> Scores:
        self._numba_network.map_streams = get_parallel_map(thread_count)
        sources = build_stream_sources(histories, vocabulary.map_tokens(histories))
        outputs = self._numba_network.compute_outputs(sources, rows)
        return convert_outputs_to_scores(outputs, self.network.config.output_layout)

    def compute_attention(self, histories: Histories, vocabulary: Vocabulary, rows: np.ndarray) -> list[np.ndarray]:
        sources = build_stream_sources(histories, vocabulary.map_tokens(histories))
        return self._numba_network.compute_attention_weights(sources, rows)

    def save(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        return self.network.config.to_json(), serialize_weights(self.network)

    @classmethod
    def load(cls, saved: SavedScorer) -> "NetworkScorer":
        config = NetworkConfig.from_json(saved.settings, len(saved.schema.outcomes))
        return cls(load_network(Network, config, saved.files))


@contextmanager
def open_trainer(inputs: FitInputs, context: TrainingContext, network: Network) -> Iterator[Trainer]:
    if inputs.device == "cpu":
        yield NumbaTrainer(inputs, context, network)
        return
    with open_step_runner(torch.device(inputs.device)) as runner:
        if can_use_kernels(inputs, network.config):
            from mehpan_ray.models.mehpan.triton_trainer import TritonTrainer

            yield TritonTrainer(inputs, context, network, runner)
        else:
            yield TorchTrainer(inputs, context, network, runner)


def _scale_code_penalty(context: TrainingContext) -> TrainingContext:
    """Lower the penalty for a rare outcome, by the square root of the labels' standard deviation.

    The noise of a common code's gradient is proportional to that deviation, but one case adds as much to a rare code's
    gradient at any base rate. The square root is the geometric mean of the two.
    """
    base_rate = float(context.compute_base_logits()[BINARY_INDEX].sigmoid())
    label_std = (base_rate * (1 - base_rate)) ** 0.5
    factor = (label_std / _REFERENCE_LABEL_STD) ** 0.5
    return context._replace(config=replace(context.config, code_penalty=factor * context.config.code_penalty))


def _train_final_epoch(inputs: FitInputs, context: TrainingContext, network: Network, trainer: Trainer) -> None:
    """Continue for one epoch that includes the validation patients, and load its weights into `network`."""
    validation_rows = inputs.fold.validation if context.output_layout.year_count else inputs.validation_rows
    trainer.train_epoch(np.append(context.rows, validation_rows), np.random.default_rng([inputs.seed, 1]))
    vector_to_parameters(trainer.get_weights(), network.parameters())


def train_network(
    inputs: FitInputs,
    open_trainer: Callable[[FitInputs, TrainingContext, Network], AbstractContextManager[Trainer]] = open_trainer,
) -> TrainOutput:
    """A benchmark passes `open_trainer` to run the same fit with a baseline implementation."""
    context = _scale_code_penalty(TrainingContext.from_inputs(inputs))
    network = build_network(inputs, context)
    stopping_rule = StoppingRule(
        patience=inputs.parameters["patience"],
        min_improvement=inputs.parameters["min_improvement"],
        standard_error_count=_STANDARD_ERROR_COUNT,
    )
    with open_trainer(inputs, context, network) as trainer:
        history = run_epochs(inputs, context, network, trainer, stopping_rule)
        if inputs.device != "cpu":
            # A GPU multiplies in TF32. The calibration and threshold must be fitted to the float32 scorer's logits.
            scores = NetworkScorer(network).compute_scores(
                inputs.histories, context.vocabulary, inputs.validation_rows, inputs.get_thread_count()
            )
            history = history._replace(logit=scores.logit)
        is_last_epoch_kept = history.kept_epoch == len(history.curve) < inputs.parameters["max_epochs"]
        if is_last_epoch_kept and not (history.pruned or inputs.fold.scores_trial or has_loss_risen(history.curve)):
            _train_final_epoch(inputs, context, network, trainer)
    return history.to_train_output(NetworkScorer(network), context)


def measure_epoch_seconds(inputs: FitInputs) -> float:
    """Time one epoch on `inputs.device`, after compiling and checking the kernels."""
    context = TrainingContext.from_inputs(inputs)
    generator = np.random.default_rng(0)
    warm_up_epochs = [context.rows[:1]] if inputs.device == "cpu" else [context.rows] * _GPU_WARM_UP_EPOCH_COUNT
    with use_serial_arithmetic(), open_trainer(inputs, context, build_network(inputs, context)) as trainer:
        for rows in warm_up_epochs:
            trainer.train_epoch(rows, generator)
        start_time = time.perf_counter()
        trainer.train_epoch(context.rows, generator)
        return time.perf_counter() - start_time
