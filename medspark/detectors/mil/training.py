"""Train the ensembles of every fold, on one rank's shard of the examples."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from medspark.core.arrays import Array, Arrays, add_key_prefix
from medspark.detectors.fold_training import ExampleBuffer, build_held_out_mask, train_folds
from medspark.detectors.mil.network import STRIDE, TEMPERATURE, Bags, MilEnsemble, build_bags
from medspark.detectors.mil.settings import Settings
from medspark.features.context.layout import LEVEL_COLUMNS, LOCAL_CONTRAST_COLUMNS
from medspark.inputs.labels.targets import NEGATIVE, POSITIVE, Targets
from medspark.ml.layers import MASKED_LOGIT, KeyedNoise, export_layers, make_generator, select_rows
from medspark.ml.partitioned_dataset import ProcessGroup, Shard
from medspark.ml.shard_loader import ShardLoader
from medspark.ml.training_loop import Chunk, count_over_ranks, sum_over_ranks, train_module

_MIN_EPOCHS = 8
_RANKING_WEIGHT = 2  # of the loss term that ranks the events of a video
_LEVEL_SHIFT_STD = 0.7  # of a video's random level offset, in standard deviations of the inputs
_LOCAL_CONTRAST_DROPOUT = 0.5  # the fraction of videos whose LOCAL_CONTRAST_COLUMNS are zeroed
_RECORDING_SHIFT_STD = 0.2  # of the random offset that simulates another recording, in standard deviations
_COVARIANCE_ROW_COUNT = 12  # from each video
_TILE_ROW_COUNT, _TILE_COUNTS_BY_LABEL = 60 // STRIDE, {POSITIVE: 16, NEGATIVE: 4}
_MAX_ROW_COUNT = _TILE_ROW_COUNT * sum(_TILE_COUNTS_BY_LABEL.values())
_SEGMENTS_PER_HOUR, _MAX_EPOCH_PERIOD = 7200, 4


class _VideoBuffer(ExampleBuffer):
    """A buffer of examples that is read by video."""

    def __init__(self, device: str, blocks: Sequence[Arrays]) -> None:
        super().__init__(blocks)
        self.tensor = torch.from_numpy(self.rows).to(device)

    def get_row_indices(self, video_index: int, phase: int) -> Array:
        """Return the indices of one row in every `STRIDE` of the video, starting at offset `phase`."""
        return np.arange(
            self.starts[video_index] + min(phase, self.lengths[video_index] - 1), self.ends[video_index], STRIDE
        )


@torch.no_grad()
def _select_top_scoring_tiles(ensemble: MilEnsemble, videos: _VideoBuffer, row_indices: Array, labels: Array) -> Array:
    """Return the `row_indices` of a long video's ten highest-scoring minutes, which have nearly all of its gradient.

    Most tiles are selected by the scores of the events that are positive in `labels`, and the rest by the negative.
    """
    tile_maxima = []
    for batch_indices in np.split(row_indices, range(_MAX_ROW_COUNT, len(row_indices), _MAX_ROW_COUNT)):
        rows, bags = _build_batch(videos, [batch_indices], ensemble.context_radius)
        log_odds = ensemble.score_segments(rows, bags)[:, : len(batch_indices)]
        tile_maxima.append(nn.functional.max_pool1d(log_odds.mean(dim=0).T, _TILE_ROW_COUNT, ceil_mode=True))
    tile_scores, tiles = torch.cat(tile_maxima, dim=1).cpu().numpy(), set()
    for label, tile_count in _TILE_COUNTS_BY_LABEL.items():
        if (labels == label).any():
            tiles.update(np.argsort(-tile_scores[labels == label].max(axis=0))[:tile_count].tolist())
    return np.concatenate(
        [row_indices[tile * _TILE_ROW_COUNT : (tile + 1) * _TILE_ROW_COUNT] for tile in sorted(tiles)]
    )


def _build_batch(videos: _VideoBuffer, indices_by_video: Sequence[Array], context_radius: int) -> tuple[Tensor, Bags]:
    """Return the videos' rows in single precision, and their layout. Padding is masked, so it repeats row 0."""
    padding = np.zeros(context_radius, int)
    rows = select_rows(
        videos.tensor, np.concatenate([chunk for indices in indices_by_video for chunk in (indices, padding)])
    )
    return rows.float(), build_bags(
        np.array([len(indices) for indices in indices_by_video]), context_radius, str(rows.device)
    )


