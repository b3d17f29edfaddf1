"""The object that a Triton model's `auto_complete_config` fills in."""

import json
from typing import Any


class ModelConfig:
    """A model may add to what its config file states, but fails to load if it contradicts it."""

    def __init__(self, model_config: str) -> None:
        self._config: dict[str, Any] = json.loads(model_config)

    def __str__(self) -> str:
        return json.dumps(self._config)

    def as_dict(self) -> dict[str, Any]:
        return self._config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (stated := self._config["max_batch_size"]) > max_batch_size:
            raise ValueError(
                f"configuration specified max_batch_size {stated}, but auto_complete_config "
                f"allows only {max_batch_size}"
            )
        self._config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        self._config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: dict[str, Any]) -> None:
        stated = self._config.setdefault("model_transaction_policy", transaction_policy_dict)
        if stated != transaction_policy_dict:
            raise ValueError(
                f"configuration specified model_transaction_policy {stated}, but "
                f"auto_complete_config sets {transaction_policy_dict}"
            )

    def add_input(self, input: dict[str, Any]) -> None:
        self._add("input", input)

    def add_output(self, output: dict[str, Any]) -> None:
        self._add("output", output)

    def _add(self, kind: str, tensor: dict[str, Any]) -> None:
        for key in ("name", "data_type", "dims"):
            if key not in tensor:
                raise ValueError(f"{kind} {tensor} is missing '{key}' property")
        for stated in self._config[kind]:
            if stated["name"] == tensor["name"]:
                for key, unset in (("data_type", "TYPE_INVALID"), ("dims", [])):
                    if stated[key] not in (unset, tensor[key]):
                        raise ValueError(
                            f"configuration specifies {key} {stated[key]} for {kind} "
                            f"'{tensor['name']}', model provides {tensor[key]}"
                        )
                stated.update(tensor)
                return
        self._config[kind].append(tensor)
