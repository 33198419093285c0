// Draws a result on a canvas, over its image.

const MAX_CANVAS_SIDE = 1280;
const OVERLAY_ALPHA = 130;
const MIN_KEYPOINT_SCORE = 0.5;

/** Returns RGB values. Steps of the golden angle keep nearby indices distinct. */
function computeColour(index) {
  const hue = (index * 137.508) % 360;
  return [0, 8, 4].map((offset) => {
    const sector = (offset + hue / 30) % 12;
    return Math.round(255 * (0.62 - 0.33 * Math.max(-1, Math.min(sector - 3, 9 - sector, 1))));
  });
}

export function formatColour(index) {
  return `rgb(${computeColour(index).join(" ")})`;
}

/** Returns a pixel as an element of a Uint32Array over ImageData, which is little-endian. */
function packPixel([red, green, blue], alpha) {
  return red | (green << 8) | (blue << 16) | (alpha << 24);
}

function createLayer(width, height, fillPixels) {
  const layer = new OffscreenCanvas(width, height);
  const image = new ImageData(width, height);
  fillPixels(new Uint32Array(image.data.buffer));
  layer.getContext("2d").putImageData(image, 0, 0);
  return layer;
}

function createSegmentationLayer({ size: [height, width], run_classes, run_lengths }) {
  return createLayer(width, height, (pixels) => {
    let start = 0;
    run_lengths.forEach((length, run) => {
      const pixel = packPixel(computeColour(run_classes[run]), OVERLAY_ALPHA);
      pixels.fill(pixel, start, (start += length));
    });
  });
}

function createDepthLayer({ shape: [height, width], base64 }) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
  const values = new Float32Array(bytes.buffer);
  const min = values.reduce((a, b) => Math.min(a, b));
  const range = values.reduce((a, b) => Math.max(a, b)) - min || 1;
  return createLayer(width, height, (pixels) => {
    values.forEach((value, index) => {
      const level = (value - min) / range; // From dark blue, through red, to light yellow.
      const colour = [255 * Math.min(1, 1.6 * level), 240 * level ** 2, 110 - 40 * level];
      pixels[index] = packPixel(colour, 225);
    });
  });
}

function drawMask(context, { left, top, size: [height, width], counts }, index) {
  if (!width || !height) return;
  const pixel = packPixel(computeColour(index), OVERLAY_ALPHA);
  const transposed = createLayer(height, width, (pixels) => {
    let start = 0;
    counts.forEach((length, run) => pixels.fill(run % 2 && pixel, start, (start += length)));
  });
  context.save();
  context.transform(0, 1, 1, 0, left, top);
  context.drawImage(transposed, 0, 0);
  context.restore();
}

/** `unit` is the size in image pixels of a thin line. */
function drawDetection(context, detection, unit) {
  const [left, top, right, bottom] = detection.box;
  context.strokeStyle = context.fillStyle = formatColour(detection.index);
  context.lineWidth = 2 * unit;
  if (detection.mask) drawMask(context, detection.mask, detection.index);
  if (detection.oriented_box) {
    const [x, y, width, height, angle] = detection.oriented_box;
    context.save();
    context.translate(x, y);
    context.rotate(angle);
    context.strokeRect(-width / 2, -height / 2, width, height);
    context.restore();
  } else {
    context.strokeRect(left, top, right - left, bottom - top);
  }
  for (const [x, y, score] of detection.keypoints ?? []) {
    if (score < MIN_KEYPOINT_SCORE) continue;
    context.beginPath();
    context.arc(x, y, 3 * unit, 0, 2 * Math.PI);
    context.fill();
  }
  const text = `${detection.label} ${detection.score.toFixed(2)}`;
  context.font = `${12 * unit}px system-ui, sans-serif`;
  const textWidth = context.measureText(text).width + 6 * unit;
  const imageWidth = context.canvas.width / context.getTransform().a;
  const x = Math.max(0, Math.min(left - unit, imageWidth - textWidth));
  const y = Math.max(0, top - 16 * unit);
  context.fillRect(x, y, textWidth, 16 * unit);
  context.fillStyle = "black";
  context.fillText(text, x + 3 * unit, y + 12 * unit);
}

/** Returns the predictions of an ensemble's steps, or else `result` itself. */
export function listPredictions(result) {
  return result.steps ? Object.values(result.steps) : [result];
}

function drawDetections(context, prediction, minScore, unit) {
  for (const detection of (prediction.detections ?? []).toReversed()) {
    if (detection.score < minScore) continue;
    drawDetection(context, detection, unit);
    for (const step of Object.values(detection.steps ?? {})) {
      drawDetections(context, step, minScore, unit);
    }
  }
}

/** Returns a function that draws `result` for a minimum score. `image` is an ImageBitmap. */
export function createPainter(canvas, image, result) {
  const scale = MAX_CANVAS_SIDE / Math.max(image.width, image.height);
  canvas.width = Math.ceil(image.width * scale);
  canvas.height = Math.ceil(image.height * scale);
  const context = canvas.getContext("2d");
  const predictions = listPredictions(result);
  const layers = predictions.flatMap(({ segmentation, depth }) => [
    ...(depth ? [createDepthLayer(depth)] : []),
    ...(segmentation ? [createSegmentationLayer(segmentation)] : []),
  ]);
  return (minScore) => {
    context.reset();
    context.scale(scale, scale);
    for (const layer of [image, ...layers]) context.drawImage(layer, 0, 0);
    const unit = Math.max(image.width, image.height) / 450;
    for (const prediction of predictions) drawDetections(context, prediction, minScore, unit);
  };
}
