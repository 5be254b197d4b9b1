"""Replay a state in the interpreter, to explain why compiled code failed there."""

from typing import Any

from costtogo.builder.interpreted_explorer import InterpretedExplorer
from costtogo.errors import ModelError
from costtogo.frontend.interpreter import Interpreter
from costtogo.frontend.jit import FALLBACK_CAUSES
from costtogo.frontend.jit.label_inference import LabelSample
from costtogo.frontend.jit.pipeline import CompiledMismatchError
from costtogo.model.labels import strip_stage
from costtogo.model.validation import to_sentence


def list_labels(probe: InterpretedExplorer) -> LabelSample:
    """Return the states, without their stages, and the actions that `probe` has discovered."""
    return LabelSample(list(map(strip_stage, probe.get_states())), probe.get_actions())


def raise_located_error(interpreter: Interpreter, node: Any, k: int, is_last: bool) -> LabelSample:
    """Expand `node` in the interpreter, and raise its error. Return its labels if it has none."""
    probe = InterpretedExplorer(interpreter)
    probe.add_states([node], k)
    (block,) = probe.expand_batch(1, k, is_last)
    if (pair := block.merged.invalid_pair) is not None:
        action = block.get_action_label(pair, probe.get_actions())
        location = interpreter.describe_location(node, k, action)
        raise ModelError(to_sentence(f"At {location}: {block.error_message}"))
    return list_labels(probe)


def explain_failure(interpreter: Interpreter, node: Any, k: int, is_last: bool) -> Exception:
    """Raise the error of `node`, in which compiled code failed, or return the mismatch."""
    sample = raise_located_error(interpreter, node, k, is_last)
    location = interpreter.describe_location(node, k)
    message = f"at {location}, compiled code cannot follow Python. {FALLBACK_CAUSES}"
    return CompiledMismatchError(message, sample)
