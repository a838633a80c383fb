"""Frames against a plain decode by PyAV, and files that must be refused."""

import io
import random
from pathlib import Path
from unittest import mock

import av
import numpy as np
import pytest
import soundfile
import torch

from framework.data.processors import video_io
from framework.data.processors.audio_io import Part
from framework.data.processors.video import VideoProcessor
from framework.data.processors.video_io import check_clip, read_frames, seconds_of, sound_track
from framework.errors import DataError
from tests.support.videos import decoded, write_video

_SCENE = np.random.default_rng(0).integers(0, 256, (8, 24, 3), np.uint8).repeat(4, 0).repeat(4, 1)
FRAMES = [_SCENE[:, number : number + 32].copy() for number in range(60)]  # No two are alike.
KEYS = {"g": "12", "sc_threshold": "0"}
B_FRAMES = {"x264-params": "keyint=12:scenecut=0:bframes=3:b-adapt=0"}
FILES = {
    "b_frames.mp4": {"options": B_FRAMES},
    "open_groups.mp4": {"options": {"x264-params": B_FRAMES["x264-params"] + ":open-gop=1"}},
    "hevc.mov": {"codec": "libx265", "options": {"x265-params": "keyint=12:log-level=none:pools=none"}},
    "late_start.mp4": {"times": range(5000, 11_000, 100), "options": B_FRAMES},
    "late_start.mkv": {"times": range(5000, 11_000, 100), "options": B_FRAMES},
    "fragments.mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov"}, "options": B_FRAMES},
    "with_longer_sound.mkv": {"sound": np.zeros(9 * 16_000), "options": B_FRAMES},
    "plain.webm": {"options": KEYS},
    "live.webm": {"muxer": {"live": "1"}, "options": KEYS},  # As browsers record: no length, count or index.
    "plain.avi": {"options": KEYS},
    "b_frames.avi": {"options": KEYS | {"bf": "2"}},
    "h264.avi": {"codec": "libx264", "options": B_FRAMES},
    "no_count.wmv": {"options": KEYS},
    "plain.gif": {},
}


def read(path, shares, *part):
    return [np.asarray(picture) for picture in read_frames(Part(Path(path), *part), shares)]


def numbers_of(found, frames):
    return [next(n for n, frame in enumerate(frames) if np.array_equal(frame, own)) for own in found]


@pytest.mark.parametrize("name", FILES)
def test_frames_are_those_of_a_plain_decode(name):
    frames, _ = decoded(path := write_video(name, FRAMES, **FILES[name]))
    assert len(frames) == 60
    assert seconds_of(Part(path)) == pytest.approx(6, abs=0.01)
    for wanted in (range(60), [0, 59], [3, 3, 11, 12, 35, 58], *([number] for number in range(9, 27))):
        assert numbers_of(read(path, [(number + 0.5) / 60 for number in wanted]), frames) == list(wanted)
    assert numbers_of(read(path, [0.02, 0.52, 0.98], 2.0, 2.0), frames) == [20, 30, 39]
    check_clip(Part(path.read_bytes()))


@pytest.mark.parametrize("name", ["b_frames.mp4", "late_start.mkv", "plain.webm", "plain.avi"])
def test_only_the_frames_after_a_key_frame_are_decoded(name):
    path = write_video(name, FRAMES * 4, **FILES[name] | {"times": None})
    with mock.patch.object(video_io, "_Shown", wraps=video_io._Shown) as counted:
        read(path, [0.11, 0.51, 0.91])
    assert counted.call_count <= 3 * 6


@pytest.mark.parametrize("name", ["varying.mp4", "varying.webm", "varying.gif"])
def test_a_varying_rate_is_sampled_by_time(name):
    times = [*range(0, 1000, 20), *range(1000, 11_000, 1000)]
    frames, _ = decoded(path := write_video(name, FRAMES, times=times, options=B_FRAMES if "mp4" in name else None))
    moments = np.array([0.51, 1.5, 4.5, 9.5])
    assert numbers_of(read(path, moments / seconds_of(Part(path))), frames) == [25, 50, 53, 58]


def test_a_video_that_was_trimmed_without_encoding_begins_at_its_cut():
    frames, _ = decoded(path := write_video("cut.mp4", FRAMES, times=range(-500, 5500, 100), options=B_FRAMES))
    assert len(frames) == 55
    assert numbers_of(read(path, (np.arange(55) + 0.5) / 55), frames) == list(range(55))


