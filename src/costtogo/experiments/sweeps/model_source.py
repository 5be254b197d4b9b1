"""Construct the model of each configuration, and identify its parameters."""

import dataclasses
import functools
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from costtogo import io
from costtogo.control import Plant
from costtogo.errors import ModelError, suggest_name
from costtogo.experiments.sweeps import allowlist
from costtogo.experiments.sweeps.cache_key import compute_fingerprint
from costtogo.experiments.sweeps.parameter_grid import Configuration
from costtogo.frontend.parameters import (
    REQUIRED,
    get_parameter_defaults,
    make_problem,
    replace_parameters,
)
from costtogo.io import files, python_loader
from costtogo.model.mdp import MDP
from costtogo.model.problem import Problem
from costtogo.runtime.error_context import format_user_error
from costtogo.runtime.introspection import get_signature
from costtogo.simulation.protocols import is_environment

OBJECTIVE_OPTIONS = ("horizon", "discount", "criterion")
_PROBLEM_OR_PLANT = Problem | Plant


class ModelSource:
    """Constructs the model of a configuration.

    `defaults` holds its parameters. It takes other names too if `accepts_any_keyword`.
    """

    def __init__(self, model: Any) -> None:
        self.accepts_any_keyword, self.defaults, self.is_fixed = False, {}, False
        self.name = getattr(model, "__name__", type(model).__name__)
        if isinstance(model, str | os.PathLike):
            self.name, model = Path(model).name, _load_model_source(os.fspath(model))
        self.model = model
        self.model_type: Any = model if isinstance(model, type) else type(model)
        self.is_problem_or_plant = issubclass(self.model_type, _PROBLEM_OR_PLANT)
        if self.is_problem_or_plant:
            self.name = self.model_type.__name__
            self.defaults = get_parameter_defaults(self.model_type)
        elif callable(model):
            signature_parameters = get_signature(model).parameters.values()
            self.accepts_any_keyword = any(
                parameter.kind == parameter.VAR_KEYWORD for parameter in signature_parameters
            )
            named_parameters = (
                p
                for p in signature_parameters
                if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
            )
            self.defaults = {parameter.name: parameter.default for parameter in named_parameters}
        elif isinstance(model, MDP) or is_environment(model):
            self.is_fixed = True
        else:
            raise ModelError(
                "model must be a Problem, a Plant or their class, an MDP, a file, an "
                f"environment, or a function that returns one of those; got {model!r:.60}."
            )

    @property
    def user_packages(self) -> frozenset[str]:
        """The packages that define the model. Their code is the user's, even if installed."""
        owners = (
            self.model_type.__mro__
            if self.is_problem_or_plant
            else [getattr(self.model, "func", self.model)]
        )
        packages = {str(getattr(owner, "__module__", "")).partition(".")[0] for owner in owners}
        packages -= sys.stdlib_module_names
        return frozenset(name for name in packages if allowlist.find_untracked({name}, set()))

    def select_parameter_names(self, names: Iterable[str], other_names: Iterable[str]) -> list[str]:
        """Return the `names` that are model parameters. The rest must be in `other_names`."""
        names, other_names = list(names), list(other_names)
        for name in names:
            if not (name in self.defaults or name in other_names or self.accepts_any_keyword):
                hint = suggest_name(str(name), dict.fromkeys([*self.defaults, *other_names]))
                raise ModelError(f"{self.name} has no parameter {name!r}. {hint}")
        missing = [n for n, v in self.defaults.items() if v is REQUIRED and n not in names]
        if missing and not isinstance(self.model, _PROBLEM_OR_PLANT):
            raise ModelError(f"{self.name} needs a value for {', '.join(missing)}.")
        return [name for name in names if name in self.defaults or name not in other_names]

    def get_float_parameters(self) -> list[str]:
        """Return the names of the dataclass fields that are annotated as float."""
        declared = (
            dataclasses.fields(self.model_type) if dataclasses.is_dataclass(self.model_type) else ()
        )
        return [field.name for field in declared if field.type in (float, "float")]

    def normalize_values(self, values: Configuration) -> Configuration:
        """Return `values` as constructor arguments. An infinite horizon is left to the solver."""
        horizon = values.get("horizon")
        if isinstance(horizon, float) and horizon == math.inf:
            return {name: value for name, value in values.items() if name != "horizon"}
        if (
            isinstance(horizon, float)
            and horizon.is_integer()
            and issubclass(self.model_type, Problem)
        ):
            return values | {"horizon": int(horizon)}
        return values

    def make_model(self, values: Configuration) -> Any:
        """Return the model with the parameter `values`."""
        values = self.normalize_values(values)
        if self.is_fixed or (isinstance(self.model, _PROBLEM_OR_PLANT) and not values):
            return self.model
        if self.is_problem_or_plant:
            return (make_problem if isinstance(self.model, type) else replace_parameters)(
                self.model, values
            )
        return self.model(**values)

    def compute_input_digest(self, model: Any, values: Configuration) -> str:
        """Digest the data that constructing `model` added to `values`. Return "" if none."""
        if model is self.model or isinstance(self.model, _ModelFileReader):
            return ""
        if not self.is_problem_or_plant:
            return compute_fingerprint(model, with_code=False)
        supplied_values = {name: getattr(self.model, name, v) for name, v in self.defaults.items()}
        supplied_values |= self.normalize_values(values)
        attributes = {
            n: getattr(model, n, None) for n in (*self.defaults, *getattr(model, "__dict__", ()))
        }
        digest = functools.partial(compute_fingerprint, with_code=False)
        changed_digests = {
            name: digest(v)
            for name, v in attributes.items()
            if name not in supplied_values or v is not supplied_values[name]
        }
        changed_digests = {
            n: value_digest
            for n, value_digest in changed_digests.items()
            if n not in supplied_values or value_digest != digest(supplied_values[n])
        }
        return digest(sorted(changed_digests.items())) if changed_digests else ""


class _ModelFileReader:
    """Holds a model file's bytes, and has the signature of its format's reader options."""

    def __init__(self, file: Path, read: Callable[..., MDP]) -> None:
        with files.add_error_context(file):
            self._file, self._read = file, functools.partial(read, files.read_file(file), file.name)
        self.__signature__ = get_signature(self._read)
        self._cached_model: tuple[str, MDP] | None = None

    def __reduce__(self) -> tuple:
        return (
            object.__new__,
            (_ModelFileReader,),
            {"_file": self._file, "_read": self._read, "_cached_model": None},
        )

    def __call__(self, **options: Any) -> MDP:
        if self._cached_model is None or self._cached_model[0] != compute_fingerprint(options):
            with files.add_error_context(self._file):
                self._cached_model = compute_fingerprint(options), self._read(**options)
        return self._cached_model[1]


def _load_model_source(reference: str) -> Any:
    if python_loader.is_python_reference(reference):
        return python_loader.find_problem(reference)
    file = Path(reference).expanduser()
    if read := io.list_readers().get(files.get_format_suffix(file)):
        return _ModelFileReader(file, read)
    return io.get_saved_model(io.load(file), file)


def select_keys(values: Mapping[str, Any], names: Iterable[str]) -> Configuration:
    """Return the items of `values` whose keys are in `names`."""
    return {name: values[name] for name in names if name in values}


def format_failure(error: BaseException) -> str:
    """Return the one-line message that is stored for a configuration that raised `error`."""
    if isinstance(error, MemoryError):
        return "The model does not fit in the worker's memory."
    is_library_error = type(error).__module__ == ModelError.__module__
    text = str(error) if is_library_error else format_user_error(error, "In this configuration")
    return " | ".join(line.strip() for line in text.splitlines())
