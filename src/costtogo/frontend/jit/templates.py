"""The `str.format` templates of generated modules, which `Program` fills in.

`_sink` is the sink module, `_env` holds the captured data, and `_context` is a `Context`. The
translated methods read the variables x, u, w and k, and a label is decoded from `codes[offset:]`.
"""

from costtogo.frontend.jit.preamble import PREAMBLE

# Expands a range of states, and passes each outcome to the sink module.
EXPLORER = """
{setup}

@_inline
def _add_transition(_context, p, code, payoff):
    if _sink.is_outcome_needed(_context.output, p):
        if {sign} * payoff == -_math.inf:
            _sink.forbid_action(_context.output)
        else:
            _sink.add_outcome(_context.output, p, {next_code}, {sign} * payoff)

@_inline
def _evaluate_outcome(_env, _context, w, p):
    output, x, k, u = _context.output, _context.x, _context.k, _context.u
    if _sink.is_outcome_needed(output, p):
        payoff = {payoff}
        if {sign} * payoff == -_math.inf:
            _sink.forbid_action(output)
        else:
            _add_transition(_context, p, {dynamics}, payoff)

{post_decision_function}
@_inline
def _visit_action(_env, state_context, codes):
    output, tables = state_context.output, state_context.tables
    x, k = state_context.x, state_context.k
    action, offset = codes, 0
    u, w = {action}, None
    _context = _Context(output, tables, x, k, u)
    {early_return}
    {outcomes}
    _sink.end_pair(output, action)

@_inline
def _add_self_loop(output, code):
    _sink.add_outcome(output, 1.0, code, 0.0)
    _sink.end_pair(output, {no_action})

@_jit_cached(nogil=True)
def expand_states(arguments):
    _env, output, tables, lookup, begin, end, k, is_last = _borrowed(arguments)
    {open_output}
    for state in range(begin, end):
        if state == lookup.known.size[0]:
            break
        codes, offset = lookup.known.codes, state * {width}
        {post_decision_branch}
        x, u, w = {state}, None, None
        is_terminal = is_last or bool({terminal})
        needs_reward = is_terminal or {may_end_anywhere}
        terminal_reward = {terminal_reward} if needs_reward else _math.nan
        if terminal_reward == _math.inf or (terminal_reward != terminal_reward and needs_reward):
            raise _InterpreterFallback
        if is_terminal:
            _add_self_loop(output, {current_code})
        else:
            _context = _Context(output, tables, x, k, None)
            {nested_actions}
        {end_state}
"""
EXPLORER = PREAMBLE + EXPLORER
TRANSITION_SINK_FRAGMENTS = {
    "setup": "_end_state = _sink.compile_end_state({width})",
    "open_output": """counters = _pointers.allocate_zeros(_np.uint64(0))
    address = _pointers.get_stack_address((output, lookup))
    output = _sink.open_cursor(output, lookup, counters)""",
    "end_state": "_end_state((address, counters[_sink.PAIR_COUNT], counters[_sink.OUTCOME_COUNT], "
    "counters[_sink.PENDING_COUNT], is_terminal, 0.0 + terminal_reward)); "
    "counters[_sink.PENDING_COUNT] = 0",
}
REWARD_SINK_FRAGMENTS = {
    "setup": "",
    "open_output": "output = _sink.RewardBuffer(_pointers.allocate_zeros(_np.uint64(0)), "
    "_pointers.allocate_zeros(_np.float64(0)), *output)",
    "end_state": "_sink.end_state(output, is_terminal, terminal_reward)",
}
TABULATED_NOISE = """codes = tables.noise_codes
    for offset in range(tables.part_offsets[{part}], tables.part_offsets[{part} + 1]):
        p, offset = tables.noise_probabilities[offset], offset * {width}
        _evaluate_outcome(_env, _context, {noise}, p)"""
TABULATED_ACTIONS = """codes = tables.action_codes
        for offset in range(0, codes.size, {width}):
            _visit_action(_env, _context, {code})"""

