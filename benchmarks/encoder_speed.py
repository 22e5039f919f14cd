"""Compare the speed of Whisper embeddings with a direct transformers call, on the same waveforms and threads."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import transformers
from timing import PeerComparison, load_waveform, time_call

from medspark.features.encoders import load_encoder
from medspark.features.encoders.embedder import embed_blocks
from medspark.features.layout import SAMPLE_RATE

ENCODER_NAME, VIDEO_COUNT = "openai/whisper-tiny", 40


def compare_encoders(videos: Path) -> Iterator[PeerComparison]:
    waveforms, encoder = (
        [load_waveform(path, SAMPLE_RATE) for path in sorted(videos.iterdir())[:VIDEO_COUNT]],
        load_encoder(ENCODER_NAME, 0),
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    network = transformers.AutoModel.from_pretrained(ENCODER_NAME).encoder.to(device)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(ENCODER_NAME)

    @torch.inference_mode()
    def embed_with_transformers() -> None:
        for waveform in waveforms:
            windows = np.split(waveform, range(extractor.n_samples, len(waveform), extractor.n_samples))
            inputs = extractor(windows, sampling_rate=SAMPLE_RATE, return_tensors="pt")["input_features"]
            network(inputs.to(device)).last_hidden_state.cpu()

    medspark_s, _ = time_call(lambda: [embed_blocks(encoder, [waveform]) for waveform in waveforms])
    yield PeerComparison(
        stage=f"embeddings, {len(waveforms)} videos",
        peer="transformers",
        peer_s=time_call(embed_with_transformers)[0],
        medspark_s=medspark_s,
        agreement="half the layers, no padding",
    )
