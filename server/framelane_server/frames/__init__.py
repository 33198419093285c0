"""Image formats, frame layouts and preprocessing geometry."""
