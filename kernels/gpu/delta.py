"""The gated delta rule, fused with its convolution.

Decode spans go through `step`, a token at a time. Prefill ones go a chunk at a time: `prepare` works out, for all
chunks at once, what does not depend on the state, and `scan` then carries the state through them.

A state's columns never meet, so a program takes COLUMNS of them. SHAPE is a `DeltaShape`.

A batch for a graph is padded with runs and chunks that are all zeros. Their programs do nothing.
"""

import triton
import triton.language as tl

from hotzone.kernels import batch
from hotzone.kernels.gpu.card import await_inputs

CHUNK_FIELDS, RUN_FIELDS = tl.constexpr(batch.CHUNK_FIELDS), tl.constexpr(batch.RUN_FIELDS)


@triton.jit
def _inputs(span: tl.tuple, rows: tl.tensor, channels: tl.tensor, real: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """The convolution's inputs, by row of the span. Those before it are in the state that it starts from."""
    x, history, earliest = span
    CHANNELS: tl.constexpr = 2 * SHAPE[0] * SHAPE[2] + SHAPE[1] * SHAPE[3]
    rows += tl.zeros(real.shape, tl.int32)
    own = tl.load(x + rows * (CHANNELS + SHAPE[1] * (SHAPE[3] + 2)) + channels, real & (rows >= 0), other=0.0)
    old = tl.load(
        history + (rows + SHAPE[4] - 1) * CHANNELS + channels, real & (rows < 0) & (rows >= earliest), other=0.0
    )
    return own.to(tl.float32) + old


@triton.jit
def _mixed(
    span: tl.tuple, convolution: tl.tensor, rows: tl.tensor, channels: tl.tensor, real: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    CHANNELS: tl.constexpr = 2 * SHAPE[0] * SHAPE[2] + SHAPE[1] * SHAPE[3]
    total = tl.zeros(real.shape, tl.float32)
    # One row does best with all its loads in flight at once. A chunk of rows has no registers for that.
    for tap in tl.range(SHAPE[4], num_stages=1, loop_unroll_factor=SHAPE[4] if len(real.shape) == 1 else 1):
        weights = tl.load(convolution + tap * CHANNELS + channels, channels < CHANNELS, other=0.0)
        total += weights * _inputs(span, rows + (tap + 1 - SHAPE[4]), channels, real, SHAPE)
    return total * tl.sigmoid(total)


@triton.jit
def _token_parts(
    span: tl.tuple,
    rule: tl.tuple,
    rows: tl.tensor,
    used: tl.tensor,
    dimensions: tl.tensor,
    columns: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tuple:
    """The head's queries, keys, values, write strengths and log decays. Unused rows change no state."""
    convolution, rates, step_biases = rule
    head, KEYS = tl.program_id(1), SHAPE[0] * SHAPE[2]
    channels, real = head * SHAPE[0] // SHAPE[1] * SHAPE[2] + dimensions, dimensions < tl.where(used, SHAPE[2], 0)
    query = _mixed(span, convolution, rows, channels, real, SHAPE)
    key = _mixed(span, convolution, rows, KEYS + channels, real, SHAPE)
    value = _mixed(
        span, convolution, rows, 2 * KEYS + head * SHAPE[3] + columns, columns < tl.where(used, SHAPE[3], 0), SHAPE
    )
    query *= tl.rsqrt((tl.sum(query * query, -1, keep_dims=True) + 1e-6) * SHAPE[2])
    key *= tl.rsqrt(tl.sum(key * key, -1, keep_dims=True) + 1e-6)

    gates = span[0] + (rows + 1) * 2 * (KEYS + SHAPE[1] * (SHAPE[3] + 1)) - 2 * SHAPE[1] + head
    strength = tl.sigmoid(tl.load(gates, used, other=0.0).to(tl.float32))
    step = tl.load(gates + SHAPE[1], used, other=0.0).to(tl.float32) + tl.load(step_biases + head)
    softplus = tl.maximum(step, 0) + tl.log(1 + tl.exp(-tl.abs(step)))
    return query, key, value, strength, tl.where(used, -tl.load(rates + head) * softplus, 0.0)


@triton.jit
def _slot(states: tl.tensor, number: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Where this head's matrix is, and the convolution's history."""
    MATRICES: tl.constexpr = SHAPE[1] * SHAPE[2] * SHAPE[3]
    start = states + number.to(tl.int64) * (MATRICES + (SHAPE[4] - 1) * (2 * SHAPE[0] * SHAPE[2] + SHAPE[1] * SHAPE[3]))
    return start + tl.program_id(1) * SHAPE[2] * SHAPE[3], start + MATRICES


@triton.jit
def _span(x: tl.tensor, states: tl.tensor, chunk: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Its first row, the history before that, and the earliest row that the history has."""
    first, source = (tl.load(chunk) - tl.load(chunk + 2)).to(tl.int64), tl.load(chunk + 3)
    width = 2 * (SHAPE[0] * SHAPE[2] + SHAPE[1] * (SHAPE[3] + 1))
    return x + first * width, _slot(states, source, SHAPE)[1], tl.where(source >= 0, -SHAPE[4], 0)


@triton.jit
def _resume(
    states: tl.tensor, chunk: tl.tensor, dimensions: tl.tensor, columns: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    source = tl.load(chunk + 3)
    real = (dimensions[:, None] < tl.where(source >= 0, SHAPE[2], 0)) & (columns[None, :] < SHAPE[3])
    return tl.load(_slot(states, source, SHAPE)[0] + dimensions[:, None] * SHAPE[3] + columns[None, :], real, other=0.0)


@triton.jit
def _save(
    state: tl.tensor,
    span: tl.tuple,
    states: tl.tensor,
    chunk: tl.tensor,
    dimensions: tl.tensor,
    columns: tl.tensor,
    SHAPE: tl.constexpr,
    SHARE: tl.constexpr,
) -> None:
    """If the chunk has a target. Each of a span's programs takes SHARE channels of the convolution's history."""
    CHANNELS: tl.constexpr = 2 * SHAPE[0] * SHAPE[2] + SHAPE[1] * SHAPE[3]
    if tl.load(chunk + 4) >= 0:
        matrix, history = _slot(states, tl.load(chunk + 4), SHAPE)
        real = (dimensions[:, None] < SHAPE[2]) & (columns[None, :] < SHAPE[3])
        tl.store(matrix + dimensions[:, None] * SHAPE[3] + columns[None, :], state, real)
        channels = (tl.program_id(1) * tl.num_programs(2) + tl.program_id(2)) * SHARE + tl.arange(0, SHARE)
        oldest = tl.load(chunk + 2) + tl.load(chunk + 1) + 1 - SHAPE[4]
        for row in tl.static_range(SHAPE[4] - 1):
            inputs = _inputs(span, oldest + row, channels, channels < CHANNELS, SHAPE)
            tl.store(history + row * CHANNELS + channels, inputs, channels < CHANNELS)


@triton.jit(do_not_specialize=["first_run"], do_not_specialize_on_alignment=["runs", "chunks"])
def step(
    out: tl.tensor,
    x: tl.tensor,
    convolution: tl.tensor,
    rates: tl.tensor,
    step_biases: tl.tensor,
    states: tl.tensor,
    runs: tl.tensor,
    chunks: tl.tensor,
    first_run: tl.tensor,
    SHAPE: tl.constexpr,
    KEY_PADDED: tl.constexpr,
    COLUMNS: tl.constexpr,
    SHARE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The grid is (decode runs, value heads, tiles of columns)."""
    await_inputs(EARLY)
    run = runs + (first_run + tl.program_id(0)) * RUN_FIELDS
    first, count = chunks + tl.load(run) * CHUNK_FIELDS, tl.load(run + 1)
    if count > 0:
        dimensions, columns = tl.arange(0, KEY_PADDED), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
        span, state = _span(x, states, first, SHAPE), _resume(states, first, dimensions, columns, SHAPE)
        outputs = out + (tl.load(first).to(tl.int64) * SHAPE[1] + tl.program_id(1)) * SHAPE[3] + columns
        for number in range(count):
            chunk = first + number * CHUNK_FIELDS
            for row in range(tl.load(chunk + 2), tl.load(chunk + 2) + tl.load(chunk + 1)):
                query, key, value, strength, decay = _token_parts(
                    span,
                    (convolution, rates, step_biases),
                    tl.cast(row, tl.int32),
                    count > 0,
                    dimensions,
                    columns,
                    SHAPE,
                )
                state *= tl.exp(decay)
                state += key[:, None] * (strength * (value - tl.sum(state * key[:, None], 0)))[None, :]
                tl.store(outputs + row * SHAPE[1] * SHAPE[3], tl.sum(state * query[:, None], 0), columns < SHAPE[3])
            _save(state, span, states, chunk, dimensions, columns, SHAPE, SHARE)


@triton.jit(do_not_specialize_on_alignment=["chunks"])
def prepare(
    probes: tl.tensor,
    writes: tl.tensor,
    matches: tl.tensor,
    decays: tl.tensor,
    x: tl.tensor,
    convolution: tl.tensor,
    rates: tl.tensor,
    step_biases: tl.tensor,
    states: tl.tensor,
    chunks: tl.tensor,
    SHAPE: tl.constexpr,
    KEY_PADDED: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The grid is (prefill chunks, value heads). What it leaves for each is explained by its use in `scan`."""
    await_inputs(EARLY)
    chunk, own = chunks + tl.program_id(0) * CHUNK_FIELDS, tl.program_id(0).to(tl.int64) * SHAPE[1] + tl.program_id(1)
    if tl.load(chunk + 1) == 0:
        return
    rows, others = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    dimensions, columns = tl.arange(0, KEY_PADDED)[None, :], tl.arange(0, VALUE_PADDED)[None, :]
    span, rule, used = _span(x, states, chunk, SHAPE), (convolution, rates, step_biases), rows < tl.load(chunk + 1)
    queries, keys, values, strengths, logs = _token_parts(
        span, rule, tl.load(chunk + 2) + rows, used, dimensions, columns, SHAPE
    )
    steps = tl.reshape(logs, (CHUNK,))
    running, total = tl.cumsum(steps), tl.sum(steps)
    fading = tl.exp(tl.where(others <= rows, running[:, None] - running[None, :], float("-inf")))
    overlaps = tl.dot(keys, tl.trans(keys), input_precision=PRECISION) * fading * strengths

    # The inverse of a unit lower triangle, by doubling the blocks on its diagonal. Summing its powers would overflow.
    inverse, size = tl.where(rows == others, 1.0, 0.0), tl.full((), 1, tl.int32)
    while size < CHUNK:
        corners = tl.where((rows // size == others // size + 1) & (rows // size % 2 == 1), overlaps, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION)
        size *= 2

    since_start, cells = tl.exp(running)[:, None], probes + (3 * own * CHUNK + rows) * KEY_PADDED + dimensions
    tl.store(cells, tl.dot(inverse, keys * strengths * since_start, input_precision=PRECISION))
    tl.store(cells + CHUNK * KEY_PADDED, queries * since_start)
    tl.store(cells + 2 * CHUNK * KEY_PADDED, keys * tl.exp(total - running)[:, None])
    row = own * CHUNK + rows
    tl.store(writes + row * VALUE_PADDED + columns, tl.dot(inverse, values * strengths, input_precision=PRECISION))
    tl.store(matches + row * CHUNK + others, tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * fading)
    tl.store(decays + own, tl.exp(total))


@triton.jit(do_not_specialize_on_alignment=["runs", "chunks"])
def scan(
    out: tl.tensor,
    probes: tl.tensor,
    writes: tl.tensor,
    matches: tl.tensor,
    decays: tl.tensor,
    x: tl.tensor,
    states: tl.tensor,
    runs: tl.tensor,
    chunks: tl.tensor,
    SHAPE: tl.constexpr,
    KEY_PADDED: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
    CHUNK: tl.constexpr,
    COLUMNS: tl.constexpr,
    SHARE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The grid is (prefill runs, value heads, tiles of columns)."""
    await_inputs(EARLY)
    run, head = runs + tl.program_id(0) * RUN_FIELDS, tl.program_id(1)
    first, count, rows = tl.load(run), tl.load(run + 1), tl.arange(0, CHUNK)[:, None]
    if count == 0:
        return
    dimensions, columns = tl.arange(0, KEY_PADDED), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    span = _span(x, states, chunks + first * CHUNK_FIELDS, SHAPE)
    state = _resume(states, chunks + first * CHUNK_FIELDS, dimensions, columns, SHAPE)
    for number in range(first, first + count):
        chunk, own = chunks + number * CHUNK_FIELDS, tl.cast(number, tl.int64) * SHAPE[1] + head
        cells, row = probes + (3 * own * CHUNK + rows) * KEY_PADDED + dimensions[None, :], own * CHUNK + rows
        before = state.to(probes.dtype.element_ty)
        known = tl.dot(tl.load(cells), before, input_precision="ieee")
        written = (tl.load(writes + row * VALUE_PADDED + columns[None, :]) - known).to(before.dtype)

        read = tl.dot(tl.load(cells + CHUNK * KEY_PADDED), before, input_precision="ieee")
        read = tl.dot(
            tl.load(matches + row * CHUNK + tl.arange(0, CHUNK)[None, :]), written, read, input_precision="ieee"
        )
        outputs = out + ((tl.load(chunk) + rows).to(tl.int64) * SHAPE[1] + head) * SHAPE[3] + columns[None, :]
        tl.store(outputs, read, (rows < tl.load(chunk + 1)) & (columns[None, :] < SHAPE[3]))

        faded_keys = tl.trans(tl.load(cells + 2 * CHUNK * KEY_PADDED))
        state = tl.dot(faded_keys, written, state * tl.load(decays + own), input_precision="ieee")
        _save(state, span, states, chunk, dimensions, columns, SHAPE, SHARE)
