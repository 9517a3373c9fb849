"""The production engine core, over a pretend device whose every slot remembers what it was computed from."""

import zlib
from collections import Counter
from concurrent.futures import Future
from itertools import count

import pytest

from hotzone.kernels.spans import LayerKind
from hotzone.server.cache.block_pool import BlockPool
from hotzone.server.cache.hashing import Scope
from hotzone.server.cache.kv_cache import KVCache
from hotzone.server.cache.managers.attention import AttentionManager
from hotzone.server.cache.managers.recurrent import RecurrentManager
from hotzone.server.cache.tiers.tier import HostTier, Tier
from hotzone.server.engine import messages
from hotzone.server.engine.core import CoreSettings, EngineCore
from hotzone.server.engine.output.request_state import ReplyRules
from hotzone.server.engine.request import Logprob, Output, Request, Sampling
from hotzone.server.engine.scheduling.plan import Sampled, StepLimits, StepResult

BLOCK, WINDOW = 4, 6
END, POISON = 2, 9
"""A reply ends at the first, and every step fails that has the second in its input."""
GARBAGE = "garbage"


def score(prefix):
    """It stands for the model's output, and so depends on every token."""
    return float(zlib.crc32(repr(tuple(prefix)).encode()))


def next_token(prefix, seen):
    """Mostly a pattern that drafts can guess. `seen` is what a penalty would look at."""
    whim = int(score(prefix)) + seen
    return END if whim % 23 == 0 else whim % 2 if whim % 5 == 0 else 1 - prefix[-1] % 2


def expected_reply(request):
    tokens, sampling = list(request.prompt), request.sampling
    for _ in range(sampling.max_tokens):
        tokens.append(next_token(tokens, len(tokens) - len(request.prompt) if sampling.presence_penalty else 0))
        if tokens[-1] == END and not sampling.ignore_eos:
            break
    return tokens[len(request.prompt) :]


def check(condition, what):
    """The core takes any Exception for a failed step, and would recover from an AssertionError."""
    if not condition:
        pytest.fail(what)


class SlowDisk(Tier):
    """Its reads end only when they are told to."""

    name, writes_through = "disk", True

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.stored, self.reads = {}, []

    def _used(self, block, data):
        if data is not None:
            self.stored[block.id] = data

    def fetch(self, block):
        self.reads.append((Future(), self.stored[block.id]))
        return self.reads[-1][0]

    def finish_reads(self, *, lose=False):
        for future, data in self.reads:
            if not future.cancelled():
                future.set_exception(OSError()) if lose else future.set_result(data)
        self.reads.clear()


class FakeStep:
    def __init__(self, runner, offloaded):
        self.runner, self.offloaded = runner, offloaded
        self.rows, self.samples, self.scores, self.not_finite = {}, {}, {}, set()
        self.is_doomed = self.was_taken = False

    def draw(self, draws):
        samples = {}
        for draw in draws:
            prefix = self.rows[draw.sequence][draw.row]
            check(prefix is GARBAGE or len(prefix) == len(draw.prompt) + draw.place, "a draw has the wrong place")
            seen = sum(draw.counts.values()) if draw.sampling.presence_penalty else 0
            token = 7 if prefix is GARBAGE else next_token(prefix, seen)
            samples[draw.sequence, draw.row] = Sampled(token, Logprob(token, score(prefix), []))
        return samples

    def finish(self, draws):
        self.samples |= self.sample(draws)

    def wait(self):
        self.was_taken = True
        if self.is_doomed:
            raise MemoryError("injected")
        return StepResult(0.01, self.samples, self.scores, frozenset(self.not_finite))

    def sample(self, draws):
        self.runner.may_fail()
        return self.draw(draws)


