from medspark.detectors.fold_training import train_folds


def test_train_folds_numbers_checkpoint_name_and_progress_description():
    calls = train_folds(
        lambda targets, name, progress_description: (targets, name, progress_description),
        "ab",
        name="mil",
        progress_description="Training",
    )
    assert calls == [("a", "mil-1-of-2", "Training (fit 1 of 2)"), ("b", "mil-2-of-2", "Training (fit 2 of 2)")]
