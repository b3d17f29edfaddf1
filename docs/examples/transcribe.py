import io
from collections.abc import Iterator
from threading import Thread

import soundfile
from scipy.signal import resample_poly
from transformers import AutoProcessor, TextIteratorStreamer, WhisperForConditionalGeneration

import tercet

processor = AutoProcessor.from_pretrained("openai/whisper-tiny")
model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")


def blocks(audio):
    """Yields 30 s at a time, at 16 kHz, which is what Whisper hears."""
    try:
        sound = soundfile.SoundFile(io.BytesIO(audio))
        for block in sound.blocks(30 * sound.samplerate, always_2d=True):
            yield resample_poly(block.mean(axis=1), 16000, sound.samplerate)
    except soundfile.LibsndfileError as error:
        raise tercet.InferenceError(f"'audio' is not readable: {error.error_string}") from None


def infer(audio: bytes, language: str = "en") -> Iterator[str]:
    """Streams the words of a WAV, FLAC, Ogg or MP3 file as they are recognized."""
    for samples in blocks(audio):
        features = processor(samples, sampling_rate=16000, return_tensors="pt")
        words = TextIteratorStreamer(processor.tokenizer, skip_special_tokens=True)
        options = {"streamer": words, "language": language, "force_unique_generate_call": True}
        Thread(target=model.generate, kwargs={**features, **options}).start()
        yield from filter(None, words)
