"""Compile the Triton kernels for a GPU that is not present, and print each one's shared memory as JSON.

python -m tests.models.mehpan.compile_kernels CAPABILITY SIZE
"""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import triton
from triton.backends.compiler import GPUTarget

from mehpan_ray.models.mehpan.initialization import build_network
from mehpan_ray.models.mehpan.triton_trainer import TritonTrainer
from mehpan_ray.models.registry import get_model_spec
from mehpan_ray.training.cuda import StepRunner
from mehpan_ray.training.epochs import TrainingContext
from mehpan_ray.training.fit_inputs import FitInputs
from mehpan_ray.training.synthetic import generate_cohort


def compile_kernels(capability, size):
    """Return the kernels that an epoch of each kind of network launches, by name."""
    kernels = {}
    run = triton.JITFunction.run

    def compile_without_launch(function, *arguments, **options):
        kernels[function.__name__] = run(function, *arguments, **options | {"warmup": True})

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    histories, outcomes, fold = generate_cohort([1, 2, 3], 7 * 365, outcome_count=8)  # the largest head
    for model, sizes in (("r_mehpan", {"gru_width": size}), ("c_mehpan_sum", {})):
        parameters = get_model_spec(model).complete_parameters({"embedding_size": size, "onset_weight": 1, **sizes})
        inputs = FitInputs(model=model, parameters=parameters, histories=histories, outcomes=outcomes, fold=fold)
        context = TrainingContext.from_inputs(inputs)
        trainer = TritonTrainer(inputs, context, build_network(inputs, context), StepRunner())
        with mock.patch.object(triton.JITFunction, "run", compile_without_launch):
            trainer.train_epoch(context.rows, np.random.default_rng(0))
    return kernels


if __name__ == "__main__":
    compiled = compile_kernels(*map(int, sys.argv[1:]))
    print(json.dumps({name: kernel.metadata.shared for name, kernel in compiled.items() if kernel.asm["cubin"]}))
