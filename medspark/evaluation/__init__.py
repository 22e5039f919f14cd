"""Ranking metrics, and the HTML report that shows them."""
