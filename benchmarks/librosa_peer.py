"""The baseline for `medspark index`: compute the same descriptors and pitch with librosa, in one process per core.

    python benchmarks/librosa_peer.py DIRECTORY

It does not detect music, and writes no output.
"""

import os
import sys
from multiprocessing import Pool
from pathlib import Path

SAMPLE_RATE = 16_000


def extract_features(path: Path) -> None:
    import av
    import librosa
    import numpy as np

    with av.open(str(path)) as container:
        for stream in container.streams.video:
            stream.discard = av.stream.Discard.all
        frames = list(container.decode(audio=0))
    first_frame = frames[0]
    samples = np.concatenate([frame.to_ndarray() for frame in frames], axis=1, dtype=np.float32)
    channels = samples if first_frame.format.is_planar else samples.reshape(-1, first_frame.layout.nb_channels).T
    waveform = librosa.resample(channels.mean(axis=0), orig_sr=first_frame.rate, target_sr=SAMPLE_RATE)
    magnitudes = np.abs(librosa.stft(waveform, n_fft=512, hop_length=160, win_length=400, window="hamming"))
    decibels = librosa.power_to_db(librosa.feature.melspectrogram(S=magnitudes**2, sr=SAMPLE_RATE, n_mels=100))
    mfccs = librosa.feature.mfcc(S=decibels)
    for order in (1, 2):
        librosa.feature.delta(mfccs[:13], order=order, mode="nearest")
    for compute_descriptor in (librosa.feature.spectral_centroid, librosa.feature.spectral_rolloff):
        compute_descriptor(S=magnitudes, sr=SAMPLE_RATE)
    librosa.onset.onset_strength(S=decibels)
    librosa.feature.rms(y=waveform, frame_length=400, hop_length=160)
    librosa.feature.zero_crossing_rate(waveform, frame_length=400, hop_length=160)
    librosa.yin(waveform, sr=SAMPLE_RATE, fmin=63, fmax=2000, frame_length=512, hop_length=160)


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    paths = sorted(Path(sys.argv[1]).iterdir(), key=lambda path: -path.stat().st_size)
    with Pool() as pool:
        pool.map(extract_features, paths, chunksize=1)
