"""MeHPAN+."""

from dataclasses import replace

from mehpan_ray.models.parameters import BOOSTING_PARAMETERS, NETWORK_PARAMETERS, VOCABULARY_PARAMETERS
from mehpan_ray.models.spec import LazyFunction, LinearCost, LinearMemory, ModelSpec, Parameter

SPECS = (
    ModelSpec(
        name="mehpan_plus",
        title="MeHPAN+",
        description="MeHPAN+ (a blend of scores pre-trained on the whole extract but the test patients, a penalized "
        "regression, boosted trees, a sparse Bayesian model and a network)",
        color="#1b1f24",
        revision=3,
        fit=LazyFunction("mehpan_ray.models.plus.fit:train_plus"),
        load=LazyFunction("mehpan_ray.models.plus.scorer:PlusScorer.load"),
        parameters={
            **VOCABULARY_PARAMETERS,
            **NETWORK_PARAMETERS,
            "patience": replace(NETWORK_PARAMETERS["patience"], default=2),
            "min_improvement": Parameter(0.02, 0, 1),
            "max_rules": Parameter(24, 0, 1000),
            "onset_bands": Parameter(4, 1, 20),
            **BOOSTING_PARAMETERS,
            "pretraining": Parameter("both", choices=("both", "transfer", "multi_task", "none")),
        },
        reads_corpus=True,
        is_cross_fitted=True,
        has_compiled_kernels=True,
        estimate_seconds=LinearCost(20.0),
        estimate_bytes=LinearMemory(bytes_per_event=220, fixed_bytes=150e6),
    ),
)
