"""The `str.format` templates of the matrix-free kernels, with the variables of `jit.templates`.

`part` is -1 in decision states. In post-decision states it is the noise part that comes next. The
functions are few, since Numba optimizes inlined code again at each level of calls.
"""

from costtogo.frontend.jit.preamble import PREAMBLE

# A sink defines `is_outcome_needed`, `forbid_action`, `add_reward`, `add_outcome` and `end_pair`.
# Each lane visits its bits of its words. If it fails, its cursor holds the state.
KERNEL = """
import costtogo.frontend.jit.matrix_free.cpu_primitives as _primitives
import costtogo.frontend.jit.matrix_free.key_maps as _keys
import costtogo.frontend.jit.matrix_free.reductions as _reductions

_ZERO, _ONE = _np.uint64(0), _np.uint64(1)

@_inline
def _add_transition(_context, p, code, payoff):
    output = _context.output
    if _sink.is_outcome_needed(output, p):
        if {may_forbid} and {sign} * payoff == -_math.inf:
            _sink.forbid_action(output, p)
        else:
            _sink.add_outcome(output, p, code, {sign} * payoff)

@_inline
def _evaluate_outcome(_env, _context, w, p):
    output, x, k, u = _context.output, _context.x, _context.k, _context.u
    if _sink.is_outcome_needed(output, p):
        payoff = {outcome_payoff}
        if {may_forbid} and {sign} * payoff == -_math.inf:
            _sink.forbid_action(output, p)
        else:
            _sink.add_outcome(output, p, {dynamics}, {sign} * payoff)

@_inline
def _visit_action(_env, state_context, codes):
    output, tables = state_context.output, state_context.tables
    x, k = state_context.x, state_context.k
    action, offset = codes, 0
    u, w = {action}, None
    _context = _Context(output, tables, x, k, u)
    {early_return}
    while True:
        {pair_body}
        if not {needs_another_pass}:
            break
    _sink.end_pair(output, action)

{post_decision_function}
@_jit_cached(nogil=True)
def run_kernel(arguments):
    _env, tables, all_data, part, k, is_last, all_lanes = _borrowed(arguments)
    data, lanes = _primitives.make_compact(all_data), _primitives.make_compact(all_lanes)
    floats = _primitives.allocate_zeros(_np.float64(0))
    integers = _primitives.allocate_zeros(_np.int64(0))
    maxima = _primitives.allocate_zeros(_np.float64(0))
    _reductions.reset_maxima(maxima)
    output = {cursor}
    lane, word, lane_bits = _primitives.start_lane(lanes)
    unvisited_bits = lane_bits
    while word < lanes.end:
        bits = {pending_bits} & unvisited_bits
        if bits == _ZERO:
            word, unvisited_bits = _primitives.get_next_word(lanes, word), lane_bits
            continue
        key = _keys.get_lowest_key(word, bits)
        unvisited_bits ^= _keys.get_key_bit(key)
        lanes.cursors[lane] = key + _ONE
        source_codes = {source_code}
        {begin_state}
        if {has_parts} and part >= 0:
            is_terminal = False
            {visit_post_decision}
        else:
            codes, offset = source_codes, 0
            x, u, w = {state}, None, None
            is_terminal = is_last or bool({terminal})
            if is_terminal:
                {visit_terminal}
            else:
                _context = _Context(output, tables, x, k, None)
                {visit_decision}
        {end_state}
    lanes.cursors[lane] = _ZERO
    _reductions.merge_maxima(maxima, lanes)
    {end_lane}
"""
KERNEL = PREAMBLE + KERNEL

# A fragment's lines after the first are indented as its placeholder is.
PAIR_BODY = """payoff = {pair_payoff}
if {may_forbid} and {sign} * payoff == -_math.inf:
    _sink.forbid_action(output, 1.0)
else:
    _sink.add_reward(output, {sign} * payoff)
    {pair_outcomes}"""
NO_PAYOFF = "{sign} * -0.0"  # the compiler removes an addition of -0.0, but not of 0.0
DECISION_OUTCOME = "_add_transition(_context, 1.0, {post_decision}, {no_payoff})"
POST_DECISION_FUNCTION = """@_inline
def _visit_post_decision(_env, output, tables, codes, u, k):
    offset = 0
    x, w = {post_state}, None
    _context = _Context(output, tables, x, k, u)
    while True:
        {outcomes}
        if not {needs_another_pass}:
            break
    _sink.end_pair(output, {no_action})
"""
VISIT_POST_DECISION = "_visit_post_decision(_env, output, tables, source_codes, part, k)"
STORED_ACTION_CODE = (
    "data.action_codes[(data.policy[index] - _ONE) * _np.uint64({width}) + _np.uint64({column})], "
)

DISCOVERY_FRAGMENTS = {
    "cursor": "_sink.Cursor(data, floats, integers, maxima, {is_continuous}, part < 0)",
    "pending_bits": "data.source.masks[word] & ~data.expanded[word]",
    "begin_state": "",
    "needs_another_pass": "_sink.end_pass(output)",
    "visit_terminal": "_sink.add_terminal_state(output, 0.0 + {terminal_reward})",
    "visit_decision": "{actions}",
    "end_state": "if not _sink.end_state(output, key, is_terminal):\n    break",
    "end_lane": "_sink.add_sums(output, lanes)",
}
BACKUP_FRAGMENTS = {
    "cursor": "_sink.Cursor(data, floats, integers, maxima, "
    "{is_continuous}, {may_forbid}, {may_hash}, {is_greedy})",
    "begin_state": "index = _keys.get_index(data.source, key)\n_sink.begin_state(output, index)",
    "visit_terminal": "_sink.end_terminal_state(output, index, 0.0 + {terminal_reward})",
    "visit_decision": "{actions}",
    "end_state": "if not is_terminal:\n    _sink.end_state(output, index)",
}
POLICY_SWEEP_FRAGMENTS = BACKUP_FRAGMENTS | {
    "visit_decision": "_visit_action(_env, _context, {stored_action})"
}
SELECTION_FRAGMENTS = {
    "cursor": "_sink.Cursor(data, integers)",
    "begin_state": "index = _keys.get_index(data.source, key)",
    "early_return": "if not _sink.is_selected(output, action):\n    return",
    "visit_terminal": "data.policy[index] = 0",
    "visit_decision": """_checked.require({has_action})
_sink.select_action(output, {selected_action})
{actions}
_sink.end_state(output, index)""",
    "end_state": "",
}
