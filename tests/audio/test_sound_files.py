"""Sound files as other programs write them: each is heard whole, or refused with its cause."""

import io
from pathlib import Path

import numpy as np
import pytest
import soundfile

import framework
from framework.data.processors.audio_io import read_audio, seconds_of

RATE = 16_000


def encoded(samples, kind, subtype=None, rate=RATE, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind, **options)
    return file.getvalue()


def hiss(seconds, rate=RATE):
    return 0.2 * np.random.default_rng(0).normal(size=int(seconds * rate))


def heard(content, rate=RATE, max_seconds=30, start=lambda _: 0):
    Path("sound").write_bytes(content)
    wave = read_audio(Path("sound"), rate, max_seconds, start)
    assert np.array_equal(wave, read_audio(content, rate, max_seconds, start))
    return wave


def tag(size):
    cover = b"\0image/png\0\3\0".ljust(size - 10, b"\1")
    return b"ID3\3\0\0" + bytes([0, size >> 14, 0, 0]) + b"APIC" + len(cover).to_bytes(4) + b"\0\0" + cover


@pytest.mark.parametrize(("rate", "channels"), [(RATE, 1), (8000, 2), (44_100, 1), (44_100, 2)])
def test_an_mp3_of_variable_rate_without_a_header_is_heard_whole(rate, channels):
    samples = np.concatenate([hiss(0.5, rate), 0.2 * np.sin(np.arange(3 * rate) / 8)])
    whole = encoded(
        np.stack([samples] * channels, 1), "MP3", None, rate, bitrate_mode="VARIABLE", compression_level=0.4
    )
    wave, expected = heard(whole[whole.index(whole[:2], whole.index(b"LAME")) :], rate), heard(whole, rate)
    # Only the header told of the encoder's delay.
    assert any(np.allclose(wave[delay:][: len(expected)], expected, atol=1e-4) for delay in (576, 1105))


@pytest.mark.parametrize("between", [b"", b"TAG".ljust(128, b"\xff") + tag(2**14)], ids=["plain", "tagged"])
def test_mp3s_that_were_joined_end_to_end_are_heard_whole(between):
    part = encoded(hiss(2), "MP3")
    assert len(heard(part + between + part)) / RATE == pytest.approx(4, abs=0.25)
    assert np.array_equal(heard(part + between), soundfile.read(io.BytesIO(part), dtype="float32")[0])
    with pytest.raises(ValueError, match="differ in sample rate"):
        seconds_of(part + between + encoded(hiss(1), "MP3", rate=44_100))


@pytest.mark.parametrize("kind", ["WAV", "AIFF", "FLAC", "OGG"])
def test_other_files_that_were_joined_are_refused(kind):
    part = encoded(hiss(1), kind)
    assert len(heard(part)) == RATE
    with pytest.raises(framework.DataError, match=r"joined end to end. Convert"):
        heard(part + encoded(hiss(1.5), kind))


def test_an_mp3_that_is_cut_short_is_refused_despite_its_cover_art():
    whole = tag(2**17) + encoded(hiss(4), "MP3")
    assert seconds_of(whole) == 4
    with pytest.raises(ValueError, match="cut short"):
        seconds_of(whole[:-5000])


def test_a_flac_that_does_not_state_its_length_is_not_called_damaged():
    content = bytearray(encoded(hiss(2), "FLAC"))
    content[22:42] = bytes(20)  # The number of samples and their checksum: 0 stands for unknown.
    with pytest.raises(ValueError, match=r"does not state its length.*Convert"):
        seconds_of(bytes(content))


@pytest.mark.parametrize("codec", ["GSM610", "G721_32"])
def test_the_codecs_of_telephones_are_read(codec):
    content = encoded(hiss(2), "WAV", codec)
    with soundfile.SoundFile(io.BytesIO(content)) as file:
        expected = file.read(file.frames, "float32")
    assert np.array_equal(heard(content), expected)
    assert np.array_equal(heard(content, max_seconds=1, start=lambda _: 100), expected[100 : RATE + 100])


def test_a_wav_whose_header_was_not_finished_is_not_cut():
    first, whole = encoded(hiss(1), "WAV"), encoded(hiss(3), "WAV")
    assert seconds_of(first + tag(2**17)) == seconds_of(first + bytes(2**17)) == 1
    with pytest.raises(ValueError, match="after the end that its header states"):
        seconds_of(first + whole[len(first) :])
