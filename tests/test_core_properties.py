"""Under any traffic and any failure, a request ends with the right tokens or an error, and the cache is never wrong."""

import logging
from collections import Counter
from dataclasses import replace

from fake_runner import BLOCK, POISON, WINDOW, Bench, SlowDisk, expected_reply, score
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from hotzone.kernels.spans import LayerKind
from hotzone.server.cache.hashing import TOKEN_BYTES, Scope
from hotzone.server.engine import messages
from hotzone.server.engine.request import Request, Sampling

LONGEST = 24
"""A prompt and its reply together, in tokens. The smallest pools hold just that."""
TOKENS = st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=14)
SCOPES = st.sampled_from([Scope(), Scope(), Scope("key"), Scope(None, "key")])
SAMPLINGS = st.builds(
    Sampling,
    max_tokens=st.integers(0, 10),
    n=st.sampled_from([1, 1, 1, 3]),
    presence_penalty=st.sampled_from([0, 0, 0, 1]),
    logprobs=st.just(0),
)
TTL = 100
covered = Counter()


class Traffic(RuleBasedStateMachine):
    @initialize(
        layers=st.sampled_from(["full", "full window", "full recurrent", "window", "full window recurrent"]),
        spare=st.lists(st.integers(0, 9), min_size=3, max_size=3),
        budget=st.integers(1, 20),
        max_running=st.integers(1, 6),
        tiers=st.tuples(*[st.sampled_from([0, 3, 40])] * 2),
        switches=st.fixed_dictionaries(dict.fromkeys(["speculation", "overlap", "paces_prefill"], st.booleans())),
    )
    def start(self, layers, spare, budget, max_running, tiers, switches):
        sliding = min(LONGEST // BLOCK, -(-(WINDOW + max(2, budget)) // BLOCK) + 1)
        least = {"full": LONGEST // BLOCK, "window": sliding, "recurrent": 3}
        full, window, slots = (
            (size + more) * (kind in layers) for (kind, size), more in zip(least.items(), spare, strict=True)
        )
        self.bench = Bench(full, budget, max_running, window, slots, *tiers, ttl=TTL, **switches)
        self.core, self.runner = self.bench.core, self.bench.runner
        self.aborted, self.faults_before = set(), {}

    def faults(self):
        """One failure is always survived, so it takes two to excuse an error."""
        return self.runner.happened["failures"] + 2 * self.runner.happened["NaNs"]

    def submit(self, prompt, sampling, scope, **fields):
        sampling = replace(sampling, max_tokens=min(sampling.max_tokens, LONGEST - len(prompt)))
        self.faults_before[self.bench.submit(Request(prompt, sampling, scope, **fields))] = self.faults()

    @rule(tokens=TOKENS, sampling=SAMPLINGS, scope=SCOPES, points=st.sets(st.integers(1, 14), max_size=3))
    def arrive(self, tokens, sampling, scope, points):
        self.submit(tokens, sampling, scope, resume_points=points)

    @rule(tokens=TOKENS, sampling=SAMPLINGS, first=st.integers(1, 14))
    def score_a_prompt(self, tokens, sampling, first):
        self.submit(tokens, sampling, Scope(), score_from=min(first, len(tokens)))

    @precondition(lambda self: self.bench.requests)
    @rule(data=st.data(), cut=st.integers(1, LONGEST), tail=TOKENS, sampling=SAMPLINGS, alone=st.booleans())
    def go_on_or_fork(self, data, cut, tail, sampling, alone):
        if alone:
            self.bench.drain()
        parent = data.draw(st.sampled_from(list(self.bench.requests.values())))
        self.submit([*[*parent.prompt, *expected_reply(parent)][:cut], *tail[1:]][:20], sampling, parent.scope)

    @rule(tokens=TOKENS)
    def arrive_poisoned(self, tokens):
        self.submit([*tokens, POISON], Sampling(max_tokens=2), Scope())

    @rule(steps=st.integers(1, 16), reads=st.sampled_from(["finish", "finish", "wait", "lose"]))
    def step(self, steps, reads):
        for _ in range(steps):
            self.core.step()
            for disk in self.bench.disks if reads != "wait" else ():
                disk.finish_reads(lose=reads == "lose")

    @rule(chances=st.integers(0, 30))
    def fail_soon(self, chances):
        self.runner.fails_in = chances

    @rule(chances=st.integers(0, 30))
    def give_a_nan_soon(self, chances):
        self.runner.nan_in = chances

    @precondition(lambda self: self.bench.requests)
    @rule(data=st.data())
    def abort(self, data):
        self.aborted.add(id := data.draw(st.sampled_from(list(self.bench.requests))))
        self.core.commands.put(messages.Abort(id))

    def pools(self):
        return [holder.pool for holder in (*self.bench.cache.managers, *self.bench.cache.tiers)]

    @rule()
    def clear_one_key(self):
        self.core.commands.put(messages.Clear(-1, "key"))
        self.core.step()
        assert not any(state.tokens.cacheable for state in self.core._states.values() if state.tokens.scope.api_key)
        assert not any(block.belongs_to("key") for pool in self.pools() for block in pool.blocks)

    @rule(seconds=st.sampled_from([1, TTL // 2, 2 * TTL]))
    def let_time_pass(self, seconds):
        was_idle = not self.core.busy and self.core.commands.empty()
        self.bench.now += seconds
        self.core.step()
        if was_idle and seconds > TTL:
            assert not any(pool.occupied for pool in self.pools())
            covered["expiries"] += 1

    @invariant()
    def every_block_is_accounted_for(self):
        running = self.core.scheduler.running
        for manager in self.bench.cache.managers:
            pool, held = manager.pool, Counter(id for state in running for id in manager.held(state.tokens))
            assert held == {block.id: block.ref_count for block in pool.blocks if block.ref_count}
            assert pool.available == pool.size - len(held)
            cached = Counter(block.api_key for block in pool.blocks if block.tokens and not block.ref_count)
            assert +Counter({key: own.total() for key, own in pool.cached_by.items()}) == cached
        for tier in self.bench.cache.tiers:
            pieces = (piece for state in running if state.restore for piece in state.restore.pieces)
            held = Counter(piece.block.id for piece in pieces if piece.tier is tier)
            assert held == {block.id: block.ref_count for block in tier.pool.blocks if block.ref_count}

    @invariant()
    def every_cached_block_holds_what_its_name_says(self):
        for manager in self.bench.cache.managers:
            homes = [(manager.pool, self.runner.memory[manager.kind])]
            for tier in manager.lower.tiers:
                on_host = {slot: states for (kind, slot), states in self.runner.host.items() if kind is tier.kind}
                homes.append((tier.pool, tier.stored if isinstance(tier, SlowDisk) else on_host))
            for block, memory in ((block, memory) for pool, memory in homes for block in pool.blocks if block.tokens):
                own = block.tokens[:-TOKEN_BYTES] if manager.kind is LayerKind.RECURRENT else block.tokens
                scope, prefix = memory[block.id][len(own) // TOKEN_BYTES - 1]
                tokens, index = self.bench.cache.hashed(prefix, scope), (len(prefix) - 1) // BLOCK
                assert (tokens.block_hash(index), tokens.block(index, len(prefix))) == (block.parent, own), (
                    manager.kind,
                    block,
                    prefix,
                )

    def teardown(self):
        if not hasattr(self, "bench"):
            return
        self.bench.drain()
        assert all(pool.available == pool.size for pool in self.pools())
        for id, request in self.bench.requests.items():
            self.check_outcome(id, request)
        counters = self.core.counters
        covered.update(self.runner.happened)
        covered.update(accepted=counters.accepted_tokens, rejected=counters.drafted_tokens - counters.accepted_tokens)
        covered.update(preemptions=self.core.scheduler.preemptions, errors=len(self.bench.errors))

    def check_outcome(self, id, request):
        prompt, expected = request.prompt, expected_reply(request)
        assert id in self.aborted or self.bench.has_ended(id)
        if id in self.bench.errors:
            had_bad_company = any(POISON in other.prompt for other in self.bench.requests.values())
            faults = self.faults() - self.faults_before[id] + had_bad_company
            assert POISON in prompt or faults >= 2, self.bench.errors[id]
        for choice in (choice for choice, outputs in enumerate(self.bench.outputs[id]) if outputs):
            reply = self.bench.reply(id, choice)
            assert reply.tokens == (expected if reply.finish else expected[: len(reply.tokens)])
            scores = [score([*prompt, *expected[:n]]) for n in range(len(reply.tokens))]
            assert [logprob.value for logprob in reply.logprobs] == scores
            scored = range(request.score_from or len(prompt), len(prompt))
            assert [logprob[:2] for logprob in reply.prompt_logprobs] == [
                (prompt[n], score(prompt[:n])) for n in scored
            ]


def test_any_traffic_with_any_failure(caplog):
    caplog.set_level(logging.CRITICAL, "hotzone")
    # Shrinking a failure takes minutes, so turn it on only when there is one to study.
    run_state_machine_as_test(Traffic, settings=settings(max_examples=500, stateful_step_count=50, phases=["generate"]))
    wanted = "failures, NaNs, errors, overlapped steps, overlapped right guesses, accepted, rejected, preemptions, "
    wanted += "host loads, disk loads, expiries"
    assert min(covered[what] for what in wanted.split(", ")) >= 10, covered