@pytest.mark.parametrize(("degrees", "mirrored"), [(90, False), (-90, False), (180, False), (0, True), (90, True)])
def test_a_phones_rotation_is_applied(degrees, mirrored):
    wide = [np.tile(frame, (1, 2, 1)) * (np.arange(64) < 48)[:, None] for frame in FRAMES[:3]]
    path = write_video("phone.mov", wide, turn={"degrees": degrees, "hflip": mirrored})
    expected = np.rot90(decoded(path)[0][0], degrees // 90)  # FFmpeg counts anticlockwise, and then mirrors.
    assert np.array_equal(read(path, [0])[0], expected[:, ::-1] if mirrored else expected)


def test_training_draws_rising_moments_and_one_augmentation():
    path, plain = write_video("clip.mp4", FRAMES), {"size": 32, "mean": [0] * 3, "std": [1] * 3}
    frames = [torch.from_numpy(frame).permute(2, 0, 1) for frame in decoded(path)[0]]

    def numbers(processor, video, training):
        found = (processor(video, training)["video"] * 255).round().byte()
        return numbers_of(found, frames)

    processor = VideoProcessor(6, **plain)
    assert numbers(processor, path, False) == [5, 15, 25, 35, 45, 55]
    assert numbers(processor, (path, 1.2, 2.4), False) == [13, 15, 17, 19, 21, 23]
    drawn = {tuple(numbers(processor, path, True)) for _ in range(5)}
    assert len(drawn) > 1
    assert all([number // 10 for number in own] == list(range(6)) for own in drawn)
    still = write_video("still.gif", FRAMES[:1])
    steps = ["RandomResizedCrop", {"ColorJitter": {"hue": 0.4}}, lambda pixels: pixels.roll(random.randrange(32), 2)]
    first, second = (VideoProcessor(6, 16, steps)(still, True)["video"] for _ in range(2))
    assert first.shape == (6, 3, 16, 16)
    assert (first == first[0]).all()
    assert not first.equal(second)


@pytest.mark.parametrize("name", ["plain.mp4", "indexed.mp4", "plain.webm", "plain.avi", "plain.gif", "plain.wmv"])
def test_a_cut_file_is_refused(name):
    content = write_video(name, FRAMES, muxer={"movflags": "faststart"} if "indexed" in name else None).read_bytes()
    for length in (len(content) // 2, len(content) - 200):
        with pytest.raises(ValueError, match="cut short"):
            check_clip(Part(content[:length]))


def test_a_playlist_opens_nothing(server):
    real = write_video("real.mp4", FRAMES).absolute()
    url = server.offer("real.mp4", real.read_bytes())[0]
    hls = "#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\n{}\n#EXT-X-ENDLIST\n"
    for text in ("ffconcat version 1.0\nfile real.mp4\n", hls.format(real), hls.format(url)):
        Path("list.mp4").write_text(text)
        for video in (Path("list.mp4"), text.encode()):
            with mock.patch.object(av, "open") as ffmpeg, pytest.raises(ValueError, match="it is no MP4"):
                check_clip(Part(video))
            assert not ffmpeg.called
    for name in (url, f"concat:{real}"):
        with pytest.raises(DataError, match="No such file"):
            VideoProcessor()(name)


def test_what_is_past_a_limit_or_no_video_is_refused():
    wide = write_video("wide.avi", FRAMES[:1], codec="mpeg4").read_bytes()
    long = write_video("long.webm", FRAMES[:2], times=[0, 5 * 3600_000], muxer={"live": "1"})
    with av.open(sound := io.BytesIO(), "w", format="mp4") as container:
        track, frame = (
            container.add_stream("aac", 8000),
            av.AudioFrame.from_ndarray(np.zeros((2, 4096), np.float32), "fltp"),
        )
        frame.sample_rate = 8000
        container.mux([*track.encode(frame), *track.encode()])
    gif = write_video("plain.gif", FRAMES[:1]).read_bytes()
    causes = {
        "limit of 4,096 x 4,096": Part(gif[:6] + (30_000).to_bytes(2, "little") * 2 + gif[10:]),
        "limit of 4 hours": Part(long),
        "no video stream": Part(sound.getvalue()),
        "it is empty": Part(b""),
        "it lasts 0.1 seconds, and a row names a part up to second 3": Part(wide, 0, 3),
    }
    for cause, clip in causes.items():
        with pytest.raises(ValueError, match=cause):
            check_clip(clip)


def test_an_upload_gets_a_limited_amount_of_decoding(monkeypatch):
    path = write_video("plain.gif", FRAMES)
    monkeypatch.setattr(video_io, "_MOST_DECODED", 50 * 32 * 32)
    check_clip(Part(path))
    with pytest.raises(ValueError, match="too long to decode"):
        check_clip(Part(path.read_bytes()))


def test_the_sound_track_of_a_part():
    times = np.arange(6 * 16_000) / 16_000
    path = write_video("tones.mp4", FRAMES, sound=0.5 * np.sin(2 * np.pi * times * 200 * (1 + times.astype(int))))
    for second in (0, 4):
        samples, rate = soundfile.read(io.BytesIO(sound_track(Part(path, second, 1))))
        assert (len(samples), np.abs(np.fft.rfft(samples)).argmax()) == (rate, 200 * (1 + second))
    with pytest.raises(ValueError, match="no sound track"):
        check_clip(Part(write_video("silent.mp4", FRAMES[:2])), needs_sound=True)
