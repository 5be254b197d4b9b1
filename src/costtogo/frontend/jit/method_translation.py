"""Translate the methods of a problem, with the types that each passes on to the others."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Hashable
from typing import Any

from costtogo.frontend.interpreter import Interpreter
from costtogo.frontend.jit import UncompilableError
from costtogo.frontend.jit.captures import PROBLEM, CapturedValues, Reference
from costtogo.frontend.jit.label_inference import LabelEncodings
from costtogo.frontend.jit.state_encoding import StateEncoding
from costtogo.frontend.jit.translator import roles
from costtogo.frontend.jit.translator.builder import Builder
from costtogo.frontend.jit.translator.functions import Translator
from costtogo.frontend.jit.translator.labels import ActionLabel, Label, StateLabel, infer_components
from costtogo.frontend.jit.translator.outputs import Output
from costtogo.frontend.jit.translator.types import (
    HEAP_LISTS,
    INT,
    NEVER,
    NONE,
    Restart,
    Type,
    contains_type,
    join_types,
)
from costtogo.frontend.jit.translator.values import Value, make_value
from costtogo.frontend.signature import ProblemSignature, UserMethod
from costtogo.model.distributions import DEFAULT_TAIL_MASS

_MAX_RESTARTS = 100


class MethodTranslator:
    """Translates a problem's methods. `actions` or `noise` is tabulated unless state-dependent."""

    def __init__(
        self,
        translator: Translator,
        signature: ProblemSignature,
        encodings: LabelEncodings,
        is_state_dependent: Callable[[UserMethod], bool],
    ) -> None:
        self.translator, self._signature = translator, signature
        state, post = encodings.state.parts if signature.noise_parts else (encodings.state,) * 2
        width = max(state.width, post.width)
        known_types = self._infer_tabulated_types(state, _list_states)
        self.state = StateLabel(state, known_types, translator.hints, width)
        self.post = self.state if post == state else StateLabel(post, None, translator.hints, width)
        self._calls: dict[str, str] = {}
        self.action = Label(encodings.action)
        if signature.actions and is_state_dependent(signature.actions):
            action = ActionLabel(encodings.action)
            self._translate_method(signature.actions, roles.make_action_output(action.encode_label))
            self.action = action.freeze_types()
        elif signature.actions:
            self.action = Label(
                encodings.action, self._infer_tabulated_types(encodings.action, _list_actions)
            )
        self.noise, self._noise_type = Label(encodings.noise), Label(encodings.noise).type
        if signature.noise and is_state_dependent(signature.noise):
            self._translate_method(
                signature.noise, output := roles.NoiseOutput(signature.is_continuous)
            )
            self._noise_type = NONE if output.outcome_type == NEVER else output.outcome_type
        elif signature.noise:
            self.noise = Label(
                encodings.noise, self._infer_tabulated_types(encodings.noise, _list_noise)
            )
            self._noise_type = self.noise.type

    def _infer_tabulated_types(
        self, encoding: StateEncoding, list_labels: Callable[[Interpreter], Any]
    ) -> Any:
        """Return the exact types of labels that Python lists, if the translation needs them."""
        captured_values, objective = self.translator.captured_values, self._signature.objective
        if not captured_values.is_exact:
            return None

        def infer_types(problem: Any) -> Any:
            interpreter = Interpreter(ProblemSignature(problem, objective), DEFAULT_TAIL_MASS)
            return infer_components(encoding, list_labels(interpreter))

        return captured_values.add_guard(PROBLEM.derive_reference(list_labels, infer_types))

    def format_call(self, method: UserMethod) -> str:
        """Return the expression by which a template calls the method, from x, u, w and k."""
        if method.name not in self._calls:
            self._translate_method(method, self._make_output(method.name))
        return self._calls[method.name]

    def _make_output(self, name: str) -> Output:
        if name in ("dynamics", "post_decision"):
            label = self.state if name == "dynamics" else self.post
            return roles.make_label_output(label.encode_label, label.width)
        if name == "transitions":
            return roles.make_transition_output(self.state.encode_label)
        return roles.make_truth_output() if name == "terminal" else roles.make_payoff_output()

    def _translate_method(self, method: UserMethod, output: Output) -> None:
        takes_post_state = self._signature.noise_parts and method.name.startswith(
            ("noise", "dynamics")
        )
        arguments, keywords = [], dict[str, Value]()
        for role in method.argument_roles:
            if role in "kp":
                keywords |= {"k": Value(INT, "k")} if role == "k" else {"part": Value(INT, "u")}
            elif role == "x":
                arguments.append(
                    make_value((self.post if takes_post_state else self.state).type, "x")
                )
            else:
                arguments.append(
                    make_value(self.action.type if role == "u" else self._noise_type, role)
                )
        reference = PROBLEM.derive_reference(
            method.name, lambda problem: getattr(problem, method.name)
        )
        self._calls[method.name] = roles.call_method(
            self.translator, reference, arguments, keywords, output
        )

    def format_policy(self, policy: Any, is_staged: bool) -> str:
        """Return the expression for the code of the action that `policy` takes."""
        arguments = [Value(self.state.type, "x"), *[Value(INT, "k")] * is_staged]
        encoding = self.action.encoding
        output = roles.make_label_output(ActionLabel(encoding).encode_label, encoding.width)
        return roles.call_method(
            self.translator, Reference(("policy",), lambda _: policy), arguments, {}, output
        )

    def format_state_code(self) -> str:
        """Return the expression for the code of the state x."""
        output = roles.make_label_output(self.state.encode_label, self.state.width)

        def generate_body(builder: Builder) -> None:
            output.return_value(builder, builder.variables["x"])

        arguments = {"x": Value(self.state.type, "x")}
        function = self.translator.define_function("encode", arguments, output, generate_body)
        return f"{function.name}(_env, x)"


