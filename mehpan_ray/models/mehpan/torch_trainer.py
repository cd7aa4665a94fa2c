"""Training on a GPU in plain PyTorch, where the Triton kernels do not apply. Each padded shape is one CUDA graph."""

import copy
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from mehpan_ray.features.padding import DeviceInputs, draw_bucket_order, round_step_counts, sort_into_buckets
from mehpan_ray.models.mehpan.network import Network
from mehpan_ray.training.batches import split_batches
from mehpan_ray.training.cuda import StepRunner
from mehpan_ray.training.epochs import TrainingContext
from mehpan_ray.training.fit_inputs import FitInputs
from mehpan_ray.training.loss import Targets, compute_loss_sum

_SCORING_BATCH_SIZE = 512


class TorchTrainer:
    def __init__(self, inputs: FitInputs, context: TrainingContext, network: Network, runner: StepRunner) -> None:
        self.device = device = torch.device(inputs.device)
        self.config = config = context.config
        self.output_layout = context.output_layout
        self.runner = runner
        self.step_count = 0
        self.network = copy.deepcopy(network).to(device).train()
        self.averaged_network = copy.deepcopy(network).to(device).eval()

        # `functional.dropout` would draw from the device's default generator, which concurrent fits share.
        self.network.head.eval()
        self.keep_probability = 1 - network.config.dropout
        self.dropout_generator = torch.Generator(device).manual_seed(inputs.seed)
        self.dropout_mask = mask = torch.ones(config.batch_size, network.head.first.in_features, device=device)
        scale = 1 / self.keep_probability
        self.network.head.register_forward_pre_hook(lambda _, arguments: arguments[0] * mask * scale)

        self.device_inputs = DeviceInputs(inputs.histories, context.vocabulary.map_tokens(inputs.histories), device)
        # Row -1 pads the last batch, and has weight 0.
        self.targets = Targets(
            *(torch.cat([column, torch.zeros_like(column[:1])]).to(device) for column in context.targets)
        )
        self.optimizer = torch.optim.AdamW(
            self.network.parameters(),
            config.learning_rate,
            weight_decay=config.weight_decay,
            fused=True,
            capturable=device.type == "cuda",
        )
        # The inputs of the graphs.
        self.rows = torch.zeros(config.batch_size, dtype=torch.int64, device=device)
        self.ema_rate = torch.zeros((), device=device)

    def _run_step(self, step_counts: tuple[int, ...]) -> None:
        input_rows = torch.where(self.rows < 0, self.rows[0], self.rows)
        outputs = self.network(*self.device_inputs.build_batch(input_rows, step_counts))
        loss = compute_loss_sum(outputs, self.targets.select_rows(self.rows), self.config, self.output_layout)
        (loss / len(self.rows)).backward()
        self.config.add_penalty_gradients(self.network.get_code_embeddings())
        self.config.clip_gradients(self.network)
        self.optimizer.step()
        self.optimizer.zero_grad()
        with torch.no_grad():
            # Three launches in all. The public `Tensor.lerp_` would need one for each parameter.
            averages = tuple(self.averaged_network.parameters())
            updates = torch._foreach_sub(tuple(self.network.parameters()), averages)
            torch._foreach_mul_(updates, self.ema_rate)
            torch._foreach_add_(averages, updates)

    def train_epoch(self, rows: np.ndarray, generator: np.random.Generator) -> None:
        batch_size = self.config.batch_size
        lengths = self.device_inputs.lengths
        shuffled_rows = generator.permutation(rows)
        sorted_rows = shuffled_rows[sort_into_buckets(lengths[shuffled_rows], batch_size)]
        buckets = np.pad(sorted_rows, (0, -len(rows) % batch_size), constant_values=-1).reshape(-1, batch_size)
        batches = buckets[draw_bucket_order(len(buckets), generator)]
        for batch, device_batch in zip(batches, torch.from_numpy(batches).to(self.device), strict=True):
            step_counts = round_step_counts(lengths[batch[batch >= 0]])
            self.step_count += 1
            self.rows.copy_(device_batch)
            self.ema_rate.fill_(self.config.get_ema_rate(self.step_count))
            self.dropout_mask.bernoulli_(self.keep_probability, generator=self.dropout_generator)
            self.runner.run_step(step_counts, partial(self._run_step, step_counts))
        self.runner.wait_for_steps()

    @torch.no_grad()
    def compute_outputs(self, rows: np.ndarray) -> Tensor:
        lengths = self.device_inputs.lengths
        order = sort_into_buckets(lengths[rows], _SCORING_BATCH_SIZE)
        outputs = []
        for batch in split_batches(rows[order], _SCORING_BATCH_SIZE):
            device_batch = torch.from_numpy(batch).to(self.device)
            tables = self.device_inputs.build_batch(device_batch, round_step_counts(lengths[batch]))
            outputs.append(self.averaged_network(*tables))
        return torch.cat(outputs).cpu()[np.argsort(order)]

    def get_weights(self) -> Tensor:
        return parameters_to_vector(self.averaged_network.parameters()).detach().cpu()
