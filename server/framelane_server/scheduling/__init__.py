"""The ring, the queue and the batcher."""
