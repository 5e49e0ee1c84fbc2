import numpy as np
import pytest
import soundfile

from gatework.data import audio


def chord(rate, *hertz):
    time = np.arange(rate // 2) / rate
    return sum(0.3 * np.sin(2 * np.pi * each * time) for each in hertz) * np.sin(2 * np.pi * time)


@pytest.fixture
def read(tmp_path):
    def read(samples, rate, name="a.wav", **options):
        soundfile.write(tmp_path / name, samples, rate, **options)
        return audio.read_spectrogram(tmp_path / name, 4000)

    return read


@pytest.mark.parametrize("band", [3, 20, 38])
def test_a_tone_peaks_in_its_band_of_the_mel_scale(read, band):
    mels = np.linspace(*(2595 * np.log10(1 + np.array([60, 4000]) / 700)), 42)
    picture = read(chord(8000, 700 * (10 ** (mels[band + 1] / 2595) - 1)), 8000)
    assert picture.shape == (50, 40)
    assert np.unravel_index(picture.argmax(), picture.shape) == (25, band)
    assert (picture.min(), picture.max()) == (pytest.approx(0, abs=1e-6), 1)


def test_rate_volume_offset_channels_and_format_leave_the_picture_alone(read):
    plain = read(chord(8000, 440, 1900), 8000)
    for other in (
        read(0.01 * chord(22050, 440, 1900) + 0.2, 22050, subtype="FLOAT"),
        read(np.stack([chord(48000, 440), chord(48000, 1900)], 1), 48000, "a.flac"),
    ):
        np.testing.assert_allclose(other, plain, atol=0.02)


def test_silence_and_a_single_sample_give_finite_pictures(read):
    np.testing.assert_allclose(read(np.zeros(800), 8000), np.zeros((10, 40)), atol=1e-6)
    assert read(np.full(1, 0.5), 8000).shape == (1, 40)


def test_bad_recordings_are_refused_by_name(read, tmp_path):
    for samples, rate, cause in (
        (np.zeros(0), 8000, "holds no samples"),
        (np.full(9, np.nan), 8000, "holds NaN"),
        (np.zeros(9), 6000, "is sampled at 6,000 Hz, so it lacks"),
        (np.zeros(301 * 2000), 2000, "is longer than 300 seconds"),
    ):
        with pytest.raises(ValueError, match=f"a.wav {cause}"):
            read(samples, rate, subtype="FLOAT")
    (tmp_path / "a.wav").write_text("not a sound")
    with pytest.raises(ValueError, match=r"a\.wav as audio"):
        audio.highest_frequency(tmp_path / "a.wav")