def _list_states(interpreter: Interpreter) -> list[Any]:
    return [*(interpreter.start or ()), *interpreter.declared_states]


def _list_actions(interpreter: Interpreter) -> list[Any]:
    return [u for k in interpreter.signature.stages for u in interpreter.list_actions(None, k)]


def _list_noise(interpreter: Interpreter) -> list[Any]:
    draws = itertools.product(
        range(interpreter.signature.noise_parts or 1), interpreter.signature.stages
    )
    return [outcome for part, k in draws for outcome in interpreter.get_noise(None, part, k)]


def translate_until_stable[T](
    captured_values: CapturedValues, generate: Callable[[Translator], T]
) -> T:
    """Return `generate(translator)`, restarted until the containers' types reach a fixed point.

    Scalar replacement of lists is an optimisation, so code that it rejects is tried without it.
    """
    with contextlib.suppress(UncompilableError):
        return _translate_with_restarts(captured_values, generate, {})
    return _translate_with_restarts(captured_values, generate, {HEAP_LISTS: NEVER})


def _translate_with_restarts[T](
    captured_values: CapturedValues,
    generate: Callable[[Translator], T],
    hints: dict[Hashable, Type],
) -> T:
    pending: list[Restart] = []
    for _ in range(_MAX_RESTARTS):
        try:
            while pending:
                _apply_restart(hints, pending[-1])
                pending.pop()
            return generate(Translator(captured_values, hints))
        except Restart as restart:
            pending.append(restart)
        except RecursionError:
            raise UncompilableError(
                "its functions or its data are nested too deeply for the recursion limit of "
                f"{sys.getrecursionlimit():,}."
            ) from None
    raise UncompilableError("the type of a list's items keeps changing.")


def _apply_restart(hints: dict[Hashable, Type], restart: Restart) -> None:
    def is_outdated(type_: Type) -> bool:
        return not restart.keys.isdisjoint(getattr(type_, "sites", ()))

    # A hint that holds one of these containers has its former type, and will be inferred again.
    for key in [key for key, type_ in hints.items() if contains_type(type_, is_outdated)]:
        del hints[key]
    for key in restart.keys:
        hints[key] = join_types(hints.get(key, NEVER), restart.widened)
