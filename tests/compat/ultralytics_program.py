"""Usage: ultralytics_program.py IMAGE URL... Prints each model's label and scores as JSON."""

import json
import sys

from ultralytics import YOLO

image_path, *urls = sys.argv[1:]
predictions = []
for url in urls:
    (result,) = YOLO(url, task="classify")(image_path, device="cpu")
    predictions.append([result.names[result.probs.top1], result.probs.data.tolist()])
print(json.dumps(predictions))
