"""The i-vector system that Ashraf et al. compare with."""
