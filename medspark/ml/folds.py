"""Cross-validation folds over the training examples."""

from collections import defaultdict

import numpy as np

from medspark.core.arrays import Array
from medspark.core.hashing import hash_to_uint64
from medspark.inputs.labels.targets import POSITIVE, Targets

NO_VALIDATION_FOLD = -1
_VALIDATION_FOLD_COUNT = 8


def assign_folds(targets: Targets, fold_count: int, seed: int) -> Array:
    """Return each example's fold index, (examples,).

    If the labels name at least two folds, those are used, and an example without one gets `NO_VALIDATION_FOLD`.
    Otherwise there are up to `fold_count` stratified folds that never split a group, and `seed` breaks ties.
    """
    fold_names = sorted({example.fold for example in targets.examples} - {""})
    if len(fold_names) > 1:
        indices_by_name = {fold: index for index, fold in enumerate(fold_names)}
        return np.array([indices_by_name.get(example.fold, NO_VALIDATION_FOLD) for example in targets.examples])
    return _assign_stratified_folds(targets, fold_count, seed)


def build_validation_mask(targets: Targets, seed: int) -> Array:
    """Return the mask (examples,) of the examples to hold out for early stopping.

    It selects an eighth of the groups, or none if that would leave an event without a positive to train on.
    """
    is_labelled = np.asarray(targets.label_matrix.any(axis=1))
    is_held_out = np.zeros(len(is_labelled), bool)
    is_held_out[is_labelled] = (
        _assign_stratified_folds(targets.select_examples(is_labelled), _VALIDATION_FOLD_COUNT, seed)
        == _VALIDATION_FOLD_COUNT - 1
    )
    return is_held_out & (targets.label_matrix[~is_held_out] == POSITIVE).any(axis=0).all()


def _assign_stratified_folds(targets: Targets, fold_count: int, seed: int) -> Array:
    indices_by_group: dict[str, list[int]] = defaultdict(list)
    for index, example in enumerate(targets.examples):
        indices_by_group[example.group].append(index)
    classes = np.column_stack([targets.label_matrix == POSITIVE, targets.background])
    class_counts = {group: classes[indices].sum(axis=0) for group, indices in indices_by_group.items()}
    fold_count = max(2, min(fold_count, int(np.count_nonzero(list(class_counts.values()), axis=0)[:-1].max())))
    class_weights = 1 / np.maximum(classes.sum(axis=0), 1)
    fold_class_counts = np.zeros((fold_count, classes.shape[1]))
    folds = np.zeros(len(targets.examples), np.int64)
    # Assign large groups of rare classes first, each to the fold with the fewest examples of its classes.
    for group in sorted(
        indices_by_group,
        key=lambda group: (-float(class_counts[group] @ class_weights), hash_to_uint64(seed, "fold", group)),
    ):
        fold = np.lexsort((fold_class_counts.sum(axis=1), fold_class_counts @ (class_counts[group] * class_weights)))[0]
        fold_class_counts[fold] += class_counts[group]
        folds[indices_by_group[group]] = fold
    return folds
