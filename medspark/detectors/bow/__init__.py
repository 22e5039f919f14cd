"""Amid et al. (ICASSP 2014): a bag of audio words, ranked by SVR ensembles."""
