"""Shows a run to people: the report, the progress bar and the notebook views."""
