"""Small Hugging Face checkpoints with random weights."""

import torch
import transformers


def save_tiny_ast(directory, seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.ASTModel(transformers.ASTConfig(**sizes, max_length=256)).save_pretrained(directory)
    transformers.ASTFeatureExtractor(max_length=256).save_pretrained(directory)
    return str(directory)
