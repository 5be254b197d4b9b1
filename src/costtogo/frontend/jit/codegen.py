"""Code generation: a model's module is written to the cache directory, imported and compiled."""

import functools
import hashlib
import importlib.util
import os
import re
import sys
import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import platformdirs

from costtogo.errors import ModelError
from costtogo.frontend.interpreter import Interpreter, can_terminate_anywhere
from costtogo.frontend.jit import UncompilableError, step_sink, templates, transition_sink
from costtogo.frontend.jit.captures import TAIL_FIELD, CapturedValues
from costtogo.frontend.jit.context import StageTables
from costtogo.frontend.jit.label_inference import LabelEncodings, is_tabulated, make_stage_tables
from costtogo.frontend.jit.method_translation import (
    MethodTranslator,
    translate_until_stable,
)
from costtogo.frontend.jit.targets import Target
from costtogo.frontend.jit.translator.functions import Translator
from costtogo.frontend.signature import ProblemSignature, UserMethod
from costtogo.model.objective import get_sense_sign
from costtogo.runtime import intrinsics, progress
from costtogo.runtime.compile_cache import compile_cached_cfunc
from costtogo.runtime.kernels import compile_kernels, compiler_lock, register_inline_functions
from costtogo.runtime.source_digests import digest_imports

_failure_messages: dict[tuple, str] = {}  # by module name, target and argument type


