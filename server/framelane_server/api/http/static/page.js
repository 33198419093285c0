// The page's controls and requests. Text from the server or from a file name is only ever set as
// text content.

import { createPainter, formatColour, listPredictions } from "./drawing.js";
import { formatCurl, formatPython } from "./snippets.js";

const MAX_CARD_COUNT = 24;

const getElement = (id) => document.getElementById(id);
const cards = []; // Newest first.
let listing = { models: [] };
let isScoreSet = false;

function getModel() {
  return listing.models.find(({ name }) => name === getElement("model").value);
}

function getOptions() {
  const task = getModel()?.task;
  const labels = getElement("labels").value.split(",").map((label) => label.trim()).filter(Boolean);
  if (task === "zero_shot" && labels.length) return { candidate_labels: labels };
  return task === "detection" && isScoreSet ? { min_score: getElement("score").valueAsNumber } : {};
}

function createInferUrl() {
  const url = new URL(`v1/models/${encodeURIComponent(getModel().name)}/infer`, location);
  for (const [name, values] of Object.entries(getOptions())) {
    for (const value of [values].flat()) url.searchParams.append(name, value);
  }
  return url.href;
}

async function fetchJson(url, settings) {
  const token = getElement("token").value.trim();
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(url, { ...settings, headers });
  if (response.status === 401) {
    getElement("token-form").hidden = false;
    getElement("token").focus();
    throw new Error(token ? "The token was rejected." : "This server needs a token.");
  }
  const content = await response.json();
  if (!response.ok) throw new Error(content.error);
  return content;
}

/** Yields the name, the value and any colour of each row in a card's list. */
function* iterateRows(prediction, minScore) {
  const entries = prediction.classes ?? prediction.detections ?? [];
  for (const { index, label, score, box, steps } of entries) {
    const children = Object.entries(steps ?? {}).flatMap(([name, step]) => {
      const [best] = step.classes ?? step.detections ?? [];
      return best ? [`${name}: ${best.label}`] : [];
    });
    if (prediction.segmentation) { // The score is the fraction of the image that the class covers.
      yield [label, `${(100 * score).toFixed(1)}%`, formatColour(index)];
    } else if (score >= minScore) {
      yield [[label, ...children].join(" › "), score.toFixed(3), box && formatColour(index)];
    }
  }
  if (prediction.depth) yield ["depth (light is high)", prediction.depth.shape.join(" × ")];
  if (prediction.embedding) yield ["embedding", `${prediction.embedding.length} values`];
  for (const [name, { dtype, shape }] of Object.entries(prediction.tensors ?? {})) {
    yield [name, `${dtype} [${shape.join(", ")}]`];
  }
}

function createListItem([name, value, colour]) {
  const item = document.createElement("li");
  for (const textContent of [name, value]) {
    item.append(Object.assign(document.createElement("span"), { textContent }));
  }
  if (colour) item.firstChild.style.borderLeftColor = colour;
  return item;
}

class Card {
  #abortController;
  #image;
  #paint;
  #result;

  constructor(file) {
    this.file = file;
    this.element = getElement("card").content.firstElementChild.cloneNode(true);
    this.#find(".name").textContent = this.#find("canvas").ariaLabel = file.name;
    this.#image = createImageBitmap(file).catch(() => null); // The server reads more formats.
  }

  async runInference() {
    this.#abortController?.abort();
    const { signal } = (this.#abortController = new AbortController());
    const startTime = performance.now();
    this.element.ariaBusy = true;
    const [result] = await fetchJson(createInferUrl(), { method: "POST", body: this.file, signal })
      .then(({ results }) => results, ({ message }) => [{ error: message }]);
    const milliseconds = performance.now() - startTime;
    const image = await this.#image;
    if (signal.aborted) return;
    this.#result = result;
    this.#find(".latency").textContent = result.error ? "" : `${milliseconds.toFixed(0)} ms`;
    this.#find("canvas").hidden = !image;
    this.#paint = image && createPainter(this.#find("canvas"), image, result);
    this.element.ariaBusy = false;
    this.render();
  }

  render() {
    if (!this.#result) return;
    const minScore = getElement("score").valueAsNumber;
    const rows = listPredictions(this.#result).flatMap((prediction) => [
      ...iterateRows(prediction, minScore),
    ]);
    this.#paint?.(minScore);
    this.#find("ul").replaceChildren(...rows.map(createListItem));
    const notes = [
      !rows.length && "Nothing is above the minimum score.",
      !this.#paint && "This browser cannot display the file.",
    ];
    this.#find(".note").textContent = this.#result.error ?? notes.filter(Boolean).join(" ");
    this.#find(".note").classList.toggle("error", "error" in this.#result);
  }

  remove() {
    this.#abortController?.abort();
    this.element.remove();
  }

  #find(selector) {
    return this.element.querySelector(selector);
  }
}

function runCards(selectedCards) {
  const model = getModel();
  getElement("snippets").hidden = !model;
  if (!model) return;
  const fileName = cards[0]?.file.name ?? "image.jpg";
  const hasToken = Boolean(getElement("token").value);
  getElement("labels-field").hidden = model.task !== "zero_shot";
  getElement("curl").textContent = formatCurl(createInferUrl(), fileName, hasToken);
  getElement("python").textContent =
    formatPython(model.name, getOptions(), fileName, hasToken, listing.grpc_port);
  for (const card of selectedCards) card.runInference();
}

function addFiles(files) {
  const newCards = [...files].slice(0, MAX_CARD_COUNT).map((file) => new Card(file));
  if (files.length > MAX_CARD_COUNT) {
    getElement("status").textContent = `The page shows the first ${MAX_CARD_COUNT} images.`;
  }
  cards.unshift(...newCards);
  for (const card of cards.splice(MAX_CARD_COUNT)) card.remove();
  getElement("results").prepend(...newCards.map(({ element }) => element));
  runCards(newCards);
}

async function loadModels() {
  try {
    listing = await fetchJson("v1/models");
    const models = listing.models.filter((model) => model.accepts_images);
    const options = models.map(({ name, task }) => new Option(`${name} (${task})`, name));
    const problems = listing.load_errors.map(({ name, error }) => `${name} failed to load: ${error}`);
    if (!models.length) problems.unshift("No loaded model accepts images.");
    getElement("model").replaceChildren(...options);
    getElement("status").textContent = problems.join("\n");
  } catch (error) {
    getElement("status").textContent = error.message;
  }
  runCards(cards);
}

getElement("token-form").addEventListener("submit", (event) => {
  event.preventDefault();
  loadModels();
});
getElement("model").addEventListener("change", () => runCards(cards));
getElement("labels").addEventListener("change", () => runCards(cards));
getElement("score").addEventListener("input", ({ target }) => {
  isScoreSet = true;
  getElement("score-text").textContent = target.valueAsNumber.toFixed(2);
  for (const card of cards) card.render();
});
getElement("score").addEventListener("change", () => {
  if ("min_score" in getOptions()) runCards(cards);
});
getElement("choose").addEventListener("click", () => getElement("files").click());
getElement("files").addEventListener("change", ({ target }) => {
  addFiles(target.files);
  target.value = "";
});
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  event.preventDefault();
  addFiles(event.dataTransfer.files);
});
document.addEventListener("paste", (event) => addFiles(event.clipboardData.files));
loadModels();
