import random

import numpy as np
import torch

from framework.utils.seeding import SparingSeeder, seed_all


def test_sparing_seeds_give_what_each_librarys_own_seeding_gives():
    def drawn(seed, value):
        """A normal draw leaves a second one behind, which the next seed must drop."""
        seed(value)
        return random.gauss(), np.random.randn(), float(torch.randn(()))

    seeder, seeds = SparingSeeder(), [0, 5, 2**40, 2**63 - 1]
    ours = seeder.watching(lambda: [drawn(seeder.seed, value) for value in seeds])
    assert ours == [drawn(seed_all, value) for value in seeds]
