"""`make transcribe`, with one layer of Whisper. `make test-models` runs all, and compares with Transformers."""

import io
import os
import subprocess
from difflib import SequenceMatcher

import av
import jax
import numpy as np
import pytest
import transformers
from huggingface_hub import hf_hub_download
from scipy.io import wavfile
from tokenizers import Tokenizer

import jax_npu
import transcribe
from models import whisper
from support import counting, normal, on_cpu, on_npu

IS_WHOLE = bool(os.environ.get("JAX_NPU_TEST_WHOLE_MODELS"))
SPEECH = "Today the weather is fine, and we are going to the market to buy some bread and apples."

pytestmark = pytest.mark.usefixtures("cost_model")


def tone(seconds, rate):
    return (0.5 * np.sin(2 * np.pi * 440 * np.arange(seconds * rate) / rate)).astype(np.float32)


@pytest.mark.emulator
def test_the_loop_runs_on_the_device_and_copies_little():
    encoder, decoder = whisper.load(), whisper.load_decoder()
    if not IS_WHOLE:
        encoder, decoder = (part | {"layers": {"0": part["layers"]["0"]}} for part in (encoder, decoder))
    rules = whisper.load_rules()
    rules[:, whisper.END] = False
    arguments = encoder, decoder, rules, normal(1, 80, 3000 if IS_WHOLE else 600, scale=0.3)
    placed, listen, counts = on_npu(arguments), jax.jit(whisper.transcribe), []
    assert jax_npu.explain(whisper.transcribe, *placed, 8).to_dict()["offloaded_flops_fraction"] == 1
    for limit in (8, 8, 24):
        with counting() as grown:
            tokens = np.asarray(listen(*placed, limit))
        counts.append(grown)
    _, short, long = counts
    assert not any(grown["host_fallbacks"] for grown in counts) and not long["device_compiles"]
    assert long["region_calls"] - short["region_calls"] == 16
    assert (long["bytes_copied"] - short["bytes_copied"]) / 16 <= 500_000
    np.testing.assert_array_equal(tokens, on_cpu(whisper.transcribe, *arguments, 24))


@pytest.mark.parametrize(("rate", "channels"), [(16_000, 1), (8_000, 1), (44_100, 2)])
def test_any_rate_becomes_mono_at_16_khz(rate, channels, tmp_path):
    samples = np.zeros((rate, channels), np.int16)
    samples[:, -1] = tone(1, rate) * 32767
    wavfile.write(tmp_path / "a.wav", rate, samples)
    sound, _ = transcribe.read(str(tmp_path / "a.wav"))
    assert (sound.shape, sound.dtype) == ((16_000,), np.float32)
    assert np.corrcoef(sound, tone(1, 16_000))[0, 1] > 0.999 and 0.2 < sound.max() < 0.6


def encoded(path, codec, rate=48_000, layout="mono"):
    """Writes a second of the tone, and returns the file's bytes."""
    frame = av.AudioFrame.from_ndarray(tone(1, rate)[None], format="flt", layout="mono")
    frame.sample_rate = rate
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate, layout=layout)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path.read_bytes()


def pitch_of(sound):
    return np.abs(np.fft.rfft(sound, 16_000)).argmax()


@pytest.mark.parametrize(("suffix", "codec"), [("mp3", "mp3"), ("flac", "flac"), ("m4a", "aac")])
def test_other_formats(suffix, codec, tmp_path):
    encoded(path := tmp_path / f"a.{suffix}", codec)
    assert pitch_of(transcribe.read(str(path))[0]) == 440


@pytest.mark.parametrize("second", [(48_000, "mono"), (24_000, "stereo")])
@pytest.mark.parametrize(("suffix", "codec"), [("mp3", "mp3"), ("aac", "aac")])
def test_two_joined_files_are_read_whole_even_if_the_rate_changes(suffix, codec, second, tmp_path):
    path = tmp_path / f"a.{suffix}"
    path.write_bytes(encoded(path, codec) + encoded(path, codec, *second))
    sound, _ = transcribe.read(str(path))
    assert 1.9 < len(sound) / 16_000 < 2.3 and pitch_of(sound) == pitch_of(sound[-16_000:]) == 440


@pytest.mark.parametrize(("suffix", "codec"), [("mp3", "mp3"), ("m4a", "aac")])
def test_a_damaged_packet_is_left_out_with_a_word(suffix, codec, tmp_path, monkeypatch, capsys):
    content = bytearray(encoded(path := tmp_path / f"a.{suffix}", codec))
    middle = len(content) // 2
    content[middle : middle + 400] = b"\xfe" * 400
    path.write_bytes(content)
    assert 0.7 < len(transcribe.read(str(path))[0]) / 16_000 < 1.1
    monkeypatch.setattr(transcribe, "may_be_speech", lambda _: False)
    transcribe.main([str(path)])
    assert "damaged packet" in capsys.readouterr().err


def test_a_file_that_ffmpeg_gives_up_on_is_read_up_to_there_with_a_word(tmp_path):
    path = tmp_path / "a.ogg"
    path.write_bytes(encoded(path, "libopus") * 2 + encoded(path, "libopus", layout="stereo"))
    sound, (loss,) = transcribe.read(str(path))
    assert 1.9 < len(sound) / 16_000 < 2.1 and "cannot read beyond 2.0 s" in loss


