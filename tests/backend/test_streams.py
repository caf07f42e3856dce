import numpy as np
import pytest
import scipy.stats

from masterflow._backend.streams import draw, seed_streams


def numpy_words(stream, count):
    generator = np.random.SFC64()
    generator.state = generator.state | {"state": {"state": stream[:4].copy()}}
    return generator.random_raw(count), generator.state["state"]["state"]


def as_unit(words):
    return ((words >> np.uint64(12)) + 0.5) / 2**52


def test_generator_is_numpys_sfc64_bit_for_bit():
    streams = seed_streams(2**100, 0, 16)
    expected = [numpy_words(stream, 300) for stream in streams.T]
    uniforms = draw(streams, 0, 3, range(100)).reshape(300, 16)
    for member, (words, state) in enumerate(expected):
        np.testing.assert_array_equal(uniforms[:, member], as_unit(words))
        np.testing.assert_array_equal(streams[:4, member], state)


def test_a_stream_depends_on_seed_and_member_alone():
    whole = seed_streams(5, 0, 64)
    np.testing.assert_array_equal(whole[:, 24:40], seed_streams(5, 24, 16))
    np.testing.assert_array_equal(whole[:3, 1], np.random.Philox(5).random_raw(8)[4:7])
    assert not np.isin(whole[:3], seed_streams(6, 0, 64)[:3]).any()


def test_normals_are_box_muller_of_the_words():
    streams = seed_streams(1, 0, 8)
    radial, angular = numpy_words(streams[:, 3], 20_000)[0].reshape(-1, 2).T
    radius = np.sqrt(-2 * np.log(as_unit(radial))) * np.where(angular & np.uint64(1), -1, 1)
    angle = (as_unit(angular) - 0.5) * np.pi / 2
    pair = radius * np.array([np.cos(angle), np.sin(angle)])
    expected = np.where(angular & np.uint64(2), pair[::-1], pair)
    np.testing.assert_allclose(draw(streams, 2, 0, range(10_000))[:, :, 3].T, expected, rtol=2e-15)


@pytest.mark.slow
def test_normals_are_normal_and_independent():
    z = draw(seed_streams(0, 0, 1024), 3, 0, range(500))
    assert scipy.stats.kstest(z.ravel(), "norm").pvalue > 1e-3
    neighbours = [(z[1:], z[:-1]), (z[..., 1:], z[..., :-1]), (z[:, 1:], z[:, :-1])]
    for a, b in [*neighbours, (z[::2, 2], z[1::2, 2])]:  # the last two share a radius
        assert abs(np.mean(a * b)) < 4 / np.sqrt(a.size)
        assert abs(np.mean((a**2 - 1) * (b**2 - 1))) < 4 * 2 / np.sqrt(a.size)


@pytest.mark.parametrize("cut", [3, 4])
def test_cutting_time_changes_nothing(cut):
    streams = seed_streams(0, 0, 8)
    pieces = [draw(streams, 3, 1, steps) for steps in (range(cut), range(cut, 9))]
    np.testing.assert_array_equal(np.vstack(pieces), draw(seed_streams(0, 0, 8), 3, 1, range(9)))
