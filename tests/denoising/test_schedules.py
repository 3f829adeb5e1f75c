import random

from anchordlm import Decoding
from anchordlm.denoising import blocks


def plan(*arguments):
    return [(block.end, count) for block in blocks.plan(*arguments) for count in block.counts]


def test_every_plan_fills_each_block_within_the_steps():
    rng = random.Random(0)
    for _ in range(2000):
        length, block = rng.randint(1, 40), rng.randint(1, 45)
        steps = rng.randint(-(-length // block), 50)
        free = [rng.random() < 0.8 for _ in range(length)]
        moves = plan(free, Decoding(steps=steps, block=block, schedule=rng.choice(["even", "proportional"])))
        assert len(moves) <= steps
        assert moves == sorted(moves, key=lambda move: move[0])
        for start in range(0, length, block):
            end = min(start + block, length)
            assert sum(count for at, count in moves if at == end) == sum(free[start:end])
        assert len(plan([True] * length, Decoding(steps=steps, block=block))) == min(steps, length)
        assert all(count == 1 for _, count in plan(free, Decoding(block=block)))


def test_equal_blocks_get_equal_steps_and_the_remainder_goes_first():
    assert plan([True] * 16, Decoding(steps=6, block=8)) == [(8, 3), (8, 3), (8, 2), (16, 3), (16, 3), (16, 2)]


def test_a_block_models_blocks_are_counted_from_the_start_of_the_prompt():
    assert plan([True] * 8, Decoding(steps=2, block=4), 7) == [(1, 1), (5, 4), (8, 3)]
