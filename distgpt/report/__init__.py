"""The report: one HTML file that needs no network, about a run that may still be training."""
