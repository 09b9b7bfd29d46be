"""The translation between TorchRec's table configs and embtier's tables. It imports no TorchRec."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .. import RemoteTable, Table, Uniform

_DTYPES = {"FP32": "float32", "FP16": "float16", "BF16": "bfloat16"}


@dataclass
class Config:
    """The fields of an EmbeddingBagConfig that a table has too."""

    name: str
    embedding_dim: int
    feature_names: list[str]


def configs_of(tables: Mapping[str, Table | RemoteTable]) -> list[Config]:
    configs = {table: Config(table.name, table.dim, []) for table in tables.values()}
    for feature, table in tables.items():
        configs[table].feature_names.append(feature)
    return list(configs.values())


def table_options(config: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of create_table that a config implies, with `given` over them."""
    options = dict(given)
    if "dtype" not in options:
        options["dtype"] = _DTYPES.get(config.data_type.name, config.data_type.name.lower())
    if "initializer" not in options:
        if getattr(config.init_fn, "func", None) is not torch.nn.init.uniform_:
            raise ValueError(
                f"table '{config.name}' has an init_fn, which needs the whole weight; pass an "
                "initializer instead, such as initializer=embtier.Normal(std=0.01)"
            )
        limits = config.init_fn.keywords
        options["initializer"] = Uniform(limits.get("a", 0), limits.get("b", 1))
    return options


def config_of(model: torch.nn.Module, layer_name: str) -> Any:
    """Return the config of a layer that is inside one of TorchRec's collections, or None."""
    *path, name = layer_name.split(".")
    collection = model.get_submodule(".".join(path[:-1]))
    for method in ("embedding_bag_configs", "embedding_configs"):
        for config in getattr(collection, method, list)():
            if config.name == name:
                return config
    return None
