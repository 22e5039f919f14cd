"""Train a model from labels: embed, resolve the dataset, pretrain, cross-fit, calibrate and evaluate."""
