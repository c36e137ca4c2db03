import numpy as np
from scipy import stats

from paceline_engine.sampling.noise import gumbel, noise_key


def test_keys_and_noise_match_their_golden_vectors():
    assert noise_key(0, 0, []) == 1041621211125469266
    assert noise_key(-7, 2, [1, 150_000]) == 9844649744933584815
    np.testing.assert_allclose(gumbel(0, 0, 3), [0.837891385, -0.926754495, -0.553562284], atol=1e-9)
    far = gumbel(2**64 - 1, 4096, 150_000)[-3:]
    np.testing.assert_allclose(far, [-0.358293279, -0.027241409, -0.911420695], atol=1e-9)


def test_a_key_depends_on_the_seed_the_choice_and_the_prompt():
    cases = [(0, 0, []), (1, 0, []), (-1, 0, []), (0, 1, []), (0, 0, [0]), (0, 0, [1, 2]), (0, 0, [2, 1])]
    assert len({noise_key(*case) for case in cases}) == len(cases)


def test_noise_does_not_depend_on_the_size_of_the_vocabulary():
    assert gumbel(5, 9, 152_064)[:151_936].tolist() == gumbel(5, 9, 151_936).tolist()


def test_noise_is_gumbel_and_unrelated_between_neighbours():
    noise = gumbel(1, 1, 100_001)
    assert stats.kstest(noise, "gumbel_r").pvalue > 0.001
    rows = [noise[:-1], noise[1:], gumbel(2, 1, 100_000), gumbel(1, 2, 100_000)]
    assert np.abs(np.corrcoef(rows) - np.eye(4)).max() < 0.015
