"""The groups of ops, by their names in StableHLO. A word means the same set in every file."""

DOTS = {"convolution", "dot_general"}  # Regions grow from these. "Dot" stands for both.
REDUCTIONS = {"reduce", "reduce_window"}

# The ops that move elements, and compute none.
VIEWS = {"broadcast_in_dim", "reshape", "transpose"}  # These show their input in another shape...
RECASTS = VIEWS | {"convert"}  # ...these also in another type...
SLICES = {"dynamic_slice", "slice"}
EXCERPTS = RECASTS | SLICES  # ...and these also in part.
RUNS = SLICES | {"reshape"}  # These show some or all of their input, in its order, as `stack[layer]` does.
PICKS = SLICES | {"gather"}
WRITES = {"dynamic_update_slice", "scatter"}
SPLICES = SLICES | {"concatenate", "dynamic_update_slice", "pad", "reverse"}  # These cut and join.
LAYOUTS = VIEWS | SPLICES
MOVES = LAYOUTS | {"convert", "gather", "scatter"}

# Arithmetic.
SUMS = {"add", "subtract"}
SCALINGS = {"divide", "multiply"}
CLIPS = {"clamp", "maximum", "minimum"}
ROOTS = {"power", "rsqrt", "sqrt"}
LOGIC = {"and", "not", "or"}
TO_NEAREST = {"round_nearest_afz", "round_nearest_even"}
JUMPS = TO_NEAREST | {"ceil", "floor", "sign"}  # The step functions.
SENSITIVE = JUMPS | {"cosine", "sine"}  # Rounding the input of these may change their result entirely.
EXACT = MOVES - {"scatter"} | CLIPS | LOGIC | {"abs", "compare", "negate", "select", "sign"}  # These never round.
EXPONENTIALS = {"exponential", "exponential_minus_one", "log", "log_plus_one", "logistic", "tanh"}
# The ops that activations, softmaxes and norms apply to each element.
POINTWISE = SUMS | SCALINGS | ROOTS | EXPONENTIALS | {"abs", "compare", "convert", "is_finite"}
POINTWISE |= {"maximum", "minimum", "negate", "select", "square"}
