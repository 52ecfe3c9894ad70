"""One run, stage by stage: it lowers, measures and diagnoses. It holds no widget."""
