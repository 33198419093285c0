"""Compressed video to frames, and detections to tracks."""