@pytest.mark.parametrize("level", [0.001, 0.03])
@pytest.mark.parametrize("room", ["hiss", "rumble", "hum"])
def test_a_rooms_noise_is_no_speech_but_a_quiet_word_in_it_is(room, level):
    hiss, hum = normal(160_000), np.sin(2 * np.pi * 50 * np.arange(160_000) / 16_000)
    rumble = np.fft.irfft(np.fft.rfft(hiss) / np.arange(20, 80_021))
    noise = level * {"hiss": hiss, "rumble": rumble / rumble.std(), "hum": hum + hiss / 10}[room]
    noise[40_000] = 1  # A click.
    assert not transcribe.may_be_speech(noise)
    noise[80_000:84_800] += 4 * level * tone(1, 16_000)[:4800]
    assert transcribe.may_be_speech(noise)


def test_text_is_utf_8_when_it_is_redirected(tmp_path, monkeypatch):
    tokenizer = Tokenizer.from_file(hf_hub_download(whisper.NAME, "tokenizer.json"))
    monkeypatch.setattr(whisper, "transcribe", lambda *_: np.int32(tokenizer.encode("Ça va, 世界").ids))
    monkeypatch.setattr("sys.stdout", stdout := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    wavfile.write(tmp_path / "a.wav", 8000, tone(1, 8000))
    transcribe.main([str(tmp_path / "a.wav")])
    assert stdout.buffer.getvalue().decode().strip() == "Ça va, 世界"


def test_a_long_recording_is_cut_at_pauses():
    sound = tone(70, 16_000)
    sound[27 * 16_000 : 28 * 16_000] = 0
    pieces = list(transcribe.pieces(sound))
    assert len(pieces) == 3 and max(map(len, pieces)) <= 30 * 16_000 and 27 < len(pieces[0]) / 16_000 < 28
    np.testing.assert_array_equal(np.concatenate(pieces), sound)


def test_each_audible_piece_gives_a_line(tmp_path, monkeypatch, capsys):
    hello = np.int32([whisper.START, 50259, 50359, 50363, 2425, whisper.END])
    monkeypatch.setattr(whisper, "transcribe", lambda *_: hello)
    wavfile.write(tmp_path / "a.wav", 8000, np.concatenate([tone(40, 8000), np.zeros(50 * 8000, np.float32)]))
    transcribe.main([str(tmp_path / "a.wav")])
    assert capsys.readouterr().out == "Hello\nHello\n"


@pytest.mark.parametrize(("samples", "word"), [(0, "empty"), (16_000, "silent")])
def test_no_sound_gives_no_text(samples, word, tmp_path, capsys):
    wavfile.write(tmp_path / "a.wav", 16_000, np.zeros(samples, np.int16))
    transcribe.main([str(tmp_path / "a.wav")])
    assert capsys.readouterr() == ("", f"{tmp_path / 'a.wav'} is {word}.\n")


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("missing.wav", None, "No such file"),
        ("text.wav", b"Not a sound.\n" * 99, "is not audio"),
        ("notes.txt", b"Not a sound.\n" * 99, "is not audio"),
        ("picture.pgm", b"P5 2 2 255 abcd", "is not audio"),
        ("nothing.wav", b"", "is not audio"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_line(name, contents, message, tmp_path):
    if contents is not None:
        (tmp_path / name).write_bytes(contents)
    with pytest.raises(SystemExit, match=f"^error: .*{name}.*{message}.*$"):
        transcribe.main([str(tmp_path / name)])


def test_a_language_can_be_chosen():
    assert np.flatnonzero(whisper.load_rules("fr")[0]).tolist() == [50265]
    with pytest.raises(ValueError, match="no language 'french'"):
        whisper.load_rules("french")


class TestWholeModel:
    __test__ = IS_WHOLE

    @pytest.mark.parametrize("device", ["emulator", "emulator-fp16"])
    @pytest.mark.parametrize(("repeats", "lines"), [(1, 1), (6, 2)], ids=["short", "over-30-s"])
    def test_the_transcript_equals_transformers(self, device, repeats, lines, tmp_path, monkeypatch, capsys):
        monkeypatch.setenv("JAX_NPU_DEVICE", device)
        path = str(tmp_path / "talk.wav")
        subprocess.run(["espeak-ng", "-s", "140", "-w", path, " ".join([SPEECH] * repeats)], check=True)
        with counting() as grown:
            transcribe.main([path])
        actual = capsys.readouterr().out.splitlines()
        assert grown["host_fallbacks"] == 0 and grown["region_calls"] > 16 * repeats

        processor = transformers.WhisperProcessor.from_pretrained(whisper.NAME)
        model = transformers.WhisperForConditionalGeneration.from_pretrained(whisper.NAME)
        expected = []
        for piece in transcribe.pieces(transcribe.read(path)[0]):
            tokens = model.generate(**processor(piece, sampling_rate=16_000, return_tensors="pt"))
            expected.append(processor.decode(tokens[0], skip_special_tokens=True).strip())
        assert len(actual) == lines and all("market" in line for line in actual)
        if device == "emulator":
            assert actual == expected
        else:  # Half precision may settle a near tie between two words the other way.
            assert SequenceMatcher(None, " ".join(actual), " ".join(expected), autojunk=False).ratio() > 0.9