def train_ensembles(
    shard: Shard[Arrays], group: ProcessGroup, folds: Sequence[Targets], settings: Settings, seed: int
) -> list[Arrays]:
    """Return the arrays of a trained ensemble for each of `folds`. `shard` holds blocks from `pack_examples`."""
    loader = ShardLoader(shard, group, partial(_VideoBuffer, group.device), settings.memory_mb, seed)
    train_fold = partial(_train_fold, loader, _compute_covariance_root(loader, group), settings, seed, group)
    return train_folds(train_fold, folds, name="mil", progress_description="Training the mil networks")


def _compute_covariance_root(loader: ShardLoader[_VideoBuffer], group: ProcessGroup) -> Tensor:
    """Return R (inputs, inputs), such that white noise times R has the covariance of the segments of all ranks."""
    widths_by_rank = np.zeros(group.size)  # a rank with no examples gets the width from the others
    widths_by_rank[group.rank] = max(videos.rows.shape[1] for videos in loader.iter_buffers(0))
    width = int(sum_over_ranks(widths_by_rank, group).max())
    products, row_count = np.zeros((width, width)), 0
    for videos in loader.iter_buffers(0):
        for start, end in zip(videos.starts, videos.ends, strict=True):
            rows = videos.rows[start : end : max((end - start) // _COVARIANCE_ROW_COUNT, 1)].astype(np.float32)
            products, row_count = products + rows.T @ rows, row_count + len(rows)
    covariance = sum_over_ranks(products, group) / max(count_over_ranks(row_count, group), 1)
    return torch.from_numpy(np.linalg.cholesky(covariance + 1e-2 * np.eye(width)).T).float().to(group.device)


def _train_fold(
    loader: ShardLoader[_VideoBuffer],
    covariance_root: Tensor,
    settings: Settings,
    seed: int,
    group: ProcessGroup,
    targets: Targets,
    *,
    name: str,
    progress_description: str,
) -> Arrays:
    generator, noise = make_generator(seed, "mil"), KeyedNoise(seed, group.device)
    module = MilEnsemble(len(covariance_root), len(targets.events), settings, generator)
    label_terms, keys = _build_label_terms(targets.label_matrix).to(group.device), targets.keys
    is_held_out = build_held_out_mask(targets, settings, seed)
    is_training = targets.label_matrix.any(axis=1) & ~is_held_out

    def compute_batch_loss(
        videos: _VideoBuffer, video_indices: Array, batch_indices: Array, noise_keys: Array
    ) -> Tensor:
        examples, phases = videos.examples[video_indices[batch_indices]], (noise_keys % np.uint64(STRIDE)).tolist()
        indices_by_video = [
            row_indices
            if len(row_indices) <= _MAX_ROW_COUNT
            else _select_top_scoring_tiles(module, videos, row_indices, targets.label_matrix[example])
            for row_indices, example in zip(
                map(videos.get_row_indices, video_indices[batch_indices], phases, strict=True), examples, strict=True
            )
        ]
        rows, bags = _build_batch(videos, indices_by_video, module.context_radius)
        dropout = None
        if module.training:
            dropout, shifts = _draw_perturbations(
                noise, noise_keys // np.uint64(STRIDE), module, covariance_root, settings
            )
            rows += shifts.index_select(0, bags.video_indices)
        return _compute_loss(module(rows, bags, dropout), select_rows(label_terms, examples))

    def iter_chunks(example_mask: Array, epoch: int = 0) -> Iterator[Chunk]:
        for videos in loader.iter_buffers(epoch):
            # A video of several hours is used in only some epochs, so it costs about as much as one of an hour.
            period = np.minimum(-(-videos.lengths // _SEGMENTS_PER_HOUR), _MAX_EPOCH_PERIOD)
            video_indices = np.flatnonzero(example_mask[videos.examples] & (epoch % period == 0))
            yield Chunk(
                keys=keys[videos.examples[video_indices]], loss=partial(compute_batch_loss, videos, video_indices)
            )

    # Count all examples, so that a fold trains for as many epochs as the final fit.
    optimiser_settings = settings.limit_epochs(len(is_training), _MIN_EPOCHS)
    train_module(
        name,
        module,
        partial(iter_chunks, is_training),
        partial(iter_chunks, is_held_out),
        optimiser_settings,
        group,
        seed,
        progress_description=progress_description,
    )
    return {"temperature": np.array(TEMPERATURE), **add_key_prefix("0", export_layers(module.children()))}


def _draw_perturbations(
    noise: KeyedNoise, keys: Array, ensemble: MilEnsemble, covariance_root: Tensor, settings: Settings
) -> tuple[Tensor, Tensor]:
    """Return the videos' dropout for `MilEnsemble.score_segments`, and the shifts (videos, inputs) of their rows."""
    widths = [settings.networks * sum(ensemble.layer_input_widths), len(covariance_root), 2]
    dropout_noise, recording_noise, contrast_noise = noise(keys, sum(widths)).split(widths, 1)
    # A video has one dropout mask, because its segments are too similar for separate masks to regularise.
    is_kept = (dropout_noise >= settings.dropout).view(len(keys), settings.networks, -1).transpose(0, 1)
    dropout = is_kept / (1 - settings.dropout)
    shifts = (_RECORDING_SHIFT_STD * 12**0.5 * (recording_noise - 0.5)) @ covariance_root
    # An event that is learned from clean clips must be detected at any level and against any background.
    shifts[:, LEVEL_COLUMNS] += _LEVEL_SHIFT_STD * 12**0.5 * (contrast_noise[:, :1] - 0.5)
    dropout[:, :, LOCAL_CONTRAST_COLUMNS] *= contrast_noise[:, 1:] >= _LOCAL_CONTRAST_DROPOUT
    return dropout, shifts


def _build_label_terms(label_matrix: Array) -> Tensor:
    """Return the label-dependent factors of `_compute_loss`, as (examples, 4, events)."""
    positive, negative = label_matrix == POSITIVE, label_matrix == NEGATIVE
    is_background = np.broadcast_to(~positive.any(axis=1, keepdims=True), positive.shape)
    terms = [-label_matrix, _RANKING_WEIGHT * positive, _RANKING_WEIGHT * is_background, MASKED_LOGIT * ~negative]
    return torch.from_numpy(np.stack(terms, axis=1, dtype=np.float32))


def _compute_loss(log_odds: Tensor, label_terms: Tensor) -> Tensor:
    """Return the summed loss of log-odds (networks, videos, events).

    The binary term is each event's logistic loss. The ranking term is a softmax loss of each positive event against the
    video's negative events and a "no event" class of log-odds 0. That class is the target of a video with no positive.
    """
    signs, positive_weights, background_weights, negative_mask = label_terms.unbind(1)
    negative_log_odds = nn.functional.pad(log_odds + negative_mask, (0, 1)).logsumexp(dim=2, keepdim=True)
    binary = nn.functional.softplus(signs * log_odds) * signs.abs()
    ranking = nn.functional.softplus(negative_log_odds - log_odds) * positive_weights
    return (binary + ranking).sum() + (negative_log_odds * background_weights[:, :1]).sum()
