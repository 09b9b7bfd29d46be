"""A model for Triton's Python backend, which runs the embtier bundle in this file's folder.

An export copies this file into each bundle as model.py, so it uses only embtier's public names.
"""

import json
import os
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

import embtier


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        parameters = json.loads(arguments["model_config"]).get("parameters", {})
        options = {key: each["string_value"] for key, each in parameters.items()}
        if (follow := options.get("follow", "false").lower()) not in ("true", "false"):
            raise ValueError(f'the parameter follow is "{follow}", but must be "true" or "false"')
        self.bundle = embtier.load_bundle(
            os.path.dirname(os.path.abspath(__file__)),
            options.get("dram") or None,
            store=options.get("store") or None,
            follow=follow == "true",
        )

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        try:
            inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
            for name, facts in self.bundle.description["inputs"].items():
                if not facts["shape"]:  # Triton has no tensor without axes.
                    inputs[name] = inputs[name].reshape(())
            outputs = self.bundle.run(**inputs)
        except Exception as error:  # A bad request must not fail the others.
            return triton.InferenceResponse([], triton.TritonError(str(error)))
        tensors = [triton.Tensor(name, np.atleast_1d(each)) for name, each in outputs.items()]
        return triton.InferenceResponse(tensors)

    def finalize(self) -> None:
        self.bundle.close()
