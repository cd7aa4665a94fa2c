"""Discovery of the cluster's cores, GPUs and memory."""

from rich.console import Console

from mehpan_ray.data.cohort.splits import FINAL
from mehpan_ray.tuning.backend import cluster
from mehpan_ray.tuning.job_runner import JobRunner
from mehpan_ray.tuning.resources import Slots
from mehpan_ray.tuning.space import Space


def discover_slots(space: Space, job_runner: JobRunner, console: Console) -> Slots:
    """Wait for the expected nodes, and print what the cluster has and lacks."""
    expected_count = cluster.get_expected_node_count()
    with console.status(f"Waiting for {expected_count} nodes"):
        cluster.wait_for_nodes(expected_count)
    gpu_models = [model for model, model_space in space.models.items() if model_space.spec.gpu]
    slots = Slots(nodes=cluster.list_nodes(), gpu_models=gpu_models, notify=console.print)
    counts = {"node": len(slots.nodes), "core": slots.core_count, "GPU": slots.gpu_count}
    console.print(f"Ray: {', '.join(f'{n} {noun}' if n == 1 else f'{n} {noun}s' for noun, n in counts.items())}.")
    if len(slots.nodes) < expected_count:
        console.print(f"Only {len(slots.nodes)} of {expected_count} nodes have joined. The rest are used once they do.")
    fit_bytes = {
        model: max(
            job_runner.estimate_bytes(model, parameters, job_runner.splits.fits[FINAL])
            for parameters in (model_space.initial_parameters, model_space.largest_parameters)
        )
        for model, model_space in space.models.items()
        if model_space.is_runnable
    }
    if warning := slots.describe_memory_shortage(fit_bytes, fits_per_model=len(job_runner.splits.fits)):
        console.print(warning, soft_wrap=True)
    return slots
