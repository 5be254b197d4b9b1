"""The generated modules of the matrix-free kernels."""

import copy
import re
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from costtogo.frontend.jit import program_cache
from costtogo.frontend.jit.codegen import Program
from costtogo.frontend.jit.label_inference import LabelEncodings
from costtogo.frontend.jit.matrix_free import (
    backup_sink,
    discovery_sink,
    selection_sink,
    templates,
)
from costtogo.frontend.jit.matrix_free.device import Device
from costtogo.frontend.signature import ProblemSignature
from costtogo.runtime.kernels import compiler_lock, register_inline_functions


def _expand_statements(template: str, fragments: dict[str, Any]) -> str:
    """Fill each placeholder that is alone on its line, and indent the fragment to match."""

    def indent_fragment(match: re.Match[str]) -> str:
        if match[2] not in fragments:
            return match[0]
        text = fragments[match[2]].replace("{", "{{").replace("}", "}}")
        return match[1] + text.replace("\n", f"\n{match[1]}")

    return re.sub(r"(?m)^( *)\{(\w+)\}$", indent_fragment, template)


def _fill_fragment(template: str, fragments: dict[str, Any]) -> str:
    return _expand_statements(template, fragments).format(**fragments)


class KernelProgram(Program):
    """A module whose `run_kernel` visits a set of states. A `Device` compiles and launches it."""

    is_checked = True  # if False, the translated methods skip their run-time checks
    is_reusable = False
    visits_post_decisions = True
    _settings: tuple  # what `get_program` was called with, besides the device and the signature

    def __init__(
        self, device: Device, signature: ProblemSignature, encodings: LabelEncodings, is_exact: bool
    ) -> None:
        self._device = device
        super().__init__(signature, encodings, is_exact, device.target)

    @classmethod
    def get_program(
        cls,
        device: Device,
        signature: ProblemSignature,
        encodings: LabelEncodings,
        is_exact: bool,
        *variant: Any,
    ) -> Self:
        """Return a new program, or a copy of an earlier one whose guards hold.

        Translation can take longer than a whole solve on a GPU.
        """
        settings = encodings, is_exact, variant
        programs: Any = program_cache.find_programs(signature, cls, device.target)
        if (cached := next((p for p in programs if p._settings == settings), None)) is None:
            arguments: Any = *variant, device, signature, encodings, is_exact
            cached = cls(*arguments)
            cached._settings = settings
            del cached._device  # which may hold memory
            program_cache.add_program(signature, cached)
        program = copy.copy(cached)
        program._device, cached._is_new = device, False
        return program

    def _make_fragments(self, signature: ProblemSignature) -> dict[str, Any]:
        fragments = super()._make_fragments(signature)
        width = self.encodings.action.width
        codes = (templates.STORED_ACTION_CODE.format(width=width, column=c) for c in range(width))
        return fragments | {
            "actions": fragments["actions"].replace("\n" + 8 * " ", "\n"),
            "outcomes": fragments["outcomes"].replace("\n" + 4 * " ", "\n"),
            "has_parts": bool(signature.noise_parts and self.visits_post_decisions),
            "is_continuous": signature.is_continuous,
            "stored_action": f"({''.join(codes)})",
            "pending_bits": "data.source.masks[word]",
            "needs_another_pass": False,
            "may_forbid": True,
            "may_hash": True,
            "visit_post_decision": "pass",
            "end_lane": "",
        }

    def _generate_source(self, signature: ProblemSignature) -> str:
        fragments = self._make_fragments(signature)
        fragments |= {name: _fill_fragment(t, fragments) for name, t in self.sink_fragments.items()}
        fragments["no_payoff"] = no_payoff = templates.NO_PAYOFF.format(**fragments)
        payoffs = no_payoff, fragments["payoff"]
        if signature.noise_parts or signature.is_continuous:
            payoffs = fragments["deterministic_payoff"], fragments["payoff"]
        elif signature.payoff and "w" not in signature.payoff.argument_roles:
            payoffs = fragments["payoff"], no_payoff  # it is computed once for each pair
        fragments["pair_payoff"], fragments["outcome_payoff"] = payoffs
        fragments["pair_outcomes"] = fragments["outcomes"]
        if signature.noise_parts:
            fragments["pair_outcomes"] = templates.DECISION_OUTCOME.format(**fragments)
        fragments["pair_body"] = _fill_fragment(templates.PAIR_BODY, fragments)
        if fragments["has_parts"]:
            fragments |= {
                "post_decision_function": _fill_fragment(
                    templates.POST_DECISION_FUNCTION, fragments
                ),
                "visit_post_decision": templates.VISIT_POST_DECISION,
            }
        codes = (
            f"_keys.decode_column(data.source.keys, key, {column}, {fragments['may_hash']}), "
            for column in range(self._methods.state.width)
        )
        fragments["source_code"] = f"({''.join(codes)})"
        template = _expand_statements(templates.KERNEL, fragments)
        return self._fill_template(template, fragments, signature)

    def _get_decorators(self) -> str:
        return self.target.decorators + ("" if self.is_checked else self.target.check_removal)

    def _compile_with_kernels(self, compile_module: Callable[[], None]) -> None:
        with compiler_lock:  # none of the stored solver's kernels is needed
            register_inline_functions()
            compile_module()

    def _compile_module(self, arguments: tuple) -> None:
        self._device.compile_kernel(self, arguments)


class DiscoveryProgram(KernelProgram):
    """Expands states, validates their outcomes, and collects their successors and actions."""

    sink_module, sink_fragments = discovery_sink, templates.DISCOVERY_FRAGMENTS


class BackupVariant(NamedTuple):
    """The facts about a model and a sweep that a backup kernel has as constants."""

    is_greedy: bool  # if False, each state takes its action from the policy
    may_forbid: bool
    may_hash: bool


class BackupProgram(KernelProgram):
    """Computes a backup of states that a `DiscoveryProgram` has expanded without a failure."""

    sink_module = backup_sink
    is_checked = False

    def __init__(self, variant: BackupVariant, *arguments: Any) -> None:
        """`arguments` are those of `KernelProgram`."""
        self._variant, self.visits_post_decisions = variant, not variant.is_greedy
        self.sink_fragments = (
            templates.BACKUP_FRAGMENTS if variant.is_greedy else templates.POLICY_SWEEP_FRAGMENTS
        )
        super().__init__(*arguments)

    def _make_fragments(self, signature: ProblemSignature) -> dict[str, Any]:
        return super()._make_fragments(signature) | self._variant._asdict()


class SelectionProgram(KernelProgram):
    """Tabulates a policy function or, if that is None, checks a policy that Python tabulated."""

    sink_module, sink_fragments = selection_sink, templates.SELECTION_FRAGMENTS
    visits_post_decisions = False

    def __init__(self, policy: Any, is_staged: bool, *arguments: Any) -> None:
        """`is_staged` says whether `policy` takes the stage."""
        self._policy, self._is_policy_staged = policy, is_staged
        super().__init__(*arguments)

    def _make_fragments(self, signature: ProblemSignature) -> dict[str, Any]:
        fragments = super()._make_fragments(signature)
        action, has_action = fragments["stored_action"], "data.policy[index] != 0"
        if self._policy is not None:
            action = self._methods.format_policy(self._policy, self._is_policy_staged)
            has_action = "True"
        return fragments | {"selected_action": action, "has_action": has_action}