class Program:
    """A generated module whose `expand_states` passes each outcome of some states to a sink module.

    A subclass selects another sink module or template. The sink module of this template defines
    `is_outcome_needed(output, p)`, `add_outcome(output, p, code, reward)`, `forbid_action(output)`
    and `end_pair(output, code)`. `sink_fragments` opens `output` and ends each state.
    """

    sink_module: types.ModuleType = transition_sink
    sink_fragments = templates.TRANSITION_SINK_FRAGMENTS
    # If `actions` or `noise` takes one of these arguments, it is compiled and not tabulated.
    dynamic_roles = "x"
    is_reusable = True  # the signature and the guards determine the code

    def __init__(
        self,
        signature: ProblemSignature,
        encodings: LabelEncodings,
        is_exact: bool,
        target: Target,
    ) -> None:
        def generate_text(translator: Translator) -> str:
            self._methods = MethodTranslator(
                translator, signature, encodings, self._is_state_dependent
            )
            return self._generate_source(signature)

        self.encodings, self.target, self._name = encodings, target, signature.name
        self.captured_values = CapturedValues(signature.problem, is_exact)
        text = translate_until_stable(self.captured_values, generate_text)
        self._check_support(text)
        self._source = self.captured_values.prune_fields(text)
        self.reads_tail = TAIL_FIELD in self._source  # it may truncate an infinite distribution
        self._locations = {f.name: f.location for f in self._methods.translator.functions}
        del self._methods  # it refers to the problem's data
        key = self._source + digest_imports(self._source)
        self._module_name = f"model_{hashlib.sha256(key.encode()).hexdigest()[:24]}"
        self._is_new, self._data_type = False, None
        self.module = sys.modules.get(self._module_name) or self._import_module()

    def _check_support(self, text: str) -> None:
        """Raise UncompilableError, with the user's line, if `text` has code the target refuses."""
        functions = [f for f in self._methods.translator.functions if f.text in text]
        for pattern, reason in self.target.refusals:
            for function in functions:
                if (location := function.find_location(pattern)) is not None:
                    raise UncompilableError(f"{reason}\n{location}")

    def _make_fragments(self, signature: ProblemSignature) -> dict[str, Any]:
        """Return the expressions and statements that fill a template."""
        state, action, noise = self.encodings
        width, sign = state.width + signature.is_staged, get_sense_sign(signature.sense)
        methods = self._methods

        def format_payoff(method: UserMethod | None, sense: float = sign) -> str:
            return f"{sense * method.sign} * {self._format_call(method, '')}" if method else "0.0"

        outcomes = self._format_call(
            signature.transitions, "_evaluate_outcome(_env, _context, None, 1.0)"
        )
        if signature.noise and self._is_state_dependent(signature.noise):
            outcomes = self._format_call(signature.noise, "")
        elif signature.noise:
            part, w = "u" if signature.noise_parts else "0", methods.noise.format_decoding()
            outcomes = templates.TABULATED_NOISE.format(width=noise.width, noise=w, part=part)
        actions = templates.TABULATED_ACTIONS.format(
            width=action.width, code=_format_code_tuple(action.width)
        )
        if signature.actions and self._is_state_dependent(signature.actions):
            actions = self._format_call(signature.actions, "")
        return {
            "actions": actions,
            "outcomes": outcomes,
            "payoff": format_payoff(signature.payoff),
            "deterministic_payoff": format_payoff(signature.deterministic_payoff),
            "dynamics": self._format_call(signature.dynamics, "None"),
            "post_decision": self._format_call(signature.post_decision, ""),
            "terminal": self._format_call(signature.terminal, "False"),
            "terminal_reward": format_payoff(signature.terminal_payoff, 1.0),
            "state": methods.state.format_decoding(),
            "post_state": methods.post.format_decoding(),
            "action": methods.action.format_decoding(),
            "current_code": _format_code_tuple(width, -bool(signature.noise_parts)),
            "no_action": (0,) * action.width,
            "stage": " + (k,)" * signature.is_staged,
            "next_code": "code" + " + (_context.k + 1,)" * signature.is_staged,
            "sign": sign,
            "width": width,
            "early_return": "",
            "post_decision_function": "",
            "post_decision_branch": "",
        }

    def _is_state_dependent(self, method: UserMethod) -> bool:
        return not is_tabulated(method, self.dynamic_roles)

    def make_tables(self, interpreter: Interpreter, k: int) -> StageTables:
        """Return the argument `tables` for the problem of `interpreter` at stage `k`."""
        return make_stage_tables(interpreter, self.encodings, self.dynamic_roles, k)

    def _generate_source(self, signature: ProblemSignature) -> str:
        fragments = self._make_fragments(signature)
        fragments |= {name: text.format(**fragments) for name, text in self.sink_fragments.items()}
        if signature.is_continuous:
            state_code = self._methods.format_state_code()
            fragments["outcomes"] = templates.CONTINUOUS_OUTCOMES.format(
                **fragments, state_code=state_code
            )
        if signature.noise_parts:
            fragments |= {
                "post_decision_function": templates.POST_DECISION_FUNCTION.format(**fragments),
                "post_decision_branch": templates.POST_DECISION_BRANCH.format(**fragments),
                "outcomes": templates.DECISION.format(**fragments),
                "next_code": templates.CODE_AFTER_NOISE
                + templates.STAGE_AFTER_NOISE * signature.is_staged,
            }
        fragments["nested_actions"] = fragments["actions"].replace("\n", "\n    ")
        return self._fill_template(templates.EXPLORER, fragments, signature)

    def _fill_template(
        self, text: str, fragments: dict[str, Any], signature: ProblemSignature
    ) -> str:
        return text.format(
            **fragments,
            sink_module=self.sink_module.__name__,
            decorators=self._get_decorators(),
            may_end_anywhere=can_terminate_anywhere(signature),
            functions=self._methods.translator.render_functions(
                " ".join(map(str, fragments.values()))
            ),
        )

    def _get_decorators(self) -> str:
        return self.target.decorators

    def _format_call(self, method: UserMethod | None, default: str) -> str:
        return self._methods.format_call(method) if method else default

    def _import_module(self) -> Any:
        path = get_cache_directory(os.environ.get("COSTTOGO_CACHE")) / f"{self._module_name}.py"
        self._is_new = not path.is_file() or path.read_bytes() != self._source.encode()
        if self._is_new:
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as temporary_file:
                temporary_file.write(self._source.encode())
            os.replace(temporary_file.name, path)
        spec: Any = importlib.util.spec_from_file_location(self._module_name, path)
        module = sys.modules[self._module_name] = importlib.util.module_from_spec(spec)
        exec(compile(self._source, path, "exec"), vars(module))  # a .pyc file could be corrupt
        return module

    def is_compiled_for(self, arguments: tuple) -> bool:
        """Return True if the module is compiled for the types of `arguments`.

        Only the first, the captured data, can vary. The encodings determine the other types.
        """
        return numba.typeof(arguments[0]) == self._data_type

    def compile_for(self, arguments: tuple) -> None:
        """Compile the module for the types of `arguments`. A failure is cached and raised again."""
        try:
            key = self._module_name, self.target.name, numba.typeof(arguments)
        except (ValueError, numba.NumbaError) as error:
            raise UncompilableError(f"its data has no Numba type ({error!r:.100}).") from error
        if key in _failure_messages:
            raise UncompilableError(_failure_messages[key])
        self._compile_with_kernels(functools.partial(self._report_compilation, key, arguments))
        self._data_type = numba.typeof(arguments[0])

    def _compile_with_kernels(self, compile_module: Callable[[], None]) -> None:
        compile_kernels(concurrent_job=compile_module)

    def _report_compilation(self, key: tuple, arguments: tuple) -> None:
        title = f"Compiling {self._name}; later runs will reuse the result"
        with progress.report_progress(title, slow=self._is_new):
            try:
                self._compile_module(arguments)
            except (UncompilableError, ModelError):
                raise
            except Exception as error:  # Numba's failures have no common class
                _failure_messages[key] = self._describe_numba_error(error)
                raise UncompilableError(_failure_messages[key]) from error
        self._is_new = False

    def _compile_module(self, arguments: tuple) -> None:
        self.module.expand_states(arguments)  # their state range is empty

    def _describe_numba_error(self, error: Exception) -> str:
        """Locate Numba's `error` in the user's code. The translator should have rejected it."""
        text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
        locations = [location for name, location in self._locations.items() if name in text]
        messages = re.findall(_NUMBA_ERROR_PATTERN, text)
        detail = messages[-1].partition(". Raised")[0].strip()[:100] if messages else ""
        location = f"\n{locations[0]}" if locations else ""
        return f"Numba cannot compile its methods ({detail or type(error).__name__}).{location}"