class FakeRunner:
    def __init__(self, cache):
        self.cache, self.host, self.scope_of = cache, {}, None
        self.memory = {one.kind: [[GARBAGE] * BLOCK for _ in range(one.pool.size)] for one in cache.managers}
        self.fails_in = self.nan_in = -1
        """How many more chances to fail, or to give a NaN, pass before one is taken."""
        self.last = None
        self.happened = Counter()

    def _fails_now(self):
        self.fails_in -= 1
        self.happened["failures"] += self.fails_in == -1
        return self.fails_in == -1

    def may_fail(self):
        if self._fails_now():
            raise MemoryError("injected")

    def probe(self):
        pass

    def launch(self, plan):
        self.may_fail()
        offloaded = {}
        for offload in plan.transfers.offloads:
            if not self._fails_now():
                states = list(self.memory[offload.kind][offload.source])
                self.host[offload.kind, offload.host_slot], offloaded[offload] = states, states
        step = FakeStep(self, offloaded)
        # A step that will fail only when it is waited for writes garbage, as one that ran out of memory midway might.
        step.is_doomed = self._fails_now()
        for kind, source, target in plan.transfers.copies:
            self._move(kind, target, list(self.memory[kind][source]), step)
        for kind, source, target in plan.transfers.loads:
            self._move(kind, target, self.host[kind, source] if isinstance(source, int) else source, step)
            self.happened["host loads" if isinstance(source, int) else "disk loads"] += 1
        if any(one.span.follows for one in plan.sequences):
            check(not self.last.was_taken, "a step claims to overlap one that is over")
            self.happened["overlapped steps"] += 1
        for one in plan.sequences:
            self._compute(one, step)
        step.samples = step.draw(plan.draws)
        self.may_fail()
        self.last = step
        return step

    def _move(self, kind, target, states, step):
        self.memory[kind][target] = [GARBAGE] * BLOCK
        self.may_fail()
        if not step.is_doomed:
            self.memory[kind][target] = list(states)

    def _filled_in(self, one):
        """The span as the device makes it from the last step's tokens, which it finds by their rows."""
        span, follows, taken = one.span, one.span.follows, []
        keys = [(id, row) for id, rows in self.last.rows.items() for row in range(len(rows))]
        check(keys[follows.row] == (one.id, 0), "a span follows another sequence")
        for row, guess in enumerate([*follows.text[len(follows.text) - follows.slack :], None]):
            sampled = self.last.samples.get((one.id, row))
            taken.append(sampled.token if sampled else 7)
            if taken[-1] != guess:
                break
        right = len(taken) - 1
        self.happened["overlapped right guesses"] += right
        snapshots = {position + right: slot for position, slot in span.snapshots.items()}
        snapshots |= {span.start + right: follows.states[right]} if snapshots else {}
        tokens = [taken[-1], *follows.draft(taken, len(one.draft))]
        return span._replace(tokens=tokens, start=span.start + right, snapshots=snapshots)

    def _compute(self, one, step):
        follows, scope = one.span.follows, self.scope_of(one.id)
        span = self._filled_in(one) if follows else one.span
        tokens = list(span.tokens)
        self.nan_in -= 1
        if self.nan_in == -1:
            step.not_finite.add(one.id)
            self.happened["NaNs"] += 1
        is_sound = not (
            step.is_doomed or one.id in step.not_finite or (follows and self.last.rows[one.id][0] is GARBAGE)
        )
        prefix = self._read(span, scope) if is_sound else ()

        def state(length):
            return (scope, (*prefix, *tokens)[:length]) if is_sound else GARBAGE

        for manager in self.cache.managers:
            memory, blocks = self.memory[manager.kind], manager.pool.blocks
            if manager.kind is LayerKind.RECURRENT:
                check(span.stop in span.snapshots, "a step's last state has nowhere to go")
                for position, slot in span.snapshots.items():
                    if position > span.start:
                        check(not blocks[slot].tokens, "a snapshot was written")
                        memory[slot] = [state(position)] * BLOCK
                continue
            table = span.block_table if manager.kind is LayerKind.FULL else span.window_block_table
            for position in range(span.start, span.stop):
                check(blocks[table[position // BLOCK]].ref_count == 1, "a shared block was written")
                memory[table[position // BLOCK]][position % BLOCK] = state(position + 1)
        if POISON in tokens:
            raise MemoryError("poisoned")
        self.may_fail()

        outputs = [state(span.stop - n)[1] if is_sound else GARBAGE for n in reversed(range(span.outputs))]
        step.rows[one.id] = outputs[-1 - len(one.draft) :]
        step.scores[one.id] = [Logprob(token, score(row), []) for token, row in zip(one.scored, outputs, strict=False)]

    def _read(self, span, scope):
        """The tokens before the span, as the device remembers them. All the slots that are read have to agree."""
        states = []
        for kind, memory in self.memory.items() if span.start else ():
            if kind is LayerKind.RECURRENT:
                states.append((span.start, memory[span.snapshots[span.start]][0]))
                continue
            table, window = (span.block_table, 10**6) if kind is LayerKind.FULL else (span.window_block_table, WINDOW)
            for position in range(max(0, span.start + 1 - window), span.start):
                check(table[position // BLOCK] >= 0, "a block in the window is gone")
                states.append((position + 1, memory[table[position // BLOCK]][position % BLOCK]))
        prefix = states[-1][1][1] if states else ()
        for length, state in states:
            check(len(prefix) == span.start and state == (scope, prefix[:length]), "a state was lost or overwritten")
        return prefix


class Bench:
    def __init__(self, blocks, budget=16, max_running=4, window_blocks=0, slots=0, host=0, disk=0, **settings):
        self.now = 0.0

        def parts(kind, size):
            sizes = (HostTier, host), (SlowDisk, disk)
            return BlockPool(size, clock), BLOCK, [tier(kind, size, clock) for tier, size in sizes if size]

        def clock():
            return self.now

        managers = [AttentionManager(*parts(LayerKind.FULL, blocks))] if blocks else []
        if window_blocks:
            managers.append(
                AttentionManager(*parts(LayerKind.WINDOW, window_blocks), window=WINDOW, step=max(2, budget))
            )
        if slots:
            managers.append(RecurrentManager(*parts(LayerKind.RECURRENT, slots)))
        self.cache = KVCache(managers, BLOCK)
        self.pool, self.runner = managers[0].pool, FakeRunner(self.cache)
        self.disks = [tier for tier in self.cache.tiers if isinstance(tier, SlowDisk)]
        usual = {"speculation": False, "overlap": False, "paces_prefill": False, "ttl": None}
        rules = ReplyRules(10**6, frozenset([END]), lambda token: b"%d" % token)
        streaming = settings.pop("streaming_budget", budget)
        self.core = EngineCore(
            self.runner,
            self.cache,
            CoreSettings(rules, StepLimits(budget, max_running, budget), streaming, clock=clock, **usual | settings),
            None,
        )
        self.scheduler = self.core.scheduler
        self.runner.scope_of = lambda id: self.core._states[id].tokens.scope
        self.core.emit = self._receive
        self.requests, self.outputs, self.errors, self._ids = {}, {}, {}, count()

    def _receive(self, event):
        for id, output in event.outputs if isinstance(event, messages.StepOutputs) else ():
            if isinstance(output, Exception):
                self.errors[id] = output
            else:
                self.outputs[id][output.choice].append(output)

    def submit(self, request):
        id = next(self._ids)
        self.requests[id], self.outputs[id] = request, [[] for _ in range(request.sampling.n)]
        self.core.commands.put(messages.Add(id, request, 0))
        return id

    def add(self, tokens, generate=1, points=(), n=1):
        prompt = [token + 10 for token in tokens]
        return self.submit(Request(prompt, Sampling(max_tokens=generate, n=n, ignore_eos=True), resume_points=points))

    def reply(self, id, choice=0):
        return Output.joined(self.outputs[id][choice])

    def has_ended(self, id):
        return id in self.errors or all(own and own[-1].finish for own in self.outputs[id])

    def step_until(self, condition):
        for _ in range(20_000):
            self.core.step()
            if condition():
                return
            for disk in self.disks:
                disk.finish_reads()
        pytest.fail("a request never ended")

    def drain(self):
        self.step_until(lambda: not self.core.busy)

    def run(self, tokens, generate=1, points=()):
        id = self.add(tokens, generate, points)
        self.drain()
        return self.reply(id)

    def cached(self, tokens):
        return self.cache.resumable(self.cache.hashed([token + 10 for token in tokens], Scope()), len(tokens))
