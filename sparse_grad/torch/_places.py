"""Where a Parameter lies in a model. That gives it a name, and tells whether it is likely to be a table."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ._heap import instances

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


class Place(NamedTuple):
    parameter: Tensor
    name: str
    module: nn.Module | None = None
    key: str | None = None  # its name in `module`

    @property
    def is_embedding(self) -> bool:
        return isinstance(self.module, EMBEDDINGS) and self.key == "weight"


def places_in(model: nn.Module) -> list[Place]:
    """A tied Parameter has several."""
    return [
        Place(parameter, f"{prefix}.{key}" if prefix else key, module, key)
        for prefix, module in model.named_modules()
        for key, parameter in module.named_parameters(recurse=False)
    ]


def find_places(parameters: Mapping[Tensor, str]) -> list[Place]:
    """Search all the modules that are alive. A Parameter that none holds keeps the name that it is given."""
    modules = instances(nn.Module)
    parents = {
        id(child): (module, key) for module in modules[::-1] for key, child in _own(module, "_modules")
    }
    places = [
        Place(parameter, _path(module, key, parents), module, key)
        for module in modules
        for key, parameter in _own(module, "_parameters")
        if parameter in parameters
    ]
    found = {place.parameter for place in places}
    return places + [
        Place(parameter, name) for parameter, name in parameters.items() if parameter not in found
    ]


def _own(module: nn.Module, kind: str) -> list[tuple[str, Any]]:
    """This runs none of the module's code, since it may be anyone's, or half built."""
    members = vars(module).get(kind)
    return list(members.items()) if isinstance(members, dict) else []


def _path(module: nn.Module, key: str, parents: dict[int, tuple[nn.Module, str]]) -> str:
    keys, seen = [key], {id(module)}
    while (parent := parents.get(id(module))) and id(parent[0]) not in seen:
        module, key = parent
        keys.append(key)
        seen.add(id(module))
    return ".".join(reversed(keys))
