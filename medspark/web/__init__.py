"""`serve`: a web page for searching, playing hits, saving verdicts and training."""
