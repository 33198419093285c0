"""Prints the HOTA and IDF1 of directories of MOT results: trackers_program.py TRUTH RESULTS..."""

import json
import sys

from trackers.eval import evaluate_mot_sequences

truth_directory, *result_directories = sys.argv[1:]
scores = []
for directory in result_directories:
    result = evaluate_mot_sequences(truth_directory, directory, metrics=["HOTA", "Identity"])
    sequences = {**result.sequences, "combined": result.aggregate}
    scores.append({k: [100 * v.HOTA.HOTA, 100 * v.Identity.IDF1] for k, v in sequences.items()})
print(json.dumps(scores))
