"""Ashraf et al. (ICMR 2015): a feed-forward network over sparsely sampled context windows."""
