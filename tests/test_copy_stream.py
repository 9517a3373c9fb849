"""The tiers' copies on a simulated card, whose streams run as late or as early as CUDA would let them."""

import random
import threading

import pytest
import torch

pytest.importorskip("triton")
from simulated_cuda import CARDS, simulate

from hotzone.kernels.reference import Kernels
from hotzone.kernels.spans import BLOCK_SIZE, LayerKind
from hotzone.server.cache.transfers import Copy, Load, Offload
from hotzone.server.engine.execution import block_mover, copy_stream, host_slots
from hotzone.server.engine.execution.block_mover import BlockMover
from support import eventually

FULL, BLOCKS, SLOTS = LayerKind.FULL, 8, 5


def started():
    """Each block is filled with its id."""
    kernels = Kernels(torch.device("cuda", 0), torch.float32)
    pool = kernels.zeros(2, BLOCKS, 1, 2, BLOCK_SIZE, 4)
    for block in range(BLOCKS):
        pool[:, block].fill_(block)
    return pool, BlockMover({FULL: pool}, kernels, {FULL: SLOTS})


def values(states):
    return states.cpu().unique().tolist()


@pytest.mark.parametrize("staged_blocks", [1, 3])
@pytest.mark.parametrize("side_streams_first", [False, True])
def test_steps_give_what_they_would_on_one_stream_and_the_host_never_waits(
    side_streams_first, staged_blocks, monkeypatch
):
    """Blocks, host slots and staging are all reused as soon as a plan may do so."""
    monkeypatch.setattr(copy_stream, "_MOST_STAGED_BLOCKS", staged_blocks)
    rng, blocks, slots, seen, files = random.Random(0), list(range(BLOCKS)), {}, [], []
    with simulate(CARDS[12], values=True, side_streams_first=side_streams_first) as device:
        pool, mover = started()
        stored = mover.offload([offload := Offload(FULL, 7, None, BLOCK_SIZE)])[offload]()
        with device.forbidding("wait", when="in a step"):
            for step in range(100, 160):
                places = rng.sample([*range(SLOTS), None], rng.randrange(4))
                offloads = [Offload(FULL, rng.randrange(BLOCKS), slot, BLOCK_SIZE) for slot in places]
                for (_, source, slot, _), pending in mover.offload(offloads).items():
                    if slot is None:
                        files.append((pending, blocks[source]))
                    else:
                        slots[slot] = blocks[source]
                source, target, written, read, *targets = rng.sample(range(BLOCKS), 4 + rng.randrange(3))
                mover.copy([Copy(FULL, source, target)])
                blocks[target] = blocks[source]
                loads = [Load(FULL, rng.choice([*slots, stored]), block) for block in targets]
                mover.load(loads)
                for _, source, target in loads:
                    blocks[target] = slots[source] if isinstance(source, int) else 7
                blocks[written] = step
                pool[:, written].fill_(step)
                seen.append((pool[:, read].clone(), blocks[read]))
        seen += [(torch.from_numpy(pending()).view(torch.float32), expected) for pending, expected in files]
        assert [values(states) for states, _ in seen] == [[expected] for _, expected in seen]
        assert files and mover.load([Load(FULL, 0, 0)]) > 0


def test_a_step_may_offload_more_than_staging_holds(monkeypatch):
    monkeypatch.setattr(copy_stream, "_MOST_STAGED_BLOCKS", 2)
    with simulate(CARDS[12], values=True):
        pool, mover = started()
        files = mover.offload([Offload(FULL, block, None, BLOCK_SIZE) for block in range(5)]).values()
        assert values(pool.fill_(-1)) == [-1]  # The compute stream runs as far ahead of the copies as it may.
        assert [values(torch.from_numpy(file()).view(torch.float32)) for file in files] == [[0], [1], [2], [3], [4]]


def test_a_step_does_not_wait_for_its_own_copies():
    with simulate(CARDS[12], values=True):
        pool, mover = started()
        mover.offload([Offload(FULL, 3, 0, BLOCK_SIZE)])
        mover.load([Load(FULL, 0, 1)])
        assert values(pool[:, 1]) == [1]
        mover.offload([])
        assert values(pool[:, 1]) == [3]


def test_the_disk_gets_nothing_past_a_blocks_tokens_and_staging_is_what_was_reserved():
    with simulate(CARDS[12], values=True):
        pool, mover = started()
        before = torch.cuda.memory_allocated()
        pending = mover.offload([offload := Offload(FULL, 3, None, 5)])[offload]
        states = torch.from_numpy(pending()).view(torch.float32).view(pool[:, 0].shape)
        held = torch.cuda.memory_allocated() - before
        assert held == copy_stream.staging_bytes({FULL: states.nbytes}, pool.device)
        assert [values(part) for part in (states[..., :5, :], states[..., 5:, :], pool[:, 3])] == [[3], [0], [3]]


def test_slow_or_failed_pinning_costs_a_miss_and_no_wait(monkeypatch):
    monkeypatch.setattr(host_slots, "_SLAB_BYTES", 1)
    monkeypatch.setattr(block_mover, "_SLABS_PINNED_AHEAD", 1)
    empty, may_go_on, failures = torch.empty, threading.Event(), [RuntimeError("out of memory")]

    def slow_empty(*shape, **options):
        if options.get("pin_memory"):
            assert may_go_on.wait(60)
            if failures:
                raise failures.pop()
        return empty(*shape, **options)

    with simulate(CARDS[12], values=True):
        _, mover = started()
        monkeypatch.setattr(torch, "empty", slow_empty)
        first, second = (Offload(FULL, slot, slot, BLOCK_SIZE) for slot in (0, 1))
        assert list(mover.offload([first, second])) == [first]
        may_go_on.set()
        eventually(lambda: second in mover.offload([second]))
        assert not failures
