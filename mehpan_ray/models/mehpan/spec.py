"""The paper's four networks."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from mehpan_ray.data.schema import DIAGNOSES, MEDICATIONS
from mehpan_ray.models.parameters import NETWORK_PARAMETERS, VOCABULARY_PARAMETERS
from mehpan_ray.models.spec import (
    GpuSupport,
    LazyFunction,
    LinearMemory,
    ModelSpec,
    Parameter,
    ParameterValues,
    build_published_scores,
)

_TYPICAL_EPOCH_COUNT = 6
_BASE_MEMORY = LinearMemory(bytes_per_event=30, fixed_bytes=100e6)
_BYTES_PER_ACTIVATION = 5  # a float32, in a buffer with a quarter of spare capacity
_SCORING_PATIENT_COUNT = 128  # the size of a training batch that needs about as much memory as a scoring batch
_RECURRENT_PARAMETERS = {"gru_width": Parameter(16, 1, 1024)}
_CONVOLUTIONAL_PARAMETERS = {"conv_layers": Parameter(2, 1, 8), "kernel_size": Parameter(3, 1, 15)}


def _estimate_recurrent_cost(parameters: ParameterValues) -> float:
    """Return seconds for each million events of an epoch."""
    width = parameters["gru_width"] / 64
    return width**2 + 0.7 * width


def _estimate_convolutional_cost(parameters: ParameterValues, computed_fraction: float = 1) -> float:
    size = parameters["embedding_size"] / 64
    later_layer_cost = 0.3 * (parameters["conv_layers"] - 1) * parameters["kernel_size"] / 3 * size**2
    return (later_layer_cost + 0.3 * size) * computed_fraction


def _estimate_seconds(
    estimate_encoder_cost: Callable[[ParameterValues], float], parameters: ParameterValues, event_count: float
) -> float:
    seconds_per_million_events = 0.15 + 0.25 * parameters["embedding_size"] / 64 + estimate_encoder_cost(parameters)
    return event_count / 1e6 * min(_TYPICAL_EPOCH_COUNT, parameters["max_epochs"]) * seconds_per_million_events


def _count_recurrent_activations(parameters: ParameterValues) -> float:
    """Return the floats saved for each event, in the streams of codes and of kinds."""
    return 14 * parameters["gru_width"] + 2 * parameters["embedding_size"]


def _count_convolutional_activations(parameters: ParameterValues) -> float:
    return (3 * parameters["conv_layers"] + 4) * parameters["embedding_size"]


def _estimate_bytes(
    count_activations: Callable[[ParameterValues], float],
    parameters: ParameterValues,
    event_count: float,
    patient_count: float,
) -> float:
    """The kernels' buffers, for a training batch and a scoring batch, dominate at large sizes."""
    batch_event_count = (parameters["batch_size"] + _SCORING_PATIENT_COUNT) * event_count / max(patient_count, 1)
    buffer_bytes = _BYTES_PER_ACTIVATION * count_activations(parameters) * batch_event_count
    return buffer_bytes + _BASE_MEMORY(parameters, event_count, patient_count)


def _define_parameters(encoder_parameters: Mapping[str, Parameter]) -> dict[str, Parameter]:
    """A search samples in this order, so reordering changes the trials of a given seed."""
    sizes = {"embedding_size": Parameter(16, 1, 1024), **encoder_parameters}
    return {
        **VOCABULARY_PARAMETERS,
        **sizes,
        **NETWORK_PARAMETERS,
        "dropout": Parameter(0.1, 0, 0.95),
        # Training stops on the binary loss, and at equal weights the outcomes take more epochs to tell apart.
        "multiclass_weight": replace(NETWORK_PARAMETERS["multiclass_weight"], default=3.0),
        "patience": replace(NETWORK_PARAMETERS["patience"], default=1),
        "min_improvement": Parameter(0.03, 0, 1),
    }


_define_network = partial(
    ModelSpec,
    fit=LazyFunction("mehpan_ray.models.mehpan.fit:train_network"),
    load=LazyFunction("mehpan_ray.models.mehpan.fit:NetworkScorer.load"),
    inputs=(DIAGNOSES.name, MEDICATIONS.name),
    revision=2,
    can_prune=True,
    gpu=GpuSupport(
        measure_epoch_seconds=LazyFunction("mehpan_ray.models.mehpan.fit:measure_epoch_seconds"),
        list_messages=LazyFunction("mehpan_ray.models.mehpan.self_check:list_fallback_messages"),
    ),
    has_compiled_kernels=True,
)
_define_convolutional_network = partial(
    _define_network,
    parameters=_define_parameters(_CONVOLUTIONAL_PARAMETERS),
    estimate_seconds=partial(_estimate_seconds, _estimate_convolutional_cost),
    estimate_bytes=partial(_estimate_bytes, _count_convolutional_activations),
)
SPECS = (
    _define_network(
        name="r_mehpan",
        title="R-MeHPAN",
        description="R-MeHPAN (bidirectional GRUs with attention)",
        color="#0b5cad",
        parameters=_define_parameters(_RECURRENT_PARAMETERS),
        estimate_seconds=partial(_estimate_seconds, _estimate_recurrent_cost),
        estimate_bytes=partial(_estimate_bytes, _count_recurrent_activations),
        published_scores=build_published_scores(0.71831, 0.77549, 0.74567, 0.85123, 65.50967),
    ),
    _define_convolutional_network(
        name="c_mehpan_sum",
        title="C-MeHPAN, sum",
        description="C-MeHPAN (gated convolutions with attention) summed over time",
        color="#2a9d8f",
        published_scores=build_published_scores(0.64964, 0.74154, 0.69217, 0.82268, 7.01759),
    ),
    _define_convolutional_network(
        name="c_mehpan_weighted",
        title="C-MeHPAN, weighted",
        description="C-MeHPAN with a sum weighted by recency",
        color="#56b4e9",
        published_scores=build_published_scores(0.66065, 0.74828, 0.70164, 0.82807, 7.07990),
    ),
    _define_convolutional_network(
        name="c_mehpan_last",
        title="C-MeHPAN, last step",
        description="C-MeHPAN at the last step",
        color="#7b61b3",
        estimate_seconds=partial(_estimate_seconds, partial(_estimate_convolutional_cost, computed_fraction=0.1)),
        published_scores=build_published_scores(0.65180, 0.74842, 0.69660, 0.82625, 6.97894),
    ),
)
PAPER_NETWORKS = tuple(spec.name for spec in SPECS)
CONVOLUTIONAL_NETWORKS = PAPER_NETWORKS[1:]