# For post-decision states. In this function x is such a state, and u is the noise part.
POST_DECISION_FUNCTION = """
@_inline
def _expand_post_decision(_env, output, tables, codes, offset, k):
    x, u, w, offset = {post_state}, codes[offset - 1] - 1, None, 0
    _context = _Context(output, tables, x, k, u)
    {outcomes}
    _sink.end_pair(output, {no_action})
"""
POST_DECISION_BRANCH = """offset += 1
        if codes[offset - 1]:
            _expand_post_decision(_env, output, tables, codes, offset, k)
            is_terminal, terminal_reward = True, _math.nan
            {end_state}
            continue"""
DECISION = """payoff = {deterministic_payoff}
    if {sign} * payoff == -_math.inf:
        _sink.forbid_action(output)
    else:
        _sink.add_outcome(output, 1.0, (1,) + {post_decision}{stage}, {sign} * payoff)"""
# The phase code of the next state, and its stage, after a noise part.
CODE_AFTER_NOISE = "((_context.u + 2) % _context.tables.part_offsets.size,) + code"
STAGE_AFTER_NOISE = " + (_context.k + (_context.u + 2 == _context.tables.part_offsets.size),)"

# In continuous time, the first outcome is a self-loop of rate 1 that carries the reward rate.
CONTINUOUS_OUTCOMES = """_add_transition(_context, 1.0, {state_code}, {deterministic_payoff})
    {outcomes}"""

# Evaluates one query at a time, for simulation and planning. `_context.output` is the registers.
STEPPER = """
@_inline
def _visit_action(_env, _context, code):
    _sink.add_action(_context.output, code)

@_inline
def _add_transition(_context, p, code, payoff):
    registers = _context.output
    if _sink.is_outcome_needed(registers, p) and _sink.check_reward(registers, {sign} * payoff):
        _sink.add_outcome(registers, p, code, {sign} * payoff)

@_inline
def _evaluate_outcome(_env, _context, w, p):
    registers, x, k, u = _context.output, _context.x, _context.k, _context.u
    if _sink.is_outcome_needed(registers, p):
        payoff = {payoff}
        if _sink.check_reward(registers, {sign} * payoff):
            _sink.add_outcome(registers, p, {dynamics}, {sign} * payoff)

@_inline
def _visit_outcomes(_env, _context, tables, x, u, w, k):
    {outcomes}

@_inline
def _dispatch_query(_env, tables, registers, codes, query, offset, argument, k):
    if query == _sink.NOISE_OUTCOMES:
        _evaluate_noise(_env, tables, registers, registers.outcome_codes, offset, argument, k)
    elif query == _sink.PAIR_OUTCOMES:
        _evaluate_pair(_env, tables, registers, {state}, registers.action_codes, argument, k)
    else:
        return _evaluate_state(_env, tables, registers, {state}, query, k)
    return 0.0

@_inline
def _evaluate_state(_env, tables, registers, x, query, k):
    u, w = None, None
    _context = _Context(registers, tables, x, k, None)
    if query == _sink.IS_TERMINAL:
        return 1.0 * bool({terminal})
    if query == _sink.TERMINAL_REWARD:
        return 0.0 + {terminal_reward}
    if query == _sink.POLICY:
        {policy}
    if query == _sink.ACTIONS:
        {actions}
    return 0.0

@_inline
def _evaluate_pair(_env, tables, registers, x, codes, offset, k):
    u, w = {action}, None
    _context = _Context(registers, tables, x, k, u)
    {pair_body}

@_inline
def _evaluate_noise(_env, tables, registers, codes, offset, u, k):
    x, w = {post_state}, None
    _context = _Context(registers, tables, x, k, u)
    {noise_body}

@_jit_cached()
def pin_arguments(arguments):
    return _pin_value(_borrowed(arguments))

def evaluate_query(address, query, offset, argument, k):
    _env, tables, registers, codes = _read_arguments(address)
    try:
        return _dispatch_query(_env, tables, registers, codes, query, offset, argument, k)
    except Exception:
        return _math.nan
"""
STEPPER = PREAMBLE + STEPPER
VISIT_OUTCOMES = "_visit_outcomes(_env, _context, tables, x, u, w, k)"
STEP_DECISION = """payoff = {deterministic_payoff}
    if _sink.is_outcome_needed(registers, 1.0) and _sink.check_reward(registers, {sign} * payoff):
        _sink.add_outcome(registers, 1.0, {post_decision}, {sign} * payoff)"""
