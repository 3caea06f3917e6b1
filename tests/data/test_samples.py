import pytest

from snaketune.data.samples import Samples, SampleWriter


def test_samples_come_back_as_written_but_the_first_token_is_never_a_target(tmp_path):
    with SampleWriter(tmp_path) as writer:
        writer.add([5, 6, 7], [False, False, True])
        writer.add([200_000, 9], [True, True])
    samples = Samples(tmp_path)
    assert [(tokens.tolist(), trained.tolist()) for tokens, trained in samples] == [
        ([5, 6, 7], [False, False, True]),
        ([200_000, 9], [False, True]),
    ]
    assert samples.lengths.tolist() == [3, 2]
    assert samples.trained_counts.tolist() == [1, 1]


def test_an_empty_set_opens(tmp_path):
    with SampleWriter(tmp_path):
        pass
    assert len(Samples(tmp_path)) == 0
    assert Samples(tmp_path).lengths.sum() == 0


def test_a_mask_of_another_length_is_refused(tmp_path):
    with SampleWriter(tmp_path) as writer, pytest.raises(ValueError, match="do not fit"):
        writer.add([1, 2], [True])
