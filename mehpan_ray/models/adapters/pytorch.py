"""A `ModelSpec` from a PyTorch module over padded event sequences. PyTorch is imported only when it is fitted."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from mehpan_ray.errors import UserError
from mehpan_ray.models.parameters import NETWORK_PARAMETERS, VOCABULARY_PARAMETERS
from mehpan_ray.models.spec import LazyFunction, LinearCost, ModelSpec, Parameter

if TYPE_CHECKING:
    from torch import Tensor, nn

# `code_penalty` needs to know which weights are code embeddings, which a user's module does not declare.
_TRAINING_PARAMETERS = {
    name: parameter
    for name, parameter in (VOCABULARY_PARAMETERS | NETWORK_PARAMETERS).items()
    if name != "code_penalty"
}
_SECONDS_PER_MILLION_EVENTS = 60.0  # of a whole fit; a rough figure, for ordering jobs


class TableSize(NamedTuple):
    token_count: int  # the codes of the training patients, and token 0
    kind_count: int


class EventSequences(NamedTuple):
    """One table's events for a batch, oldest first, padded on the right with zeros to at least one step."""

    token: "Tensor"  # int64 [patient, time]; 0 for padding and for a code that no training patient has
    kind: "Tensor"  # int64 [patient, time], an index into `EventTable.kinds`
    days: "Tensor"  # float32 [patient, time], before the index date
    duration: "Tensor"  # float32 [patient, time], the paper's DUR or MD_DUR
    mask: "Tensor"  # bool [patient, time]; False for padding
    length: "Tensor"  # int64 [patient]; it can be 0


@dataclass(frozen=True, kw_only=True)
class ModuleDefinition:
    model_name: str
    build_module: Callable[..., "nn.Module"]
    argument_names: tuple[str, ...]  # the parameters that `build_module` receives


def _validate_definition(definition: ModuleDefinition) -> None:
    build_module = definition.build_module
    is_module_instance = hasattr(build_module, "state_dict") and not inspect.isclass(build_module)
    if is_module_instance or not callable(build_module):
        raise UserError(
            f"from_torch needs the class of {definition.model_name}'s module, or a function that builds it, because "
            f"the vocabulary differs between fits; got an instance of {type(build_module).__name__}."
        )
    try:
        inspect.signature(build_module).bind({}, **dict.fromkeys(definition.argument_names))
    except TypeError as error:
        arguments = ", ".join(["sizes", *(f"{name}=..." for name in definition.argument_names)])
        raise UserError(f"The module of {definition.model_name} must accept ({arguments}): {error}.") from error


def from_torch(
    build_module: Callable[..., "nn.Module"],
    *,
    name: str,
    title: str | None = None,
    parameters: Mapping[str, Parameter] | None = None,
    inputs: list[str] | tuple[str, ...] | None = None,
    revision: int = 1,
) -> ModelSpec:
    """Return the spec of a network that is trained on the CPU with the shipped networks' loss and early stopping.

    The module maps a batch to features, [patient, feature]. A linear layer is added that maps these to the logits of
    the study's outcomes. The features must not depend on the padding.

        import torch
        from torch import nn

        from mehpan_ray import Parameter, from_torch


        class CodePooling(nn.Module):
            def __init__(self, sizes, width, pooling):
                super().__init__()
                self.pooling = pooling
                self.embeddings = nn.ModuleDict(
                    {table: nn.Embedding(size.token_count, width) for table, size in sizes.items()}
                )
                for embedding in self.embeddings.values():
                    nn.init.normal_(embedding.weight, std=0.02)

            def forward(self, tables):
                features = []
                for table, events in tables.items():
                    total = (self.embeddings[table](events.token) * events.mask[..., None]).sum(1)
                    count = events.length.clamp(min=1)[:, None]
                    features.append(total / (count if self.pooling == "mean" else count.sqrt()))
                return torch.cat(features, 1)


        POOLING = from_torch(
            CodePooling,
            name="code_pooling",
            parameters={"width": Parameter(16, 1, 256), "pooling": Parameter("sqrt", choices=("mean", "sqrt"))},
        )

    Args:
        build_module: The module's class, or a function that returns a new module. It is called with a dict of each
            table's `TableSize` (`token_count`, `kind_count`), and with `parameters` as keywords. `forward` receives a
            dict of each table's `EventSequences` (`token`, `kind`, `days`, `duration`, `mask`, `length`).
        name: The model's name in search spaces, results and file names.
        title: Its name in the report; `name` by default.
        parameters: The module's parameters. The model also has `learning_rate`, `weight_decay`, `batch_size`,
            `max_epochs`, `patience`, `binary_weight`, `multiclass_weight`, `onset_weight` and `min_code_patients`.
            An entry with one of those names changes its default and range, and is not passed to the module.
        inputs: The names of the tables that the module reads; by default all of the study's.
        revision: Raise it when the module changes, so that a resumed run does not mix old and new fits.
    """
    parameters = dict(parameters or {})
    definition = ModuleDefinition(
        model_name=name,
        build_module=build_module,
        argument_names=tuple(key for key in parameters if key not in _TRAINING_PARAMETERS),
    )
    _validate_definition(definition)
    return ModelSpec(
        name=name,
        title=title or name,
        fit=partial(LazyFunction("mehpan_ray.models.adapters.pytorch_fit:train_module"), definition),
        load=partial(LazyFunction("mehpan_ray.models.adapters.pytorch_fit:load_scorer"), definition),
        parameters=_TRAINING_PARAMETERS | parameters,
        revision=revision,
        inputs=tuple(inputs) if isinstance(inputs, list) else inputs,
        can_prune=True,
        estimate_seconds=LinearCost(_SECONDS_PER_MILLION_EVENTS),
    )