class StepProgram(Program):
    """The generated module that evaluates the methods, and optionally a policy, step by step."""

    sink_module = step_sink
    dynamic_roles = "xk"
    is_reusable = False  # the code also depends on the policy

    def __init__(self, policy: Any, is_staged: bool, *arguments: Any) -> None:
        """`is_staged` says whether `policy` takes the stage. `arguments` are those of `Program`."""
        self._policy, self._is_policy_staged = policy, is_staged
        super().__init__(*arguments)

    def _generate_source(self, signature: ProblemSignature) -> str:
        fragments = self._make_fragments(signature) | {
            "policy": "pass",
            "pair_body": templates.VISIT_OUTCOMES,
            "noise_body": "pass",
        }
        if signature.noise_parts:
            fragments |= {
                "pair_body": templates.STEP_DECISION.format(**fragments),
                "noise_body": templates.VISIT_OUTCOMES,
            }
        if self._policy is not None:
            action = self._methods.format_policy(self._policy, self._is_policy_staged)
            fragments["policy"] = f"_sink.add_action(registers, {action})"
        return self._fill_template(templates.STEPPER, fragments, signature)

    def _compile_with_kernels(self, compile_module: Callable[[], None]) -> None:
        with compiler_lock:  # a simulation needs none of the solver's kernels
            register_inline_functions()
            compile_module()

    def _compile_module(self, arguments: tuple) -> None:
        argument_type = numba.typeof(arguments)
        entry_points = vars(self.module).setdefault("entry_points", {})
        if argument_type not in entry_points:
            reader = intrinsics.make_value_reader(argument_type)
            scope = vars(self.module) | {"_read_arguments": reader}
            function = types.FunctionType(self.module.evaluate_query.__code__, scope)
            function.__qualname__ += hashlib.sha256(str(argument_type).encode()).hexdigest()[:16]
            signature = numba.float64(*[numba.int64] * 5)
            entry_points[argument_type] = compile_cached_cfunc(function, signature)
        self._entry_point = entry_points[argument_type].ctypes
        self.module.pin_arguments(arguments)

    def pin_arguments(self, arguments: tuple) -> tuple[Any, int, Any]:
        """Return a C function of (address, query, offset, argument, k), `address` and its owner.

        The function's type is the same for every model, so kernels that call it are compiled only
        once. It returns NaN on failure. The caller must keep the owner and `arguments` alive.
        """
        memory, _ = owner = self.module.pin_arguments(arguments)
        return self._entry_point, memory.ctypes.data, owner


_NUMBA_ERROR_PATTERN = (
    r"(?:Cannot unify|Can't unify|Unknown attribute|Untyped global|Use of unsupported|The use of"
    r"|Invalid use of|Cannot infer|Unsupported|Use of unknown)[^\n]*"
)


def _format_code_tuple(width: int, first: int = 0) -> str:
    return f"({''.join(f'codes[offset + {first + column}], ' for column in range(width))})"


@functools.cache
def get_cache_directory(requested_directory: str | None) -> Path:
    """Return `requested_directory` or the user's cache, or a temporary one if unwritable."""
    directory = Path(requested_directory or platformdirs.user_cache_dir("costtogo"))
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        _temporary_directories.append(tempfile.TemporaryDirectory(prefix="costtogo-"))
        return Path(_temporary_directories[-1].name)
    return directory


_temporary_directories: list[tempfile.TemporaryDirectory] = []
