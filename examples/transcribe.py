"""Turns a sound file into text with Whisper, whose encoder and decoding loop are one jax.jit on the NPU."""

import argparse
import os
import sys
import time

import av
import jax
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers import WhisperFeatureExtractor

import jax_npu
from models import whisper
from sound import RATE, may_be_speech, pieces, read
from takeover import Takeover


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def transcribe(path: str, language: str | None) -> None:
    try:
        sound, losses = read(path)
    except (av.FFmpegError, ValueError) as error:
        sys.exit(f"error: {path} is not audio, or is damaged ({getattr(error, 'strerror', error)})")
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    for loss in losses:
        note(f"{path}: {loss}.")
    audible = [*filter(may_be_speech, pieces(sound))]
    if not audible:
        note(f"{path} is {'silent' if len(sound) else 'empty'}.")
        return

    note(f"Loading {whisper.NAME}...")
    npu = jax.devices("npu")[0]
    try:
        rules = jax.device_put(whisper.load_rules(language), npu)
        tokenizer = Tokenizer.from_file(hf_hub_download(whisper.NAME, "tokenizer.json"))
        encoder, decoder = jax.device_put((whisper.load(), whisper.load_decoder()), npu)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load {whisper.NAME}: {str(error).splitlines()[0]}")

    note("Compiling and transcribing...")
    listen, spectrogram, began = jax.jit(whisper.transcribe), WhisperFeatureExtractor(), time.perf_counter()
    takeover = Takeover()
    for piece in audible:
        mel = spectrogram(piece, sampling_rate=RATE, return_tensors="np").input_features
        with takeover.watching():
            tokens = np.asarray(listen(encoder, decoder, rules, mel))
        # From END on, tokens are not text.
        print(tokenizer.decode(tokens[tokens < whisper.END].tolist()).strip(), flush=True)
    seconds = time.perf_counter() - began
    note(f"[{len(sound) / RATE:.1f} s of sound in {seconds:.1f} s, with compiling, on {npu.device_kind}]")
    if takeover.is_on_the_host:  # Otherwise short files would never get to the NPU.
        note("Finishing the compile, so that the next run starts on the NPU. Ctrl-C skips this.")
        jax_npu.wait_for_compiles()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", help="a sound file, such as WAV, MP3, FLAC or M4A")
    parser.add_argument("--language", help="its code, such as en or fr (default: detected)")
    args = parser.parse_args(argv)
    sys.stdout.reconfigure(encoding="utf-8")  # Windows would write a file or a pipe in its old code page.
    try:
        transcribe(os.path.expanduser(args.audio), args.language)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
