"""Reading labels, and matching them to indexed videos."""
